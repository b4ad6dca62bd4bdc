#include "deadlines.h"

#include <float.h>

#include "answer.h"

/* A batch may take this much longer than was predicted. */
#define SLOWER 1.25
/* These are shares of a request's timeout: what is kept for its caller to collect the reply, and
 * the longest batch that it has to leave time for. */
#define COLLECTING 0.1
#define GOOD_BATCH 0.5

/* The next batch is of the oldest request's method, so only that method's requests are weighed. */
struct outlook {
    const struct sr_pace *pace;
    uint8_t method;
    uint64_t max_batch;
    int64_t now;
};

static double least(double a, double b) { return a < b ? a : b; }

static double most(double a, double b) { return a > b ? a : b; }

static double patience_of(const struct sr_request *request)
{
    return (double)request->head.patience_us * SR_US;
}

static double time_left(const struct sr_request *request, int64_t now)
{
    if (!request->head.patience_us)
        return DBL_MAX;
    return (double)request->head.asked_at + patience_of(request) - (double)now;
}

/* However tight the timeout is, the margin leaves a fresh request a chance, if it has one. */
static bool has_time_for(const struct sr_request *request, int64_t now, double batch_time)
{
    double patience = patience_of(request);
    double needed = least(SLOWER * batch_time + COLLECTING * patience,
                          most(batch_time, (batch_time + patience) / 2));
    return time_left(request, now) >= needed;
}

static double time_to_answer(const struct outlook *o, uint64_t rows)
{
    uint64_t full_batches = rows / o->max_batch, rest = rows % o->max_batch;
    double time = rest ? sr_pace_predict(o->pace, rest) : 0;
    return full_batches ? time + (double)full_batches * sr_pace_predict(o->pace, o->max_batch)
                        : time;
}

static struct outlook outlook_of(const struct sr_batcher *b)
{
    const struct sr_request_head *oldest = &b->calls.first->head;
    bool runs_alone = b->groupers[oldest->method].batching == SR_BATCH_ALONE;
    return (struct outlook){&b->paces[oldest->method], oldest->method,
                            runs_alone ? oldest->rows : b->settings.max_batch, b->now};
}

/* Their callers would have withdrawn them, but may be busy, stopped or dead. */
static void take_out_expired(struct sr_batcher *b, struct sr_requests *late)
{
    b->earliest_deadline = SR_NEVER;
    for (struct sr_request *previous = NULL, *request;
         (request = previous ? previous->next : b->calls.first);) {
        if (time_left(request, b->now) <= 0) {
            sr_requests_push(late, sr_requests_remove(&b->calls, previous));
            continue;
        }
        sr_batcher_note_deadline(b, request);
        previous = request;
    }
}

/* Whether its client holds more requests, which will take the slot if this one gives it up. That
 * counts only while batches run now and then, or a wrong prediction could stop them for good. */
static bool stands_in_the_way(const struct sr_batcher *b, const struct sr_request *request)
{
    /* Relaxed is enough for a hint. */
    return atomic_load_explicit(&request->caller->block->backlog, memory_order_relaxed) &&
           (double)(b->now - b->last_batch_at) < patience_of(request);
}

/* Returns the method's rows if some must be passed over for the sake of others, or else 0. */
static uint64_t rows_in_overload(const struct sr_batcher *b, const struct outlook *o)
{
    bool some_are_late = false, some_can_gain = false;
    uint64_t rows = 0;
    for (const struct sr_request *request = b->calls.first; request; request = request->next) {
        if (request->head.method != o->method)
            continue;
        rows += request->head.rows;
        some_are_late = some_are_late || time_left(request, o->now) < time_to_answer(o, rows);
        some_can_gain = some_can_gain || stands_in_the_way(b, request) ||
                        has_time_for(request, o->now, time_to_answer(o, request->head.rows));
    }
    return some_are_late && some_can_gain ? rows : 0;
}

static void take_out_hopeless(struct sr_batcher *b, struct sr_requests *late)
{
    struct outlook o = outlook_of(b);
    uint64_t rows = rows_in_overload(b, &o);
    for (struct sr_request *previous = NULL, *request;
         rows && (request = previous ? previous->next : b->calls.first);) {
        if (request->head.method != o.method) {
            previous = request;
            continue;
        }
        double alone = sr_pace_predict(o.pace, request->head.rows);
        double in_company = sr_pace_predict(o.pace, sr_min(rows, o.max_batch));
        double batch_time = most(alone, least(in_company, GOOD_BATCH * patience_of(request)));
        if (has_time_for(request, o.now, batch_time)) {
            previous = request;
            continue;
        }
        rows -= request->head.rows;
        sr_requests_push(late, sr_requests_remove(&b->calls, previous));
    }
}

/* A request that is late even alone sets no limit, and nor do rows that add next to nothing. */
static uint64_t rows_in_time(const struct sr_batcher *b)
{
    struct outlook o = outlook_of(b);
    const struct sr_request *most_urgent = NULL;
    double for_free = 1.05 * sr_pace_predict(o.pace, b->calls.first->head.rows);
    uint64_t rows = 0;
    for (const struct sr_request *request = b->calls.first; request; request = request->next) {
        if (request->head.method != o.method)
            continue;
        if (rows + request->head.rows > b->settings.max_batch)
            break;
        double left = time_left(request, o.now);
        if (left >= sr_pace_predict(o.pace, request->head.rows) &&
            (!most_urgent || left < time_left(most_urgent, o.now)))
            most_urgent = request;
        double batch_time = sr_pace_predict(o.pace, rows + request->head.rows);
        if (rows && most_urgent && batch_time > for_free &&
            !has_time_for(most_urgent, o.now, batch_time))
            return rows;
        rows += request->head.rows;
    }
    return b->settings.max_batch;
}

/* The usual case, which needs no look at the requests. */
static bool has_ample_time(const struct sr_batcher *b)
{
    if (b->earliest_deadline == SR_NEVER)
        return true;
    struct outlook o = outlook_of(b);
    return (double)b->earliest_deadline - (double)b->now > 4 * time_to_answer(&o, b->calls.rows);
}

uint64_t sr_deadlines_plan(struct sr_batcher *b)
{
    struct sr_requests late = {0};
    if (has_ample_time(b))
        return b->settings.max_batch;
    take_out_expired(b, &late);
    if (b->calls.first)
        take_out_hopeless(b, &late);
    if (late.first)
        sr_answer_passed_over(b, &late);
    return b->calls.first ? rows_in_time(b) : b->settings.max_batch;
}
