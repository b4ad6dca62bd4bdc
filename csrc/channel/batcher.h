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
 * starves; but see deadlines.h. One stays open in its slot until it is answered, so a successor of
 * a killed batcher finds it there. Several batches may be under way at once. */
#ifndef SR_BATCHER_H
#define SR_BATCHER_H

#include "intake.h"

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

int sr_batcher_new(const struct sr_segment *segment, uint32_t index,
                   struct sr_batcher_settings settings, struct sr_endpoint **endpoint);

/* Waits until b->due or b->needed. */
int sr_batcher_wait(struct sr_batcher *b, int64_t deadline);

/* Picks the batch's members, which fixes its method and length. */
void sr_batcher_choose(struct sr_batcher *b, struct sr_batch *batch);

/* Copies them into the columns. Texts are to be read in the members' slots. */
void sr_batcher_gather(struct sr_batcher *b, struct sr_batch *batch, char *const *columns);

/* Each answers every request of the batch, and empties it. Of the time since the gather, the
 * counters put `copy_time` down to a device's copies and the rest to the model. Replies that are
 * objects have been written already, and need no columns. */
void sr_batcher_scatter(struct sr_batcher *b, struct sr_batch *batch, char *const *columns,
                        int64_t copy_time);
void sr_batcher_fail(struct sr_batcher *b, struct sr_batch *batch, const char *text, size_t size);

/* Fails only the member after `previous`, or the first if that is NULL, and takes it out. */
void sr_batcher_fail_one(struct sr_batcher *b, struct sr_batch *batch, struct sr_request *previous,
                         const char *text);

/* Gives a batch of several requests back, as two halves that are chosen next. */
bool sr_batcher_split(struct sr_batcher *b, struct sr_batch *batch);

/* Counts the running time of the batch that is under way, if there is one, from now. */
void sr_batcher_restart_clock(struct sr_batcher *b);

/* From now on, the method's requests share a batch only as this rule allows. */
void sr_batcher_set_batching(struct sr_batcher *b, uint32_t method, enum sr_batching batching);

/* This post has been dealt with, and replies now come from this version of the weights. */
void sr_batcher_adopt(struct sr_batcher *b, uint64_t posted, uint64_t version);

#endif
