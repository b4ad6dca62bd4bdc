/* What a batcher holds. Its files call each other in one direction: batcher.c calls intake.c and
 * deadlines.c, and those and batch.c call answer.c. */
#ifndef SR_BATCHER_STATE_H
#define SR_BATCHER_STATE_H

#include "grouper.h"
#include "overflow.h"
#include "pace.h"
#include "tuner.h"

struct sr_batcher_settings {
    uint64_t max_batch;
    int64_t max_wait;   /* or negative, to follow the tuner */
    bool round_lengths; /* up to a power of two */
};

struct sr_batcher {
    struct sr_endpoint endpoint;
    const struct sr_geometry *geometry;
    struct sr_reader_block *block;
    struct sr_batcher_settings settings;
    struct sr_tuner tuner;
    uint64_t version, handled;
    uint32_t epoch;
    struct sr_requests calls, reruns;
    struct sr_requests controls; /* a control request is any operation but SR_CALL */
    int64_t first_noticed, now, last_batch_at, tidied_at;
    int64_t earliest_deadline; /* none in `calls` is earlier */
    uint64_t most_rows;        /* of the batch that is due */
    uint32_t lanes, opened;
    uint32_t batches;  /* under way */
    bool isolating;    /* one of them is an inherited request, so there may be no other */
    bool due;          /* a batch should leave */
    bool needed;       /* a control request or an update is waiting */
    bool has_unwanted; /* a request in `calls` or `reruns` may have been withdrawn */
    bool had_calls, damaged;
    struct sr_grouper groupers[1 + SR_MAX_METHODS];
    struct sr_pace paces[1 + SR_MAX_METHODS];
    struct sr_request *requests; /* one for each slot of each lane */
    struct sr_caller callers[];
};

static inline int64_t sr_batcher_position(const struct sr_batcher *b,
                                          const struct sr_caller *caller)
{
    return (caller - b->callers) * (int64_t)b->geometry->max_rows;
}

static inline struct sr_area sr_batcher_area(const struct sr_batcher *b,
                                             const struct sr_request *request, enum sr_side side)
{
    return (struct sr_area){b->endpoint.segment, request->caller->index, request->index, side};
}

static inline void sr_batcher_note_deadline(struct sr_batcher *b, const struct sr_request *request)
{
    const struct sr_request_head *head = &request->head;
    int64_t deadline = (int64_t)((uint64_t)head->asked_at + (uint64_t)head->patience_us * SR_US);
    if (head->patience_us && deadline < b->earliest_deadline)
        b->earliest_deadline = deadline;
}

/* Only the batcher writes its counters, so this needs no atomic addition. */
static inline void sr_count(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

#endif
