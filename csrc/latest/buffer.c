#include "buffer.h"

#include <inttypes.h>
#include <string.h>

static uint64_t whole_pages(const struct sr_geometry *g, uint64_t size)
{
    return sr_round_up(sr_max(size, 1), g->plan.page_bytes);
}

static uint64_t range_bytes(const struct sr_geometry *g)
{
    if (g->plan.kind == SR_LATEST_OBJECT)
        return SR_MAX_LANE_BYTES;
    return whole_pages(g, g->records[SR_REQUEST].size);
}

static uint64_t offset_of(const struct sr_geometry *g, uint32_t index)
{
    return g->total + index * range_bytes(g);
}

static void free_past(const struct sr_segment *segment, uint32_t index, uint64_t kept)
{
    const struct sr_geometry *g = &segment->geometry;
    if (kept < range_bytes(g))
        sr_os_deallocate(segment->fd, offset_of(g, index) + kept, range_bytes(g) - kept);
}

void sr_buffer_unmap(struct sr_buffer_view *view)
{
    /* The view is cleared first, since another thread may fork at any moment. */
    struct sr_buffer_view old = *view;
    view->data = NULL;
    view->mapped = 0;
    if (old.data)
        sr_os_unmap(old.data, old.mapped);
}

int sr_buffer_map(struct sr_latest *l, uint32_t index, uint64_t size)
{
    const struct sr_segment *segment = l->endpoint.segment;
    const struct sr_geometry *g = &segment->geometry;
    struct sr_buffer_view *view = &l->views[index];
    if (view->data && size <= view->mapped)
        return SHM_RING_OK;
    struct sr_file_facts facts;
    uint64_t offset = offset_of(g, index), bytes = whole_pages(g, size);
    if (size > range_bytes(g) || sr_os_facts(segment->fd, &facts) || offset + bytes > facts.size)
        return sr_damaged(segment->name, "a value lies past its end");
    sr_buffer_unmap(view);
    char *data;
    int error = sr_os_map_file(segment->fd, offset, bytes, &data);
    if (error)
        return sr_fail_segment(error, "cannot map a value of %" PRIu64 " bytes in '%s': %s", size,
                               segment->name, strerror(error));
    view->mapped = bytes;
    view->data = data;
    return SHM_RING_OK;
}

int sr_buffer_make_room(struct sr_latest *l, uint32_t index, uint64_t size)
{
    const struct sr_segment *segment = l->endpoint.segment;
    const struct sr_geometry *g = &segment->geometry;
    struct sr_buffer *buffer = &l->table->buffers[index];
    uint64_t room = atomic_load(&buffer->room);
    if (room && size <= room)
        return sr_buffer_map(l, index, size);
    uint64_t needed = whole_pages(g, size);
    int status = sr_segment_allocate(segment, offset_of(g, index) + room, needed - room);
    if (status) {
        free_past(segment, index, room); /* the part that fitted would keep /dev/shm full */
        return status;
    }
    atomic_store(&buffer->room, needed);
    if (!(status = sr_buffer_map(l, index, size)))
        sr_os_populate(l->views[index].data, needed);
    return status;
}

void sr_buffer_shrink(struct sr_latest *l, uint32_t index)
{
    const struct sr_segment *segment = l->endpoint.segment;
    struct sr_buffer *buffer = &l->table->buffers[index];
    struct sr_lock no_pins;
    if (sr_os_lock(segment->fd, SR_LOCK_PINS + index, &no_pins))
        return;
    /* [drop]: a reader that pins it after this finds no value there. */
    atomic_store(&buffer->stamp, 0);
    atomic_store(&buffer->room, SR_LARGE_VALUE);
    free_past(segment, index, SR_LARGE_VALUE);
    sr_os_unlock(&no_pins);
}
