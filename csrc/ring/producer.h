/* The writing end of a ring.
 *
 *     if (!sr_producer_begin(p, units)) wait;
 *     fill sr_producer_slot(p), or sr_producer_frame(p, size);
 *     sr_producer_stage(p, units);      as often as there is room
 *     sr_producer_commit(p);            all that was staged, at once
 */
#ifndef SR_PRODUCER_H
#define SR_PRODUCER_H

#include <string.h>

#include "../sync/endpoint.h"
#include "lane.h"
#include "spill.h"

struct sr_producer {
    struct sr_endpoint endpoint;
    const struct sr_geometry *geometry;
    struct sr_lane lane;
    struct sr_doorbell consumer;
    uint64_t *first_ticket; /* of what is staged */
    uint64_t staged;        /* units */
    uint64_t stride;        /* units of the last commit, or that a call for many wants next */
    uint64_t wanted;        /* the units that a wait is for */
    bool ticketed, damaged;
};

int sr_producer_new(const struct sr_segment *segment, struct sr_endpoint **endpoint);

/* Waits until there is room for `units`. */
int sr_producer_wait(struct sr_producer *p, uint64_t units, int64_t deadline);

/* The units that a message of `size` bytes takes, or SHM_RING_SPEC_ERROR if it can never fit. */
static inline int sr_producer_measure(const struct sr_producer *p, uint64_t size, uint64_t *units)
{
    *units = sr_frame_units(size);
    if (size <= p->geometry->plan.capacity)
        return SHM_RING_OK;
    return sr_fail(SHM_RING_SPEC_ERROR,
                   "a message of %llu bytes can never fit: the ring has "
                   "capacity=%llu",
                   (unsigned long long)size, (unsigned long long)p->geometry->plan.capacity);
}

/* By the cached cursor. */
static inline uint64_t sr_producer_room(const struct sr_producer *p)
{
    return p->geometry->limit - (p->lane.written - p->lane.read);
}

static inline bool sr_producer_has_room(struct sr_producer *p, uint64_t units)
{
    if (sr_producer_room(p) < units && !sr_lane_reclaim(&p->lane, p->geometry))
        p->damaged = true;
    return sr_producer_room(p) >= units;
}

/* Whether a full lane holds at least this many commits of the usual size, and of `units`. */
static inline bool sr_producer_is_deep(const struct sr_producer *p, uint64_t units,
                                       uint64_t commits)
{
    return p->geometry->limit >= commits * sr_max(units, p->stride);
}

/* sr_producer_has_room() for the start of a call, which paces its looks at a deep lane's cursor. */
static inline bool sr_producer_begin(struct sr_producer *p, uint64_t units)
{
    if (sr_producer_room(p) < units && sr_producer_is_deep(p, units, 64))
        sr_endpoint_pace(&p->endpoint);
    return sr_producer_has_room(p, units);
}

/* How many records can be written in one piece. */
static inline uint64_t sr_producer_run(const struct sr_producer *p)
{
    return sr_min(sr_producer_room(p), p->geometry->units - p->lane.index);
}

static inline char *sr_producer_slot(const struct sr_producer *p)
{
    return sr_lane_slot(&p->lane, p->geometry);
}

/* Writes a message's frame, and returns where its payload goes. */
static inline char *sr_producer_frame(const struct sr_producer *p, uint64_t size)
{
    struct sr_frame *frame = (struct sr_frame *)sr_producer_slot(p);
    atomic_store_explicit(&frame->size, size, memory_order_relaxed);
    return (char *)(frame + 1);
}

/* Moves past one message, or a run of records. Only the first of a commit gets a ticket; the rest
 * hold 0, which keeps them right behind it. */
static inline void sr_producer_stage(struct sr_producer *p, uint64_t units)
{
    if (p->ticketed) {
        uint64_t *ticket = sr_lane_ticket(&p->lane, p->geometry, p->lane.index);
        *ticket = 0;
        if (units > 1 && !p->geometry->framed)
            memset(ticket, 0, units * sizeof *ticket);
        if (!p->first_ticket)
            p->first_ticket = ticket;
    }
    p->staged += units;
    p->lane.written += units;
    sr_lane_step(&p->lane, p->geometry, units);
}

/* Takes back all that was staged since the last commit. */
static inline void sr_producer_unstage(struct sr_producer *p)
{
    p->lane.written -= p->staged;
    p->lane.index = p->lane.written % p->geometry->units;
    p->staged = 0;
    p->first_ticket = NULL;
}

/* A commit's fence waits for the payload's cache lines, which the consumer read a lap ago. Between
 * distant cores that outweighs the rest of a small put, so ask for free lines ahead of time. */
static inline void sr_producer_prefetch(const struct sr_producer *p)
{
    enum { SMALL = 256, AHEAD = 512, LINE = 64 };
    uint64_t unit = p->geometry->unit_bytes;
    if (p->stride * unit <= SMALL && sr_producer_run(p) * unit >= AHEAD + 2 * LINE) {
        sr_os_prefetch_to_write(sr_producer_slot(p) + AHEAD);
        sr_os_prefetch_to_write(sr_producer_slot(p) + AHEAD + LINE);
    }
}

static inline void sr_producer_commit(struct sr_producer *p)
{
    p->stride = p->staged;
    p->staged = 0;
    if (p->first_ticket) {
        /* [draw] pairs with [horizon]: a consumer that counts this ticket also sees every commit
         * that was complete before it was drawn. Relaxed would let a sentinel overtake data. */
        _Atomic uint64_t *tickets = &p->endpoint.segment->header->tickets;
        *p->first_ticket = atomic_fetch_add_explicit(tickets, 1, memory_order_release) + 1;
        p->first_ticket = NULL;
    }
    sr_lane_commit(&p->lane);
    sr_doorbell_ring(&p->consumer);
    sr_producer_prefetch(p);
}

#endif
