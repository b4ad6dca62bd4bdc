/* A run of bytes that may lie in two pieces, because it wraps round the end of a ring. */
#ifndef SR_REGION_H
#define SR_REGION_H

#include <stdint.h>
#include <string.h>

struct sr_region {
    char *start;
    uint64_t size;
    uint64_t unbroken; /* the bytes that lie at `start`, which may be more than `size` */
    char *rest;
};

static inline struct sr_region sr_region_whole(const char *start, uint64_t size)
{
    return (struct sr_region){(char *)start, size, size, NULL};
}

/* Drops bytes from the front, and returns where they were. They must lie in one piece. */
static inline char *sr_region_skip(struct sr_region *region, uint64_t size)
{
    char *at = region->start;
    region->size -= size;
    region->start += size;
    if (!(region->unbroken -= size)) {
        region->start = region->rest;
        region->unbroken = region->size;
    }
    return at;
}

/* Each of these uses up `size` bytes of the region, which must have that many. */
static inline void sr_region_read(struct sr_region *region, void *into, uint64_t size)
{
    for (uint64_t done = 0, step; done < size; done += step) {
        step = size - done < region->unbroken ? size - done : region->unbroken;
        memcpy((char *)into + done, sr_region_skip(region, step), step);
    }
}

static inline void sr_region_write(struct sr_region *region, const void *from, uint64_t size)
{
    for (uint64_t done = 0, step; done < size; done += step) {
        step = size - done < region->unbroken ? size - done : region->unbroken;
        memcpy(sr_region_skip(region, step), (const char *)from + done, step);
    }
}

#endif
