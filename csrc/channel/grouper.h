/* Which of the waiting requests go into one batch: the oldest, so that nobody starves, and those of
 * its method that are worth padding to one length with it.
 *
 * A batch is taken to cost a fixed time, plus a time for each padded item, and both are fitted to
 * the batches so far. Where the first outweighs the second, as on a GPU, all lengths go together.
 * Otherwise the waiting lengths are cut into the ranges that cost least in all. */
#ifndef SR_GROUPER_H
#define SR_GROUPER_H

#include "request.h"

/* One method's. All zeros is a grouper that knows nothing, and puts all lengths together. */
struct sr_grouper {
    enum sr_batching batching; /* anything but SR_BATCH_ANY overrides the fit, and never pads */
    uint32_t batches;
    double weight, items, time, items_items, items_time; /* weighted sums, which decay */
};

void sr_grouper_observe(struct sr_grouper *grouper, uint64_t items, int64_t took);

/* Moves requests from the queue, which is not empty, to `members`. */
void sr_grouper_choose(const struct sr_grouper *grouper, struct sr_requests *queue,
                       uint64_t max_batch, bool round_lengths, struct sr_requests *members);

/* The length that a batch is padded to, before `max` is applied. */
static inline uint32_t sr_padded_length(uint32_t longest, bool round_lengths)
{
    if (longest <= 1)
        return 1;
    return round_lengths ? UINT32_C(1) << (32 - __builtin_clz(longest - 1)) : longest;
}

/* Numbers below 16 have a class each, and above that there are eight to each doubling. */
static inline uint32_t sr_magnitude(uint64_t number)
{
    uint32_t shift = number < 8 ? 0 : 60 - (uint32_t)__builtin_clzll(number);
    return shift * 8 + (uint32_t)(number >> shift);
}

#endif
