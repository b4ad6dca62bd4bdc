/* Gather and scatter: moving a batch's rows out of the slots, and its replies back. */
#include "answer.h"
#include "batcher.h"

static unsigned size_counter(uint64_t rows)
{
    unsigned counter = (unsigned)sr_min(rows, SR_EXACT_SIZES);
    for (uint64_t bound = SR_EXACT_SIZES; bound < rows; bound *= 2)
        counter++;
    return counter;
}

/* Requests that run again may have been put together under a looser rule than the present one. */
static bool may_join(enum sr_batching batching, const struct sr_request *member,
                     const struct sr_request *other)
{
    return batching == SR_BATCH_ANY ||
           (batching == SR_BATCH_EQUAL_LENGTHS && member->head.length == other->head.length);
}

void sr_batcher_choose(struct sr_batcher *b, struct sr_batch *batch)
{
    struct sr_requests *members = &batch->members;
    batch->rerun = b->reruns.first;
    batch->method = (batch->rerun ? b->reruns : b->calls).first->head.method;
    enum sr_batching batching = b->groupers[batch->method].batching;
    if (batch->rerun)
        do
            sr_requests_push(members, sr_requests_pop(&b->reruns));
        while (!members->last->ends_rerun && may_join(batching, members->last, b->reruns.first));
    else
        sr_grouper_choose(&b->groupers[batch->method], &b->calls,
                          sr_max(b->most_rows, b->calls.first->head.rows),
                          b->settings.round_lengths, members);

    const struct sr_record *record = sr_request_record(b->geometry, batch->method);
    batch->length = 0;
    for (struct sr_request *r = members->first; r && (record->arrays || record->texts); r = r->next)
        batch->length = (uint32_t)sr_max(batch->length, r->head.length);
    if (record->arrays && batching == SR_BATCH_ANY)
        batch->length = (uint32_t)sr_min(sr_padded_length(batch->length, b->settings.round_lengths),
                                         record->max_length);
    b->isolating = members->first->inherited;
    b->batches++;
    b->due = false;
}

/* Counts a request once, however often it runs; and tells a successor how far it came. */
static void note_progress(struct sr_batcher *b, struct sr_request *request, int64_t now,
                          struct sr_requests *fresh, uint64_t *queued)
{
    struct sr_request_head *head = &request->head;
    if (head->progress == SR_UNSEEN) {
        fresh->count++;
        fresh->rows += head->rows;
        *queued +=
            head->asked_at > 0 && head->asked_at < now ? (uint64_t)(now - head->asked_at) : 0;
    }
    head->progress = request->inherited ? SR_RERUN_ALONE : SR_GATHERED;
    if (b->geometry->plan.restartable)
        ((volatile struct sr_request_head *)request->slot)->progress = head->progress;
}

/* Relaxed is enough: the server's owner only compares it with the time. */
static void set_busy_since(struct sr_batcher *b, int64_t now)
{
    atomic_store_explicit(&b->block->busy_since, b->batches ? now : 0, memory_order_relaxed);
}

void sr_batcher_restart_clock(struct sr_batcher *b) { set_busy_since(b, sr_os_now()); }

void sr_batcher_gather(struct sr_batcher *b, struct sr_batch *batch, char *const *columns)
{
    const struct sr_geometry *g = b->geometry;
    const struct sr_record *record = sr_request_record(g, batch->method);
    _Atomic uint64_t *counters = b->block->counters;
    struct sr_requests fresh = {0};
    uint64_t first = 0, queued = 0;
    int64_t began = sr_os_now();
    for (struct sr_request *request = batch->members.first; request; request = request->next) {
        uint32_t rows = request->head.rows;
        note_progress(b, request, began, &fresh, &queued);
        sr_payload_unpack(record, request->slot + g->request_at, sr_request_extent(request),
                          columns, first, batch->length);
        if (batch->positions && sr_has_flags(g, &request->head)) {
            memcpy(batch->flags + first, sr_slot_flags(request->slot), rows);
            for (uint32_t row = 0; row < rows; row++)
                batch->positions[first + row] = sr_batcher_position(b, request->caller) + row;
        }
        first += rows;
    }
    batch->left_at = sr_os_now();
    if (b->batches == 1)
        set_busy_since(b, batch->left_at);
    sr_count(&counters[SR_COUNT_COPY_NS], (uint64_t)(batch->left_at - began));
    if (!fresh.count)
        return;
    sr_count(&counters[SR_COUNT_QUEUE_NS], queued);
    sr_count(&counters[SR_COUNT_REQUESTS], fresh.count);
    sr_count(&counters[SR_COUNT_ROWS], fresh.rows);
    sr_count(&counters[SR_COUNT_BATCHES], 1);
    sr_count(&b->block->sizes[size_counter(fresh.rows)], 1);
}

static void end_batch(struct sr_batcher *b)
{
    b->batches--;
    b->isolating = false;
    set_busy_since(b, b->batches ? sr_os_now() : 0);
}

void sr_batcher_scatter(struct sr_batcher *b, struct sr_batch *batch, char *const *columns,
                        int64_t copy_time)
{
    const struct sr_geometry *g = b->geometry;
    const struct sr_record *record = sr_request_record(g, batch->method) + SR_REPLY;
    _Atomic uint64_t *counters = b->block->counters;
    int64_t began = sr_os_now(), took = began - batch->left_at;
    uint64_t first = 0;
    for (struct sr_request *request = batch->members.first; request; request = request->next) {
        if (!record->is_object)
            sr_payload_pack(record, request->slot + g->reply_at, sr_request_extent(request),
                            columns, first, batch->length);
        first += request->head.rows;
    }
    sr_tuner_observe(&b->tuner, batch->members.count, took, began);
    b->last_batch_at = began;
    if (first)
        sr_pace_observe(&b->paces[batch->method], first, took);
    if (batch->length)
        sr_grouper_observe(&b->groupers[batch->method], first * batch->length, took);
    copy_time = copy_time < took ? copy_time : took;
    sr_count(&counters[SR_COUNT_FORWARD_NS], (uint64_t)(took - copy_time));
    sr_count(&counters[SR_COUNT_COPY_NS], (uint64_t)(copy_time + sr_os_now() - began));
    sr_count(&counters[SR_COUNT_GOOD_BATCHES], 1);
    end_batch(b);
    sr_answer(b, &batch->members);
}

void sr_batcher_fail(struct sr_batcher *b, struct sr_batch *batch, const char *text, size_t size)
{
    if (size == 0) {
        text = "the batcher failed";
        size = strlen(text);
    }
    end_batch(b);
    sr_answer_error(b, &batch->members, text, size);
}

void sr_batcher_fail_one(struct sr_batcher *b, struct sr_batch *batch, struct sr_request *previous,
                         const char *text)
{
    struct sr_requests alone = {0};
    sr_requests_push(&alone, sr_requests_remove(&batch->members, previous));
    sr_answer_error(b, &alone, text, strlen(text));
}

bool sr_batcher_split(struct sr_batcher *b, struct sr_batch *batch)
{
    struct sr_request *previous = NULL;
    uint32_t half = batch->members.count / 2;
    if (!half)
        return false;
    while (batch->members.first) {
        struct sr_request *request = sr_requests_pop(&batch->members);
        request->ends_rerun = batch->members.count == half || !batch->members.first;
        sr_requests_insert(&b->reruns, previous, request);
        previous = request;
    }
    end_batch(b);
    return true;
}
