/* A seat's requests that wait in private memory for a slot, and the order in which they leave.
 *
 * Each sharer's requests leave in order, except that one which has spent much of its timeout here
 * is stale, and lets fresher ones go first. */
#ifndef SR_BACKLOG_H
#define SR_BACKLOG_H

#include "room.h"
#include "sharers.h"

/* A request that waits for a slot. */
struct sr_queued {
    struct sr_queued *next, *previous;
    struct sr_call *call;    /* or NULL if nobody wants the reply */
    uint64_t sharer;         /* its number, or 0 */
    struct sr_sharer *owner; /* the same sharer, until it leaves */
    bool early;              /* it was put ahead of other sharers' requests */
    struct sr_need need;
    uint64_t overflow; /* the bytes of an object that no slot has room for; they follow `need` */
    _Alignas(16) char slot[]; /* the start of one */
};

struct sr_backlog {
    struct sr_queued *first, *last, *last_early;
    struct sr_queued *last_stale; /* up to this one, they leave only when no other waits */
    uint32_t early;               /* how many of them are */
};

/* A request comes from malloc(), and is freed when it is removed. `owner` may be NULL. */
void sr_backlog_add(struct sr_backlog *backlog, struct sr_queued *queued, struct sr_sharer *owner);
void sr_backlog_remove(struct sr_backlog *backlog, struct sr_queued *queued);

/* The one that is to leave next, or NULL if there is none. */
struct sr_queued *sr_backlog_next(struct sr_backlog *backlog);

/* For a sharer that leaves. Its requests stay. */
void sr_backlog_disown(struct sr_backlog *backlog, struct sr_sharer *sharer);

void sr_backlog_free(struct sr_backlog *backlog);

static inline struct sr_queued *sr_backlog_first_fresh(const struct sr_backlog *backlog)
{
    return backlog->last_stale ? backlog->last_stale->next : backlog->first;
}

#endif
