/* How a request and its reply cross a client's lane.
 *
 * A lane has up to 256 slots, each with room for one request and its reply, and two bits for each:
 * the client flips its bit in `asked`, and the batcher flips its bit in `answered`. While the two
 * differ the slot is open, and the batcher's; otherwise it is the client's. One store hands a slot
 * over, so a kill at any instruction leaves a request or reply whole or absent, and whoever takes
 * the dead one's seat reads from the bits alone what is open. Replies need no order, the batcher
 * never waits to write one, and none can be taken for another's.
 *
 * A client withdraws an open request by setting the slot's bit in `withdrawn`. The slot stays the
 * batcher's, which looks at those bits in each scan, and answers such a request without running it.
 * A batch leaves right after a scan, so a request that was withdrawn before then is not in it. The
 * client clears the bit before it opens the slot again, and the batcher reads the bit only after it
 * has noticed the request, so a bit is never taken to be about a later request.
 *
 * A batcher scans only the lanes whose bits are set in its `watched`, so that idle seats cost it
 * nothing. It clears the bit of a lane that has gone quiet, and the client sets it again:
 *
 *     client                          batcher
 *     flip `asked`;                   clear the bit;
 *     fence;                          fence;
 *     if (bit is clear) set it;       if (`asked` has changed) set it;
 *
 * One of them sees the other's store. If one dies half-way, its successor sets the bit. */
#ifndef SR_SLOT_H
#define SR_SLOT_H

#include "../sync/endpoint.h"
#include "payload.h"

/* A client that was answered this recently is expected to ask again. */
#define SR_ACTIVE_TIME (20 * SR_MS)

static inline bool sr_channel_is_closing(const struct sr_segment *segment)
{
    /* Relaxed is enough: it guards no data, and a request that misses it is answered or fails. */
    return atomic_load_explicit(&segment->header->closing, memory_order_relaxed);
}

static inline uint64_t sr_bit(uint32_t index) { return UINT64_C(1) << index % 64; }

/* Removes the lowest of the bits, and returns its number. */
static inline uint32_t sr_pop_bit(uint64_t *bits)
{
    uint32_t index = (uint32_t)__builtin_ctzll(*bits);
    *bits &= *bits - 1;
    return index;
}

static inline uint8_t *sr_slot_flags(char *slot)
{
    return (uint8_t *)slot + sizeof(struct sr_request_head);
}

static inline const struct sr_record *sr_request_record(const struct sr_geometry *g,
                                                        uint32_t method)
{
    return &g->records[sr_request_side(method)];
}

/* What answers this request; it has no fields after SR_SET_PARAMS. */
static inline uint32_t sr_reply_side(const struct sr_request_head *head)
{
    return head->operation == SR_GET_STATE ? SR_STATE : sr_request_side(head->method) + SR_REPLY;
}

/* State and params belong to the plain call, so only its requests carry row flags. */
static inline bool sr_has_flags(const struct sr_geometry *g, const struct sr_request_head *head)
{
    return g->stateful && !head->method;
}

#endif
