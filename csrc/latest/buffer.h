/* The memory behind a Latest's buffers. Each has a range of the segment's file, past its mapping,
 * which takes memory only as far as it has been needed. */
#ifndef SR_BUFFER_H
#define SR_BUFFER_H

#include "latest.h"

/* Makes sure that this endpoint's view of the buffer covers `size` bytes. */
int sr_buffer_map(struct sr_latest *l, uint32_t index, uint64_t size);
void sr_buffer_unmap(struct sr_buffer_view *view);

/* For the writer that has claimed the buffer: allocates and maps `size` bytes. */
int sr_buffer_make_room(struct sr_latest *l, uint32_t index, uint64_t size);

/* For the same: drops the value, and frees all past SR_LARGE_VALUE, unless a reader has a pin. */
void sr_buffer_shrink(struct sr_latest *l, uint32_t index);

#endif
