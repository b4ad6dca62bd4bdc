/* The memory of a queue's lanes: making, mapping and freeing chunks. */
#ifndef SR_CHUNK_H
#define SR_CHUNK_H

#include "queue.h"

enum { SR_KEPT_CHUNK_BYTES = 64 << 10 }; /* one up to this size is never sealed */

int sr_queue_damaged(const struct sr_queue *q) __attribute__((cold));

/* A new chunk is busy. Link it before it is filled with memory, which a kill would else leak. */
int sr_chunk_create(const struct sr_queue *q, uint64_t bytes, struct sr_chunk_view *view);
int sr_chunk_fill(const struct sr_queue *q, const struct sr_chunk_view *view);

/* Seals a busy chunk that holds no untaken item. Only for whoever has the lock of its lane. */
void sr_chunk_abandon(const struct sr_queue *q, const struct sr_chunk_view *view);

/* Reloads `tail` for the getter, and makes sure that every lane up to it has a source. */
int sr_queue_reload(struct sr_queue *q);

/* The lane's last ticket. It is exact while nobody else can put into that lane. */
static inline uint64_t sr_queue_last(const struct sr_queue *q, uint32_t lane)
{
    uint64_t tail = atomic_load(&q->header->tail);
    return tail % SR_MAX_LANES == lane ? tail >> SR_LANE_BITS
                                       : atomic_load(&q->header->lanes[lane].last);
}

/* Maps a chunk of this lane. Returns SR_AGAIN if it has been passed. */
int sr_chunk_open(const struct sr_queue *q, uint32_t lane, uint64_t offset,
                  struct sr_chunk_view *view);

/* Unmaps it, and frees it if it has been passed: even a read of a freed page allocates one. */
void sr_chunk_close(const struct sr_queue *q, uint32_t lane, struct sr_chunk_view *view);

/* Moves the lane on from a chunk whose final ticket was taken, and closes that. */
void sr_chunk_pass(const struct sr_queue *q, uint32_t lane, struct sr_chunk_view *view,
                   uint64_t next);

/* Frees its data, if it is drained and its holder is not writing. */
void sr_chunk_seal(const struct sr_queue *q, const struct sr_chunk_view *view);

static inline bool sr_chunk_is_passed(const struct sr_queue *q, uint32_t lane, uint64_t offset)
{
    return atomic_load(&q->header->lanes[lane].first) > offset;
}

static inline uint64_t sr_chunk_capacity(const struct sr_chunk_view *view)
{
    return view->bytes - sizeof(struct sr_chunk);
}

/* Time for a slow copy, at two nanoseconds a byte. */
static inline int64_t sr_queue_copy_time(uint64_t size)
{
    return (int64_t)sr_min(2 * size, 100 * SR_MS);
}

static inline uint64_t sr_queue_frame_bytes(uint64_t size)
{
    const uint64_t unit = sizeof(struct sr_queue_frame);
    return unit + (size + unit - 1) / unit * unit;
}

static inline struct sr_queue_frame *sr_chunk_frame(const struct sr_chunk_view *view,
                                                    uint64_t position)
{
    uint64_t index = position % sr_chunk_capacity(view);
    return (struct sr_queue_frame *)view->chunk->data + index / sizeof(struct sr_queue_frame);
}

/* The bytes that follow a frame. With it, they must fit the chunk. */
static inline struct sr_region sr_chunk_payload(const struct sr_chunk_view *view,
                                                struct sr_queue_frame *frame, uint64_t size)
{
    char *start = (char *)(frame + 1), *end = (char *)view->chunk + view->bytes;
    return start == end
               ? sr_region_whole(view->chunk->data, size)
               : (struct sr_region){start, size, (uint64_t)(end - start), view->chunk->data};
}

#endif
