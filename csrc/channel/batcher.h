/* The answering end of a channel. Of n batchers, number k serves the lanes k, k + n, k + 2n, ...
 *
 *     wait;
 *     if (b->due) {
 *         sr_batcher_choose(b, &batch);
 *         sr_batcher_gather(b, &batch, columns of batch.method);
 *         compute;
 *         sr_batcher_scatter(b, &batch, replies, 0);    or sr_batcher_fail(), or _split()
 *     }
 *
 * Requests queue in the order in which they are noticed, and the oldest is in each batch, so nobody
 * starves. One stays open in its slot until it is answered, so a successor of a killed batcher
 * finds it there. Several batches may be under way at once. */
#ifndef SR_BATCHER_H
#define SR_BATCHER_H

#include "grouper.h"
#include "tuner.h"

struct sr_batch {
    /* The caller's buffers, each with room for max_batch rows, or both NULL. */
    int64_t *positions; /* of each row among all that this batcher serves */
    uint8_t *flags;

    struct sr_requests members;
    uint32_t method;
    uint32_t length; /* that it is padded to; for texts, the longest */
    bool rerun;
    int64_t left_at;
};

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
    int64_t first_noticed, now;
    uint32_t lanes, opened;
    uint32_t batches;  /* under way */
    bool isolating;    /* one of them is an inherited request, so there may be no other */
    bool due;          /* a batch should leave */
    bool needed;       /* a control request or an update is waiting */
    bool has_unwanted; /* a request in `calls` or `reruns` may have been withdrawn */
    bool had_calls, damaged;
    struct sr_grouper groupers[1 + SR_MAX_METHODS];
    struct sr_request *requests; /* one for each slot of each lane */
    struct sr_caller callers[];
};

int sr_batcher_new(const struct sr_segment *segment, uint32_t index,
                   struct sr_batcher_settings settings, struct sr_endpoint **endpoint);

/* For a successor, before its first wait: the open requests will run one by one. One that the last
 * batcher was running so is failed instead, and then this returns true. */
bool sr_batcher_inherit(struct sr_batcher *b);

/* Waits until b->due or b->needed. */
int sr_batcher_wait(struct sr_batcher *b, int64_t deadline);

/* Picks the batch's members, which fixes its method and length. */
void sr_batcher_choose(struct sr_batcher *b, struct sr_batch *batch);

/* Copies them into the columns. Texts are to be read in the members' slots. */
void sr_batcher_gather(struct sr_batcher *b, struct sr_batch *batch, char *const *columns);

/* Each answers every request of the batch, and empties it. Of the time since the gather, the
 * counters put `copy_time` down to a device's copies and the rest to the model. */
void sr_batcher_scatter(struct sr_batcher *b, struct sr_batch *batch, char *const *columns,
                        int64_t copy_time);
void sr_batcher_fail(struct sr_batcher *b, struct sr_batch *batch, const char *text, size_t size);

/* Gives a batch of several requests back, as two halves that are chosen next. */
bool sr_batcher_split(struct sr_batcher *b, struct sr_batch *batch);

/* What b->controls.first asks for. Before a client's first request to a successor, that is to set
 * the params that it had set before. */
struct sr_control {
    enum sr_operation operation;
    uint32_t rows;
    int64_t position;
    const uint8_t *flags; /* or NULL for none */
    const char *params;
};
struct sr_control sr_batcher_control(const struct sr_batcher *b);

/* Answers it, with these columns if it asks for its state. */
void sr_batcher_answer_control(struct sr_batcher *b, char *const *state);

/* From now on, the method's requests share a batch only as this rule allows. */
void sr_batcher_set_batching(struct sr_batcher *b, uint32_t method, enum sr_batching batching);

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

#endif
