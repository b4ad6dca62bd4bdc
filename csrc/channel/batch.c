/* Gather and scatter: moving a batch's rows out of the lanes, and its replies back. */
#include "../segment/record.h"
#include "batcher.h"

static unsigned size_counter(uint64_t rows)
{
    unsigned counter = (unsigned)sr_min(rows, SR_EXACT_SIZES);
    for (uint64_t bound = SR_EXACT_SIZES; bound < rows; bound *= 2)
        counter++;
    return counter;
}

void sr_batcher_gather(struct sr_batcher *b, struct sr_batch *batch)
{
    const struct sr_geometry *g = b->geometry;
    struct sr_callers *members = &batch->members;
    _Atomic uint64_t *counters = b->block->counters;
    int64_t began = sr_os_now();
    bool rerun = b->reruns.first;
    struct sr_callers *queue = rerun ? &b->reruns : &b->calls;
    while (queue->first && members->rows + queue->first->rows <= b->max_batch) {
        struct sr_caller *caller = sr_callers_pop(queue);
        uint64_t first = members->rows;
        sr_record_unpack(&g->records[SR_REQUEST], caller->lane + g->request_at, batch->columns,
                         first, caller->rows);
        if (batch->positions && g->flagged) {
            memcpy(batch->flags + first, caller->lane, caller->rows);
            for (uint32_t row = 0; row < caller->rows; row++)
                batch->positions[first + row] = sr_batcher_position(b, caller) + row;
        }
        if (!rerun && caller->asked_at > 0 && caller->asked_at < began)
            sr_count(&counters[SR_COUNT_QUEUE_NS], (uint64_t)(began - caller->asked_at));
        sr_callers_push(members, caller);
        if (rerun && caller->ends_rerun)
            break;
    }
    b->due = false;
    batch->left_at = sr_os_now();
    sr_count(&counters[SR_COUNT_COPY_NS], (uint64_t)(batch->left_at - began));
    if (rerun)
        return;
    sr_count(&counters[SR_COUNT_REQUESTS], members->requests);
    sr_count(&counters[SR_COUNT_ROWS], members->rows);
    sr_count(&counters[SR_COUNT_BATCHES], 1);
    sr_count(&b->block->sizes[size_counter(members->rows)], 1);
}

bool sr_batcher_split(struct sr_batcher *b, struct sr_batch *batch)
{
    struct sr_callers halves = batch->members;
    uint32_t count = 0;
    if (halves.requests < 2)
        return false;
    for (struct sr_caller *caller = halves.first; caller; caller = caller->next)
        caller->ends_rerun = ++count == halves.requests / 2 || !caller->next;
    while (b->reruns.first)
        sr_callers_push(&halves, sr_callers_pop(&b->reruns));
    b->reruns = halves;
    batch->members = (struct sr_callers){0};
    return true;
}

static unsigned latency_counter(uint64_t nanoseconds)
{
    uint64_t time = sr_max(nanoseconds, SR_LATENCY_STEPS);
    unsigned shift = 60 - (unsigned)__builtin_clzll(time);
    return (unsigned)sr_min(shift * SR_LATENCY_STEPS + (time >> shift) % SR_LATENCY_STEPS,
                            SR_LATENCY_COUNTERS - 1);
}

/* One fence for all of them, and one system call for each 32 seats among which somebody sleeps. */
static void wake(struct sr_batcher *b, const struct sr_callers *members)
{
    uint32_t bits[SR_MAX_LANES / 32];
    uint32_t groups = (b->geometry->plan.lanes + 31) / 32;
    memset(bits, 0, groups * sizeof *bits);
    sr_doorbell_fence();
    for (struct sr_caller *caller = members->first; caller; caller = caller->next)
        if (sr_doorbell_is_due(&caller->client))
            bits[caller->index / 32] |= caller->client.bit;
    for (uint32_t group = 0; group < groups; group++)
        if (bits[group])
            sr_doorbell_wake(&b->endpoint.segment->header->bells[group], bits[group]);
}

void sr_batcher_answer(struct sr_batcher *b, struct sr_callers *members, uint32_t error_bytes)
{
    int64_t now = sr_os_now();
    for (struct sr_caller *caller = members->first; caller; caller = caller->next) {
        atomic_store_explicit(&caller->block->version, b->version, memory_order_relaxed);
        atomic_store_explicit(&caller->block->error_bytes, error_bytes, memory_order_relaxed);
        if (caller->operation == SR_CALL)
            sr_count(
                &b->block->latencies[latency_counter((uint64_t)now - (uint64_t)caller->asked_at)],
                1);
        /* [answer] pairs with [collect]: the reply is visible before the count that closes it. */
        atomic_store_explicit(&caller->block->read, ++caller->answered, memory_order_release);
        caller->answered_at = now;
        caller->open = false;
    }
    wake(b, members);
    *members = (struct sr_callers){0};
}

void sr_batcher_scatter(struct sr_batcher *b, struct sr_batch *batch, char *const *columns,
                        int64_t copy_time)
{
    const struct sr_geometry *g = b->geometry;
    int64_t began = sr_os_now(), took = began - batch->left_at;
    uint64_t first = 0;
    for (struct sr_caller *caller = batch->members.first; caller; caller = caller->next) {
        sr_record_pack(&g->records[SR_REPLY], caller->lane + g->reply_at, columns, first,
                       caller->rows);
        first += caller->rows;
    }
    sr_tuner_observe(&b->tuner, batch->members.requests, took, began);
    copy_time = copy_time < took ? copy_time : took;
    sr_count(&b->block->counters[SR_COUNT_FORWARD_NS], (uint64_t)(took - copy_time));
    sr_count(&b->block->counters[SR_COUNT_COPY_NS], (uint64_t)(copy_time + sr_os_now() - began));
    sr_count(&b->block->counters[SR_COUNT_GOOD_BATCHES], 1);
    sr_batcher_answer(b, &batch->members, 0);
}

void sr_batcher_fail(struct sr_batcher *b, struct sr_batch *batch, const char *text, size_t size)
{
    if (size == 0) {
        text = "the batcher failed";
        size = strlen(text);
    }
    size = sr_min(size, SR_ERROR_BYTES - 1);
    for (struct sr_caller *caller = batch->members.first; caller; caller = caller->next)
        memcpy(caller->lane + b->geometry->reply_at, text, size);
    sr_count(&b->block->counters[SR_COUNT_ERRORS], batch->members.requests);
    sr_batcher_answer(b, &batch->members, (uint32_t)size);
}

void sr_batcher_answer_control(struct sr_batcher *b, char *const *state)
{
    const struct sr_geometry *g = b->geometry;
    struct sr_caller *caller = sr_callers_pop(&b->controls);
    struct sr_callers alone = {0};
    if (caller->operation == SR_GET_STATE)
        sr_record_pack(&g->records[SR_STATE], caller->lane + g->reply_at, state, 0, caller->rows);
    sr_callers_push(&alone, caller);
    sr_batcher_answer(b, &alone, 0);
}
