#include "chunk.h"

#include <errno.h>
#include <inttypes.h>

int sr_queue_damaged(const struct sr_queue *q)
{
    return sr_damaged(q->segment.name, "a cursor, length or ticket is out of range");
}

static bool is_in_place(uint64_t offset, uint64_t bytes)
{
    return offset >= sizeof(struct sr_queue_header) && bytes && !((offset | bytes) >> 62) &&
           (offset | bytes) % sr_os_page_size() == 0;
}

static int refused(uint64_t bytes, int error)
{
    return sr_fail_segment(error, "the system refused %" PRIu64 " bytes for a queue: %s%s", bytes,
                           strerror(error),
                           error == EFBIG ? " (ulimit -f counts all that it was ever given)" : "");
}

int sr_chunk_create(const struct sr_queue *q, uint64_t bytes, struct sr_chunk_view *view)
{
    uint64_t offset = atomic_fetch_add(&q->header->end, bytes), end = offset + bytes;
    if (!is_in_place(offset, bytes))
        return sr_queue_damaged(q);
    char *base;
    int fd = q->segment.fd, error = sr_os_allocate(fd, end - 1, 1);
    if (error || (error = sr_os_allocate(fd, offset, 1)) ||
        (error = sr_os_map_file(fd, offset, bytes, &base))) {
        /* Nobody else knew of the range. Taking it back matters under a limit on file sizes. */
        sr_os_deallocate(fd, offset, bytes);
        atomic_compare_exchange_strong(&q->header->end, &end, offset);
        return refused(bytes, error);
    }
    *view = (struct sr_chunk_view){(struct sr_chunk *)base, offset, bytes};
    view->chunk->bytes = bytes;
    atomic_store(&view->chunk->write, SR_CHUNK_BUSY);
    return SHM_RING_OK;
}

int sr_chunk_fill(const struct sr_queue *q, const struct sr_chunk_view *view)
{
    int error = sr_os_allocate(q->segment.fd, view->offset, view->bytes);
    if (error) {
        sr_chunk_abandon(q, view);
        return refused(view->bytes, error);
    }
    sr_os_populate((char *)view->chunk, view->bytes);
    return SHM_RING_OK;
}

int sr_chunk_open(const struct sr_queue *q, uint32_t lane, uint64_t offset,
                  struct sr_chunk_view *view)
{
    uint64_t bytes = 0;
    struct sr_file_facts facts;
    bool unread = sr_os_read(q->segment.fd, &bytes, sizeof bytes, offset) ||
                  sr_os_facts(q->segment.fd, &facts);
    if (sr_chunk_is_passed(q, lane, offset))
        return SR_AGAIN;
    if (unread || !is_in_place(offset, bytes) || offset + bytes > facts.size)
        return sr_queue_damaged(q);
    char *base;
    int error = sr_os_map_file(q->segment.fd, offset, bytes, &base);
    if (error)
        return refused(bytes, error);
    *view = (struct sr_chunk_view){(struct sr_chunk *)base, offset, bytes};
    return SHM_RING_OK;
}

void sr_chunk_close(const struct sr_queue *q, uint32_t lane, struct sr_chunk_view *view)
{
    if (!view->chunk)
        return;
    sr_os_unmap((char *)view->chunk, view->bytes);
    if (sr_chunk_is_passed(q, lane, view->offset))
        sr_os_deallocate(q->segment.fd, view->offset, view->bytes);
    *view = (struct sr_chunk_view){0};
}

/* All but the page of the header, which leads to the next chunk. */
static void free_data(const struct sr_queue *q, const struct sr_chunk_view *view)
{
    uint64_t page = sr_os_page_size();
    if (view->bytes > page)
        sr_os_deallocate(q->segment.fd, view->offset + page, view->bytes - page);
}

void sr_chunk_pass(const struct sr_queue *q, uint32_t lane, struct sr_chunk_view *view,
                   uint64_t next)
{
    uint64_t offset = view->offset;
    free_data(q, view); /* first, so that a kill costs a page at most */
    atomic_compare_exchange_strong(&q->header->lanes[lane].first, &offset, next);
    sr_chunk_close(q, lane, view);
}

void sr_chunk_abandon(const struct sr_queue *q, const struct sr_chunk_view *view)
{
    atomic_fetch_xor(&view->chunk->write, SR_CHUNK_BUSY ^ SR_CHUNK_SEALED);
    free_data(q, view);
}

void sr_chunk_seal(const struct sr_queue *q, const struct sr_chunk_view *view)
{
    if (view->bytes <= SR_KEPT_CHUNK_BYTES || !q->can_free)
        return;
    uint64_t write = atomic_load(&view->chunk->write);
    /* [seal] races with [claim]. Only an idle cursor can equal `read`, which has no state. */
    if ((write & SR_CHUNK_STATES) == SR_CHUNK_SEALED ||
        (write == atomic_load(&view->chunk->read) &&
         atomic_compare_exchange_strong(&view->chunk->write, &write, write | SR_CHUNK_SEALED)))
        free_data(q, view);
}
