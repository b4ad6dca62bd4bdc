/* Where an object goes that is larger than its lane: into the segment's file, past its mapping.
 *
 * Each lane has one such area, which takes memory only while an object lies in it. The lane gets a
 * frame that stands for the object and takes more than half of its room. So the object keeps its
 * turn, and a lane holds at most one: a producer that has room for that frame owns the area, and
 * the frame's [commit] and [release] pass the area to the consumer and back.
 *
 * The consumer takes the object by setting the frame's length to 0. It then frees the area, and
 * only then releases the frame. If it is killed in between, its successor does the last two steps.
 * What a killed producer left is freed by its successor, or by the consumer that reports the death.
 */
#ifndef SR_SPILL_H
#define SR_SPILL_H

#include "../segment/segment.h"

#define SR_FRAME_SPILLED (UINT64_C(1) << 63) /* beside the length, in a frame's `size` */

static inline uint64_t sr_spill_units(const struct sr_geometry *g) { return g->limit / 2 + 1; }

/* Each maps the first `size` bytes of a lane's area. The caller unmaps them. */
int sr_spill_map_to_write(const struct sr_segment *segment, uint32_t lane, uint64_t size,
                          char **base);
int sr_spill_map_to_read(const struct sr_segment *segment, uint32_t lane, uint64_t size,
                         char **base);

void sr_spill_free(const struct sr_segment *segment, uint32_t lane);

/* Frees the area if the lane is empty and has no producer. */
void sr_spill_free_if_orphaned(const struct sr_segment *segment, uint32_t lane);

#endif
