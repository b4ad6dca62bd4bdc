/* A lane: a ring with one producer and one consumer. All the ordering between the two is here.
 *
 * `written` and `read` count units from the start and never wrap. The producer fills units past
 * `written`, which changes nothing that the consumer looks at, and then commits them with one
 * store. So a kill at any instruction leaves a message whole or absent, and a successor carries on
 * from the cursor. Each side caches the other's cursor, and reloads it only when the cached one
 * runs out. */
#ifndef SR_LANE_H
#define SR_LANE_H

#include "../segment/segment.h"

/* One side's private view. */
struct sr_lane {
    struct sr_lane_block *block;
    char *data;
    uint64_t written, read; /* its own cursor, and its cached copy of the other */
    uint64_t index;         /* its own cursor, modulo the lane's units */
};

/* For the side that owns `cursor`. The lane looks empty to a consumer until it peeks. */
static inline struct sr_lane sr_lane_open(const struct sr_segment *segment, uint32_t index,
                                          _Atomic uint64_t *cursor)
{
    /* Pairs with a predecessor's [commit] or [release]. */
    uint64_t own = atomic_load_explicit(cursor, memory_order_acquire);
    return (struct sr_lane){.block = sr_segment_block(segment, index),
                            .data = sr_segment_lane(segment, index),
                            .written = own,
                            .read = own,
                            .index = own % segment->geometry.units};
}

static inline char *sr_lane_slot(const struct sr_lane *lane, const struct sr_geometry *g)
{
    return lane->data + lane->index * g->unit_bytes;
}

/* The ticket of the message at `index`, where there are several lanes. */
static inline uint64_t *sr_lane_ticket(const struct sr_lane *lane, const struct sr_geometry *g,
                                       uint64_t index)
{
    return g->framed ? &((struct sr_frame *)lane->data)[index].ticket
                     : (uint64_t *)(lane->data + g->tickets_at) + index;
}

static inline void sr_lane_step(struct sr_lane *lane, const struct sr_geometry *g, uint64_t units)
{
    lane->index += units;
    if (lane->index >= g->units)
        lane->index -= g->units;
}

static inline void sr_lane_commit(struct sr_lane *lane)
{
    /* [commit] pairs with [peek]: the payload is visible before the cursor that covers it. */
    atomic_store_explicit(&lane->block->written, lane->written, memory_order_release);
}

/* Reloads the producer's cursor. Returns false if it holds rubbish. */
static inline bool sr_lane_peek(struct sr_lane *lane, const struct sr_geometry *g)
{
    /* [peek] */
    uint64_t written = atomic_load_explicit(&lane->block->written, memory_order_acquire);
    if (written - lane->read > g->limit)
        return false;
    lane->written = written;
    return true;
}

static inline void sr_lane_release(struct sr_lane *lane)
{
    /* [release] pairs with [reclaim]: the payload has been read before it can be overwritten. */
    atomic_store_explicit(&lane->block->read, lane->read, memory_order_release);
}

/* Reloads the consumer's cursor. Returns false if it holds rubbish. */
static inline bool sr_lane_reclaim(struct sr_lane *lane, const struct sr_geometry *g)
{
    /* [reclaim] */
    uint64_t read = atomic_load_explicit(&lane->block->read, memory_order_acquire);
    if (lane->written - read > g->limit)
        return false;
    lane->read = read;
    return true;
}

#endif
