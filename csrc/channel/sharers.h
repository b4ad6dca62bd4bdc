/* The users of one seat: in Python, a process's clients without state or params.
 *
 * A batch waits a little for each client that was answered a moment ago. The batcher sees only the
 * seat, so the seat counts those of its sharers that are between two calls, and tells it. */
#ifndef SR_SHARERS_H
#define SR_SHARERS_H

#include "../system/os.h"

/* All zeros is one that has not joined. */
struct sr_sharer {
    uint64_t number; /* no other sharer of the seat ever has it; 0 after it has left */
    uint32_t calls;
    uint32_t queued;    /* how many of its requests wait for a slot */
    int64_t idle_since; /* or 0 if it is not in the list */
    struct sr_sharer *next, *previous;
};

struct sr_sharers {
    uint32_t count, idle;
    uint64_t last_number;
    struct sr_sharer *first_idle, *last_idle; /* in the order of their last replies */
};

static inline void sr_sharers_join(struct sr_sharers *all, struct sr_sharer *sharer)
{
    *sharer = (struct sr_sharer){.number = ++all->last_number};
    all->count++;
}

static inline void sr_sharers_unlist(struct sr_sharers *all, struct sr_sharer *sharer)
{
    if (!sharer->idle_since)
        return;
    *(sharer->previous ? &sharer->previous->next : &all->first_idle) = sharer->next;
    *(sharer->next ? &sharer->next->previous : &all->last_idle) = sharer->previous;
    sharer->idle_since = 0;
    all->idle--;
}

static inline void sr_sharers_leave(struct sr_sharers *all, struct sr_sharer *sharer)
{
    sr_sharers_unlist(all, sharer);
    sharer->number = 0;
    all->count--;
}

static inline void sr_sharers_begin_call(struct sr_sharers *all, struct sr_sharer *sharer)
{
    sr_sharers_unlist(all, sharer);
    sharer->calls++;
}

static inline void sr_sharers_end_call(struct sr_sharers *all, struct sr_sharer *sharer,
                                       bool answered)
{
    if (--sharer->calls || !answered || !sharer->number)
        return;
    sharer->idle_since = sr_os_now();
    sharer->next = NULL;
    sharer->previous = all->last_idle;
    *(all->last_idle ? &all->last_idle->next : &all->first_idle) = sharer;
    all->last_idle = sharer;
    all->idle++;
}

/* How many have no call, and had a reply at `since` or later. */
static inline uint32_t sr_sharers_idle_since(struct sr_sharers *all, int64_t since)
{
    while (all->first_idle && all->first_idle->idle_since < since)
        sr_sharers_unlist(all, all->first_idle);
    return all->idle;
}

#endif
