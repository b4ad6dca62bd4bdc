/* Deciding when a batch leaves. */
#include "batcher.h"

#include "deadlines.h"

int sr_batcher_new(const struct sr_segment *segment, uint32_t index,
                   struct sr_batcher_settings settings, struct sr_endpoint **endpoint)
{
    const struct sr_geometry *g = &segment->geometry;
    if (g->plan.kind != SR_CHANNEL || index >= g->plan.readers || settings.max_batch < g->max_rows)
        return sr_fail(SHM_RING_MISUSE, "'%s' has no place for such a batcher", segment->name);
    uint32_t lanes = (g->plan.lanes + g->plan.readers - 1) / g->plan.readers;
    size_t size = sizeof(struct sr_batcher) +
                  lanes * (sizeof(struct sr_caller) + g->slots * sizeof(struct sr_request));
    int status =
        sr_endpoint_new(segment, (struct sr_place){.reader = true, .index = index}, size, endpoint);
    if (status)
        return status;
    struct sr_batcher *b = (struct sr_batcher *)*endpoint;
    b->geometry = g;
    b->block = sr_segment_reader(segment, index);
    b->settings = settings;
    b->most_rows = settings.max_batch;
    b->lanes = lanes;
    b->requests = (struct sr_request *)&b->callers[lanes];
    b->epoch = sr_seat_read(segment, b->endpoint.place).taken;
    b->version = atomic_load(&b->block->version);
    b->handled = atomic_load(&b->block->handled);
    atomic_store(&b->block->busy_since, 0);
    atomic_store(&b->block->max_wait, settings.max_wait > 0 ? (uint64_t)settings.max_wait : 0);
    return SHM_RING_OK;
}

void sr_batcher_adopt(struct sr_batcher *b, uint64_t posted, uint64_t version)
{
    b->version = version;
    b->handled = posted;
    atomic_store(&b->block->version, version);
    /* [adopt]: the weight store has been read, so the next update may overwrite it. */
    atomic_store(&b->block->handled, posted);
}

void sr_batcher_set_batching(struct sr_batcher *b, uint32_t method, enum sr_batching batching)
{
    b->groupers[method].batching = batching;
    atomic_store(&b->block->batching[method], batching);
}

static int64_t max_wait(const struct sr_batcher *b)
{
    const struct sr_request *oldest = b->calls.first;
    if (oldest && b->groupers[oldest->head.method].batching == SR_BATCH_ALONE)
        return 0; /* it has no company to wait for */
    return b->settings.max_wait >= 0 ? b->settings.max_wait : sr_tuner_max_wait(&b->tuner);
}

static bool has_quorum(const struct sr_batcher *b, uint32_t expected)
{
    if (sr_channel_is_closing(b->endpoint.segment))
        return true; /* nobody else can ask */
    bool half = b->settings.max_wait < 0 && sr_tuner_quorum(&b->tuner) == SR_HALF;
    return expected <= (half ? b->calls.count : 0);
}

/* An inherited request has the batcher to itself, so that a second death can be put down to it. */
static bool is_held_up(const struct sr_batcher *b)
{
    return b->isolating || (b->batches && b->reruns.first && b->reruns.first->inherited);
}

static bool has_calls(const struct sr_batcher *b) { return b->calls.first && !is_held_up(b); }

static bool has_work(struct sr_batcher *b)
{
    b->now = sr_os_now();
    sr_intake_free_orphaned_objects(b);
    uint32_t expected = sr_intake_scan(b, b->now - SR_ACTIVE_TIME - max_wait(b));
    b->due = b->calls.first && (b->calls.rows >= b->settings.max_batch || has_quorum(b, expected) ||
                                b->now - b->first_noticed >= max_wait(b));
    b->due = (b->due || b->reruns.first) && !is_held_up(b);
    if (b->due && !b->reruns.first) {
        b->most_rows = sr_deadlines_plan(b);
        b->due = b->calls.first;
    }
    /* Pairs with [post]: the weights are in the weight store before their number is. */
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
    return has_work(b) || (has_calls(b) && !b->had_calls);
}

static int channel_over(struct sr_endpoint *endpoint, bool probe)
{
    sr_intake_forget_leavers((struct sr_batcher *)endpoint);
    return sr_channel_check(endpoint->segment, probe);
}

int sr_batcher_wait(struct sr_batcher *b, int64_t deadline)
{
    static const struct sr_goal work = {should_wake, channel_over};
    const struct sr_segment *segment = b->endpoint.segment;
    int status = sr_stream_check(segment);
    while (!status) {
        b->had_calls = has_calls(b);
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
