/* The getter's side of a queue. All that it keeps is a cache, so it is still good after a fork. */
#include <errno.h>
#include <stdlib.h>

#include "chunk.h"

enum { CONTESTED_BYTES = 256 << 10 };

/* What a look at one lane can find, beside the item and an error. */
enum { LOOK_AGAIN = SR_AGAIN, ELSEWHERE = SR_AGAIN - 1 };

int sr_queue_reload(struct sr_queue *q)
{
    struct sr_queue_getter *g = &q->getter;
    /* [tail] */
    uint64_t tail = atomic_load(&q->header->tail);
    uint32_t lane = tail % SR_MAX_LANES;
    uint32_t lanes = (uint32_t)sr_max(sr_segment_lanes_used(&q->segment), lane + 1);
    if (lanes > g->lanes) {
        struct sr_queue_source *sources = realloc(g->sources, lanes * sizeof *sources);
        if (!sources)
            return sr_fail_segment(ENOMEM, "out of memory");
        memset(sources + g->lanes, 0, (lanes - g->lanes) * sizeof *sources);
        g->sources = sources;
        g->lanes = lanes;
    }
    g->tail = g->sources[lane].last = tail >> SR_LANE_BITS;
    g->streak = 0;
    return SHM_RING_OK;
}

static int map_first(struct sr_queue *q, uint32_t lane, uint64_t first)
{
    struct sr_queue_getter *g = &q->getter;
    sr_chunk_close(q, lane, &g->sources[lane].view);
    int status = sr_chunk_open(q, lane, first, &g->sources[lane].view);
    if (status != SHM_RING_SEGMENT_ERROR || sr_error_number() != ENOMEM)
        return status;
    /* What was put must still come out, so give up every other mapping. */
    sr_chunk_close(q, q->putter.lane, &q->putter.view);
    for (uint32_t other = 0; other < g->lanes; other++)
        sr_chunk_close(q, other, &g->sources[other].view);
    return sr_chunk_open(q, lane, first, &g->sources[lane].view);
}

/* Looks for the ticket after `head`, in a lane whose last ticket is above `head`. */
static int look_in_lane(struct sr_queue *q, uint32_t lane, uint64_t head,
                        struct sr_queue_item *item)
{
    struct sr_queue_source *source = &q->getter.sources[lane];
    struct sr_chunk_view *view = &source->view;
    for (uint64_t passed = 0;;) {
        /* [follow] */
        uint64_t first = atomic_load(&q->header->lanes[lane].first);
        int status = view->chunk && view->offset == first ? SHM_RING_OK : map_first(q, lane, first);
        if (status)
            return status;
        struct sr_chunk *chunk = view->chunk;
        uint64_t next = atomic_load(&chunk->next), final = atomic_load(&chunk->final);
        uint64_t position = atomic_load(&chunk->read);
        bool spent = next && final <= head;
        struct sr_queue_frame *frame = sr_chunk_frame(view, spent ? 0 : position);
        /* Acquires, so that the checks below come after them. */
        uint64_t size = atomic_load_explicit(&frame->size, memory_order_acquire);
        uint64_t ticket = atomic_load_explicit(&frame->ticket, memory_order_acquire);
        if (atomic_load(&chunk->read) != position || sr_chunk_is_passed(q, lane, first) ||
            atomic_load(&q->header->head) != head)
            return LOOK_AGAIN;
        if (spent) {
            if (next <= first)
                return sr_queue_damaged(q);
            sr_chunk_pass(q, lane, view, next);
            return LOOK_AGAIN;
        }
        if (size > sr_chunk_capacity(view) - sizeof *frame || passed > sr_chunk_capacity(view))
            return sr_queue_damaged(q);
        if (ticket > head) {
            source->ahead = ticket;
            *item = (struct sr_queue_item){sr_chunk_payload(view, frame, size), ticket, position};
            return ticket == head + 1 ? SHM_RING_OK : ELSEWHERE;
        }
        passed += sr_queue_frame_bytes(size);
        atomic_compare_exchange_strong(&chunk->read, &position,
                                       position + sr_queue_frame_bytes(size));
    }
}

/* The lane of the last item comes first, as it most often has the next. */
static int look_in_lanes(struct sr_queue *q, uint64_t head, struct sr_queue_item *item)
{
    struct sr_queue_getter *g = &q->getter;
    for (uint32_t left = g->lanes, lane = g->current; left--;
         lane = lane + 1 < g->lanes ? lane + 1 : 0) {
        struct sr_queue_source *source = &g->sources[lane];
        if (source->ahead > head + 1)
            continue;
        if (source->last <= head) /* [last] */
            source->last = atomic_load(&q->header->lanes[lane].last);
        int status = source->last > head ? look_in_lane(q, lane, head, item) : ELSEWHERE;
        if (status != ELSEWHERE) {
            g->current = lane;
            return status;
        }
    }
    return atomic_load(&q->header->head) == head ? sr_queue_damaged(q) : LOOK_AGAIN;
}

int sr_queue_peek(struct sr_queue *q, struct sr_queue_item *item)
{
    int status;
    do {
        uint64_t head = atomic_load(&q->header->head);
        if (q->getter.tail <= head && (status = sr_queue_reload(q)))
            return status;
        status = q->getter.tail <= head ? SHM_RING_TIMEOUT : look_in_lanes(q, head, item);
    } while (status == LOOK_AGAIN);
    return status;
}

bool sr_queue_take(struct sr_queue *q, const struct sr_queue_item *item)
{
    struct sr_queue_getter *g = &q->getter;
    struct sr_queue_source *source = &g->sources[g->current];
    struct sr_chunk *chunk = source->view.chunk;
    uint64_t head = item->ticket - 1, position = item->position;
    /* [take]: the copy is complete before anybody can see that its frame may be passed. */
    bool won = atomic_compare_exchange_strong(&q->header->head, &head, item->ticket);
    if (won) {
        g->streak++;
        /* [pass] */
        atomic_compare_exchange_strong(&chunk->read, &position,
                                       position + sr_queue_frame_bytes(item->region.size));
        if (q->maxsize)
            sr_queue_ring(q, SR_QUEUE_ROOM);
    }
    /* A loser does this too, as its copy may have brought freed pages back. */
    if (sr_chunk_is_passed(q, g->current, source->view.offset))
        sr_chunk_close(q, g->current, &source->view);
    else if ((!won || source->last == item->ticket) && !atomic_load(&chunk->warm))
        sr_chunk_seal(q, &source->view);
    return won;
}

bool sr_queue_is_contested(struct sr_queue *q, const struct sr_queue_item *item)
{
    struct sr_queue_getter *g = &q->getter;
    if (item->region.size < CONTESTED_BYTES || g->marked == item->ticket)
        return false;
    if (atomic_exchange(&q->header->copying, item->ticket) != item->ticket) {
        g->marked = item->ticket;
        return false;
    }
    int64_t now = sr_os_now();
    if (g->contested != item->ticket) {
        g->contested = item->ticket;
        g->contested_at = now;
    }
    return now - g->contested_at < sr_queue_copy_time(item->region.size);
}
