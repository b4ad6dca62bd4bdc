/* What the queue's checks share: handles, and items that show when they are torn. */
#ifndef QUEUE_HARNESS_H
#define QUEUE_HARNESS_H

#include <unistd.h>

#include "harness.h"
#include "queue/chunk.h"

static inline struct sr_queue *new_queue(uint64_t maxsize)
{
    struct sr_queue *q;
    CHECK(!sr_queue_create(maxsize, &q));
    return q;
}

/* What another process would have. */
static inline struct sr_queue *new_handle(const struct sr_queue *q)
{
    struct sr_queue *other;
    CHECK(!sr_queue_adopt(dup(q->segment.fd), q->segment.id, &other));
    return other;
}

/* An item has a message at each end, and `gap` bytes between that are never touched. */
static inline void skip_gap(struct sr_region *region)
{
    while (region->size > sizeof(struct message))
        sr_region_skip(region, sr_min(region->unbroken, region->size - sizeof(struct message)));
}

/* Neither of these waits. */
static inline int try_put(struct sr_queue *q, struct message m, uint64_t gap)
{
    struct sr_region region;
    int status = sr_queue_reserve(q, 2 * sizeof m + gap, &region);
    if (status)
        return status;
    sr_region_write(&region, &m, sizeof m);
    skip_gap(&region);
    sr_region_write(&region, &m, sizeof m);
    return sr_queue_commit(q) ? SHM_RING_OK : SHM_RING_TIMEOUT;
}

/* Returns the ticket in `ticket`. Both ends are zeros if the item is too short to have them. */
static inline int try_get(struct sr_queue *q, struct message ends[2], uint64_t *ticket)
{
    struct sr_queue_item item;
    do {
        int status = sr_queue_peek(q, &item);
        if (status)
            return status;
        struct sr_region region = item.region;
        ends[0] = ends[1] = (struct message){0};
        if (region.size >= 2 * sizeof *ends) {
            sr_region_read(&region, &ends[0], sizeof *ends);
            skip_gap(&region);
            sr_region_read(&region, &ends[1], sizeof *ends);
        }
    } while (!sr_queue_take(q, &item));
    *ticket = item.ticket;
    return SHM_RING_OK;
}

/* Returns the ticket of a whole item, or 0 if the queue is empty. */
static inline uint64_t get_whole(struct sr_queue *q, struct message *m)
{
    struct message ends[2];
    uint64_t ticket;
    int status = try_get(q, ends, &ticket);
    if (status == SHM_RING_TIMEOUT)
        return 0;
    bool whole = !status && ends[0].id && !memcmp(&ends[0], &ends[1], sizeof *ends);
    CHECK(whole);
    *m = ends[0];
    return ticket;
}

static inline int await_event(const struct sr_queue *q, enum sr_queue_event event)
{
    struct sr_queue_waiter waiter = sr_queue_waiter(q, event);
    int status;
    while ((status = sr_queue_wait(&waiter, SR_NEVER)) == SR_AGAIN) {
    }
    return status;
}

#endif
