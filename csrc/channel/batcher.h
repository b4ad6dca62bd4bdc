/* The answering end of a channel. Of n batchers, number k serves the lanes k, k + n, k + 2n, ...
 *
 *     wait;
 *     if (b->due) {
 *         sr_batcher_gather(b, &batch);
 *         compute;
 *         sr_batcher_scatter(b, &batch, replies, 0);    or sr_batcher_fail()
 *     }
 *
 * Requests queue in the order in which they are noticed, so nobody starves. One stays open in its
 * lane until it is answered, so a successor of a killed batcher finds it there. Several batches may
 * be under way at once. */
#ifndef SR_BATCHER_H
#define SR_BATCHER_H

#include "../sync/endpoint.h"
#include "caller.h"
#include "tuner.h"

struct sr_batch {
    /* The caller's buffers, each with room for max_batch rows. The last two may be NULL. */
    char *const *columns;
    int64_t
        *positions; /* of each row among all that this batcher serves; see sr_batcher_position */
    uint8_t *flags;

    struct sr_callers members;
    int64_t left_at;
};

struct sr_batcher {
    struct sr_endpoint endpoint;
    const struct sr_geometry *geometry;
    struct sr_reader_block *block;
    uint64_t max_batch;
    int64_t max_wait; /* or negative, to follow the tuner */
    struct sr_tuner tuner;
    uint64_t version, handled;
    struct sr_callers reruns;
    struct sr_callers calls, controls; /* a control request is any operation but SR_CALL */
    int64_t first_noticed, now;
    uint32_t opened;
    bool due;    /* a batch should leave */
    bool needed; /* a control request or an update is waiting */
    bool had_calls, damaged;
    struct sr_caller callers[];
};

int sr_batcher_new(const struct sr_segment *segment, uint32_t index, uint64_t max_batch,
                   int64_t max_wait, struct sr_endpoint **endpoint);

/* Waits until b->due or b->needed. */
int sr_batcher_wait(struct sr_batcher *b, int64_t deadline);

/* Copies the oldest requests into the batch, as many as fit whole. */
void sr_batcher_gather(struct sr_batcher *b, struct sr_batch *batch);

/* Each answers every request of the batch, and empties it. Of the time since the gather, the
 * counters put `copy_time` down to a device's copies and the rest to the model. */
void sr_batcher_scatter(struct sr_batcher *b, struct sr_batch *batch, char *const *columns,
                        int64_t copy_time);
void sr_batcher_fail(struct sr_batcher *b, struct sr_batch *batch, const char *text, size_t size);

/* Answers b->controls.first, with these columns if it asks for its state. */
void sr_batcher_answer_control(struct sr_batcher *b, char *const *state);

/* Gives a batch of several requests back, as two halves that are gathered next. */
bool sr_batcher_split(struct sr_batcher *b, struct sr_batch *batch);

/* This post has been dealt with, and replies now come from this version of the weights. */
void sr_batcher_adopt(struct sr_batcher *b, uint64_t posted, uint64_t version);

static inline int64_t sr_batcher_position(const struct sr_batcher *b,
                                          const struct sr_caller *caller)
{
    return (caller - b->callers) * (int64_t)b->geometry->max_rows;
}

/* Only the batcher writes its counters, so this needs no atomic addition. */
static inline void sr_count(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

/* Publishes the replies that are in the lanes, and empties the list. */
void sr_batcher_answer(struct sr_batcher *b, struct sr_callers *members, uint32_t error_bytes);

#endif
