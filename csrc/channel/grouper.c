#include "grouper.h"

#include <float.h>

#define DECAY 0.97
/* The fit is pulled a little towards a cost that is all per item. Batches that are all alike say
 * nothing of the slope, and this makes the grouper try others. */
#define PULL 0.01
/* What one more batch must save at least, whatever the fit says. */
#define LEAST_SAVING (100 * SR_US)

enum { CLASSES = 232 /* sr_magnitude(SR_MAX_LENGTH) is less */, MOST_LOOKED_AT = 2048 };

void sr_grouper_observe(struct sr_grouper *g, uint64_t items, int64_t took)
{
    /* Weights that make the errors relative: a batch that was held up counts for little. */
    double x = (double)items, y = (double)took + SR_US, weight = 1 / (y * y);
    g->batches += g->batches < UINT32_MAX;
    g->weight = g->weight * DECAY + weight;
    g->items = g->items * DECAY + weight * x;
    g->time = g->time * DECAY + weight * y;
    g->items_items = g->items_items * DECAY + weight * x * x;
    g->items_time = g->items_time * DECAY + weight * x * y;
}

/* How many padded items cost as much as one more batch, or a negative number if none do. */
static double overhead(const struct sr_grouper *g)
{
    double weight = g->weight * (1 + PULL);
    double spread = g->items_items * weight - g->items * g->items;
    double together = g->items_time * weight - g->items * g->time;
    if (g->batches < 2 || spread <= 0 || together <= 0)
        return -1;
    double per_item = together / spread, fixed = (g->time - per_item * g->items) / weight;
    return ((fixed > 0 ? fixed : 0) + LEAST_SAVING) / per_item;
}

struct range {
    uint32_t least, most;
};

struct length_class {
    struct range lengths;
    uint64_t rows;
};

/* Sorts the oldest request's peers into classes of like length, shortest first. */
static uint32_t classify(const struct sr_request *oldest, struct length_class *classes)
{
    uint32_t count = 0, left = MOST_LOOKED_AT;
    memset(classes, 0, CLASSES * sizeof *classes);
    for (const struct sr_request *request = oldest; request && left--; request = request->next) {
        uint32_t length = request->head.length;
        struct length_class *class = &classes[sr_magnitude(length)];
        if (request->head.method != oldest->head.method)
            continue;
        class->lengths.least =
            class->rows ? (uint32_t)sr_min(class->lengths.least, length) : length;
        class->lengths.most = (uint32_t)sr_max(class->lengths.most, length);
        class->rows += request->head.rows;
    }
    for (uint32_t i = 0; i < CLASSES; i++)
        if (classes[i].rows)
            classes[count++] = classes[i];
    return count;
}

/* The range that holds the oldest request, in the cheapest way to cut the classes into ranges. */
static struct range best_range(const struct sr_request *oldest, double per_batch,
                               uint64_t max_batch, bool round_lengths)
{
    struct length_class classes[CLASSES];
    uint32_t count = classify(oldest, classes), start[CLASSES + 1];
    double cheapest[CLASSES + 1] = {0}; /* for the first so many classes */
    for (uint32_t end = 1; end <= count; end++) {
        double length = sr_padded_length(classes[end - 1].lengths.most, round_lengths);
        uint64_t rows = 0;
        cheapest[end] = DBL_MAX;
        start[end] = 0;
        for (uint32_t first = end; first--;) {
            rows += classes[first].rows;
            double batches = (double)((rows + max_batch - 1) / max_batch);
            double cost = cheapest[first] + batches * per_batch + (double)rows * length;
            if (cost <= cheapest[end]) {
                cheapest[end] = cost;
                start[end] = first;
            }
        }
    }
    while (classes[start[count]].lengths.least > oldest->head.length)
        count = start[count];
    return (struct range){classes[start[count]].lengths.least, classes[count - 1].lengths.most};
}

void sr_grouper_choose(const struct sr_grouper *grouper, struct sr_requests *queue,
                       uint64_t max_batch, bool round_lengths, struct sr_requests *members)
{
    if (grouper->batching == SR_BATCH_ALONE) {
        sr_requests_push(members, sr_requests_pop(queue));
        return;
    }
    uint8_t method = queue->first->head.method;
    double per_batch = grouper->batches && queue->count > 1 ? overhead(grouper) : -1;
    struct range range = {0, UINT32_MAX};
    if (grouper->batching == SR_BATCH_EQUAL_LENGTHS)
        range = (struct range){queue->first->head.length, queue->first->head.length};
    else if (per_batch >= 0)
        range = best_range(queue->first, per_batch, max_batch, round_lengths);
    for (struct sr_request *previous = NULL, *request;
         (request = previous ? previous->next : queue->first);) {
        const struct sr_request_head *head = &request->head;
        if (head->method != method || head->length < range.least || head->length > range.most)
            previous = request;
        else if (members->rows + head->rows <= max_batch)
            sr_requests_push(members, sr_requests_remove(queue, previous));
        else
            break;
    }
}
