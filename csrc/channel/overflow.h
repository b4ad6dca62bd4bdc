/* How a request or a reply that is an object of any size crosses a slot.
 *
 *     payload:  a uint64 size | that many bytes, if they fit
 *
 * What does not fit lies in the segment's file, far past its mapping, where each slot has one area
 * for its request and one for its reply. An area takes memory only while it is used. It belongs to
 * whoever has the slot, so [ask] and [answer] hand it over, and it needs no ordering of its own.
 *
 * The client frees both areas once the slot is answered: a request has to outlast a batcher that
 * dies on it. But a withdrawn request never runs again, and its client may never come back, so the
 * batcher frees those areas before it answers. What a client leaves behind is freed by the seat's
 * next holder, or by the batcher. */
#ifndef SR_OVERFLOW_H
#define SR_OVERFLOW_H

#include "slot.h"

/* Where the areas begin in the file. Weights may lie between the segment and there. */
#define SR_OVERFLOW_AT (2 * SR_MAX_SEGMENT_BYTES)

enum { SR_OBJECT_HEAD = sizeof(uint64_t) };

struct sr_area {
    const struct sr_segment *segment;
    uint32_t lane, slot;
    enum sr_side side; /* SR_REQUEST or SR_REPLY */
};

/* The most bytes that a slot has room for, with the size. */
static inline uint64_t sr_object_room(const struct sr_record *record)
{
    return record->fields[0].max;
}

static inline bool sr_object_fits(const struct sr_record *record, uint64_t size)
{
    return size <= sr_object_room(record) - SR_OBJECT_HEAD;
}

/* It is untrusted, so read it once. */
static inline uint64_t sr_object_size(const char *payload)
{
    return *(const volatile uint64_t *)payload;
}

/* Each maps the first `size` bytes of the area. The caller unmaps them. */
int sr_overflow_map_to_write(struct sr_area area, uint64_t size, char **base);
int sr_overflow_map_to_read(struct sr_area area, uint64_t size, char **base);

void sr_overflow_free(struct sr_area area);
void sr_overflow_free_lane(const struct sr_segment *segment, uint32_t lane);

/* Frees a lane's areas if it has no client and no open slot, and says whether it did. */
bool sr_overflow_free_if_orphaned(const struct sr_segment *segment, uint32_t lane);

#endif
