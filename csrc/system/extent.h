/* A run of bytes that may lie in two pieces, because it wraps round the end of a ring. */
#ifndef SR_EXTENT_H
#define SR_EXTENT_H

#include <stdint.h>
#include <string.h>

struct sr_extent {
    char *start;
    uint64_t size;
    uint64_t unbroken; /* the bytes that lie at `start`, which may be more than `size` */
    char *rest;
};

static inline struct sr_extent sr_extent_whole(const char *start, uint64_t size)
{
    return (struct sr_extent){(char *)start, size, size, NULL};
}

/* Drops bytes from the front, and returns where they were. They must lie in one piece. */
static inline char *sr_extent_skip(struct sr_extent *extent, uint64_t size)
{
    char *at = extent->start;
    extent->size -= size;
    extent->start += size;
    if (!(extent->unbroken -= size)) {
        extent->start = extent->rest;
        extent->unbroken = extent->size;
    }
    return at;
}

/* Each of these uses up `size` bytes of the extent, which must have that many. */
static inline void sr_extent_read(struct sr_extent *extent, void *into, uint64_t size)
{
    for (uint64_t done = 0, step; done < size; done += step) {
        step = size - done < extent->unbroken ? size - done : extent->unbroken;
        memcpy((char *)into + done, sr_extent_skip(extent, step), step);
    }
}

static inline void sr_extent_write(struct sr_extent *extent, const void *from, uint64_t size)
{
    for (uint64_t done = 0, step; done < size; done += step) {
        step = size - done < extent->unbroken ? size - done : extent->unbroken;
        memcpy(sr_extent_skip(extent, step), (const char *)from + done, step);
    }
}

#endif
