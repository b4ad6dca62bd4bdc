/* Noticing requests, and deciding when a batch leaves. */
#include "batcher.h"

/* A client that was answered this recently is expected to ask again. */
#define ACTIVE_TIME (20 * SR_MS)

int sr_batcher_new(const struct sr_segment *segment, uint32_t index, uint64_t max_batch,
                   int64_t max_wait, struct sr_endpoint **endpoint)
{
    const struct sr_geometry *g = &segment->geometry;
    if (g->plan.kind != SR_CHANNEL || index >= g->plan.readers || max_batch < g->max_rows)
        return sr_fail(SHM_RING_MISUSE, "'%s' has no place for such a batcher", segment->name);
    size_t size = sizeof(struct sr_batcher) + g->plan.lanes * sizeof(struct sr_caller);
    int status = sr_endpoint_new(segment, (struct sr_place){true, index}, size, endpoint);
    if (status)
        return status;
    struct sr_batcher *b = (struct sr_batcher *)*endpoint;
    b->geometry = g;
    b->block = sr_segment_reader(segment, index);
    b->max_batch = max_batch;
    b->max_wait = max_wait;
    b->version = atomic_load(&b->block->version);
    b->handled = atomic_load(&b->block->handled);
    return SHM_RING_OK;
}

void sr_batcher_adopt(struct sr_batcher *b, uint64_t posted, uint64_t version)
{
    b->version = version;
    atomic_store(&b->block->version, version);
    b->handled = posted;
    /* [adopt]: the weight store has been read, so the next update may overwrite it. */
    atomic_store(&b->block->handled, posted);
}

static void open_new_lanes(struct sr_batcher *b)
{
    const struct sr_segment *segment = b->endpoint.segment;
    uint32_t used = sr_segment_lanes_used(segment), step = b->geometry->plan.readers;
    for (uint32_t i = b->endpoint.place.index + b->opened * step; i < used; i += step)
        b->callers[b->opened++] = (struct sr_caller){
            .block = sr_segment_block(segment, i),
            .lane = sr_segment_lane(segment, i),
            .client = sr_doorbell_of_writer(segment, i),
            .answered = atomic_load(&sr_segment_block(segment, i)->read),
            .index = i,
        };
}

static bool is_sound(const struct sr_geometry *g, uint32_t operation, uint32_t rows)
{
    if (rows > g->max_rows || (!g->plan.rows && rows != 1))
        return false;
    return operation == SR_CALL || (operation == SR_SET_PARAMS && g->records[SR_PARAMS].count) ||
           (operation == SR_GET_STATE && g->records[SR_STATE].count);
}

static void admit(struct sr_batcher *b, struct sr_caller *caller, uint64_t asked)
{
    uint32_t operation = atomic_load_explicit(&caller->block->operation, memory_order_relaxed);
    caller->rows = atomic_load_explicit(&caller->block->rows, memory_order_relaxed);
    if (asked != caller->answered + 1 || !is_sound(b->geometry, operation, caller->rows)) {
        b->damaged = true;
        return;
    }
    caller->operation = (enum sr_operation)operation;
    caller->asked_at = atomic_load_explicit(&caller->block->asked_at, memory_order_relaxed);
    caller->open = true;
    if (operation != SR_CALL) {
        sr_callers_push(&b->controls, caller);
    } else if (caller->rows) {
        if (!b->calls.first)
            b->first_noticed = b->now;
        sr_callers_push(&b->calls, caller);
    } else {
        struct sr_callers alone = {0};
        sr_callers_push(&alone, caller);
        sr_count(&b->block->counters[SR_COUNT_REQUESTS], 1);
        sr_batcher_answer(b, &alone, 0);
    }
}

static int64_t max_wait(const struct sr_batcher *b)
{
    return b->max_wait >= 0 ? b->max_wait : sr_tuner_max_wait(&b->tuner);
}

static bool has_quorum(const struct sr_batcher *b, uint32_t expected)
{
    bool half = b->max_wait < 0 && sr_tuner_quorum(&b->tuner) == SR_HALF;
    return expected <= (half ? b->calls.requests : 0);
}

/* Queues new requests, and returns how many more are expected soon. */
static uint32_t scan(struct sr_batcher *b)
{
    int64_t active_since = b->now - ACTIVE_TIME - max_wait(b);
    uint32_t expected = 0;
    open_new_lanes(b);
    for (struct sr_caller *caller = b->callers; caller < b->callers + b->opened; caller++) {
        if (caller->open)
            continue;
        /* [notice] */
        uint64_t asked = atomic_load_explicit(&caller->block->written, memory_order_acquire);
        if (asked != caller->answered)
            admit(b, caller, asked);
        else if (caller->answered_at && caller->answered_at > active_since)
            expected++;
    }
    return expected;
}

static bool has_work(struct sr_batcher *b)
{
    b->now = sr_os_now();
    uint32_t expected = scan(b);
    b->due = b->calls.first && (b->calls.rows >= b->max_batch || has_quorum(b, expected) ||
                                b->now - b->first_noticed >= max_wait(b));
    b->due |= b->reruns.first != NULL;
    /* Pairs with [post]: the weights are in the weight store before their version is. */
    bool updated = atomic_load(&b->endpoint.segment->header->posted) != b->handled;
    /* With no weight store there are no updates, and nobody would ever adopt this one. */
    if (updated && !b->geometry->plan.store_bytes)
        b->damaged = true;
    b->needed = b->controls.first || updated;
    return b->due || b->needed || b->damaged;
}

/* The first request ends a wait too, because it brings a deadline. */
static bool should_wake(struct sr_endpoint *endpoint)
{
    struct sr_batcher *b = (struct sr_batcher *)endpoint;
    return has_work(b) || (b->calls.first && !b->had_calls);
}

static int channel_over(struct sr_endpoint *endpoint, bool probe)
{
    /* A client that has left is not worth waiting for. */
    struct sr_batcher *b = (struct sr_batcher *)endpoint;
    for (struct sr_caller *caller = b->callers; caller < b->callers + b->opened; caller++)
        if (sr_seat_read(endpoint->segment, (struct sr_place){.index = caller->index}).state !=
            SR_SEAT_ATTACHED)
            caller->answered_at = 0;
    return sr_channel_check(endpoint->segment, probe);
}

int sr_batcher_wait(struct sr_batcher *b, int64_t deadline)
{
    static const struct sr_goal work = {should_wake, channel_over};
    const struct sr_segment *segment = b->endpoint.segment;
    int status = sr_stream_check(segment);
    while (!status) {
        b->had_calls = b->calls.first;
        int64_t until = deadline;
        if (b->had_calls)
            until = (int64_t)sr_min(deadline, b->first_noticed + max_wait(b));
        status = sr_endpoint_wait(&b->endpoint, &work, until);
        if (b->damaged)
            return sr_damaged(segment->name, "a request or the weights' version is out of range");
        if (!status && (b->due || b->needed))
            return SHM_RING_OK;
        if (status == SHM_RING_TIMEOUT && until < deadline)
            status = SHM_RING_OK;
    }
    return status;
}
