/* One process's mapping of a segment. Thread-safe, and still good in a forked child.
 *
 * A segment is untrusted input. Attaching copies the plan, fields and text out of it and checks the
 * copies; after that only cursors, lengths and seat words are read from it, each with a bound. */
#ifndef SR_SEGMENT_H
#define SR_SEGMENT_H

#include "geometry.h"
#include "name.h"

struct sr_segment {
    struct sr_header *header;
    struct sr_geometry geometry;
    uint64_t id;
    uint32_t creator_pid;
    int fd;
    size_t mapped;
    struct sr_lock creator;
    char *spec; /* the fields, then the text */
    struct sr_span *spans;
    char name[SR_MAX_NAME + 1];
};

/* Returns SHM_RING_MISUSE for a name or plan that is past the limits. */
int sr_segment_create(const char *name, const struct sr_plan *plan, const struct sr_field *fields,
                      const char *text, struct sr_segment **segment);
int sr_segment_attach(const char *name, struct sr_segment **segment);

/* In the creator, gives up the name; elsewhere does nothing. Attached peers carry on. */
void sr_segment_unlink(struct sr_segment *segment);

/* Unlinks and unmaps. */
void sr_segment_free(struct sr_segment *segment);

/* Backs a range of the file with memory. Even reading a hole in a full /dev/shm is SIGBUS. */
int sr_segment_allocate(const struct sr_segment *segment, uint64_t offset, uint64_t size);

static inline char *sr_segment_at(const struct sr_segment *segment, uint64_t offset)
{
    return (char *)segment->header + offset;
}

static inline const char *sr_segment_text(const struct sr_segment *segment)
{
    return segment->spec + (segment->geometry.text_at - segment->geometry.fields_at);
}

static inline struct sr_reader_block *sr_segment_reader(const struct sr_segment *segment,
                                                        uint32_t index)
{
    return (struct sr_reader_block *)sr_segment_at(segment, segment->geometry.readers_at) + index;
}

static inline struct sr_lane_block *sr_segment_block(const struct sr_segment *segment,
                                                     uint32_t index)
{
    return (struct sr_lane_block *)sr_segment_at(segment, segment->geometry.blocks_at) + index;
}

/* A lane of messages is mapped twice in a row, so a message that wraps is still contiguous. */
static inline char *sr_segment_lane(const struct sr_segment *segment, uint32_t index)
{
    const struct sr_geometry *g = &segment->geometry;
    return sr_segment_at(segment, g->lanes_at + index * g->lane_bytes * (g->framed ? 2 : 1));
}

/* How many requests of a client's lane await their replies. */
static inline uint32_t sr_open_slots(const struct sr_lane_block *block)
{
    int count = 0;
    for (int word = 0; word < SR_SLOT_WORDS; word++)
        count += __builtin_popcountll(atomic_load(&block->asked[word]) ^
                                      atomic_load(&block->answered[word]));
    return (uint32_t)count;
}

static inline uint32_t sr_segment_lanes_used(const struct sr_segment *segment)
{
    /* [open lane] in seat.c comes before any commit in that lane. */
    uint32_t used = atomic_load_explicit(&segment->header->lanes_used, memory_order_acquire);
    return (uint32_t)sr_min(used, segment->geometry.plan.lanes);
}

static inline bool sr_segment_finished(const struct sr_segment *segment)
{
    /* Pairs with [finish]: whoever sees the flag also sees each commit that came before it. */
    return atomic_load_explicit(&segment->header->finished, memory_order_acquire);
}

#endif
