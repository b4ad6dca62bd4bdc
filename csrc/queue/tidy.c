/* Freeing what no get will: the chunks of streams that have stopped, and of putters that died. */
#include "chunk.h"

#define PERIOD (250 * SR_MS)
enum { UNMAPPED_LANES = 8 }; /* that one round looks at, as each costs some system calls */

/* A busy chunk whose seat is free was left by a kill. The lock keeps a successor out meanwhile. */
static void abandon_if_orphaned(struct sr_queue *q, uint32_t lane, const struct sr_chunk_view *view)
{
    struct sr_lock lock;
    if (sr_os_lock(q->segment.fd, SR_LOCK_WRITERS + lane, &lock))
        return;
    if ((atomic_load(&view->chunk->write) & SR_CHUNK_STATES) == SR_CHUNK_BUSY &&
        sr_queue_last(q, lane) <= atomic_load(&q->header->head))
        sr_chunk_abandon(q, view);
    sr_os_unlock(&lock);
}

/* Maps the lane's first chunk that is not spent, and returns whether it could. */
static bool map_oldest(struct sr_queue *q, uint32_t lane, struct sr_chunk_view *view)
{
    for (;;) {
        uint64_t first = atomic_load(&q->header->lanes[lane].first);
        if (view->offset != first)
            sr_chunk_close(q, lane, view);
        if (!view->chunk && (!first || sr_chunk_open(q, lane, first, view)))
            return false;
        uint64_t next = atomic_load(&view->chunk->next), final = atomic_load(&view->chunk->final);
        if (next <= first || final > atomic_load(&q->header->head))
            return true;
        sr_chunk_pass(q, lane, view, next); /* which changes nothing if another was first */
    }
}

static void tidy_lane(struct sr_queue *q, uint32_t lane)
{
    struct sr_queue_source *source = &q->getter.sources[lane];
    if (!map_oldest(q, lane, &source->view) || source->view.bytes <= SR_KEPT_CHUNK_BYTES)
        return;
    uint64_t write = atomic_load(&source->view.chunk->write);
    if (write == source->tidied) {
        if ((write & SR_CHUNK_STATES) == SR_CHUNK_BUSY)
            abandon_if_orphaned(q, lane, &source->view);
        sr_chunk_seal(q, &source->view);
        sr_chunk_close(q, lane, &source->view);
    }
    source->tidied = write;
}

void sr_queue_tidy(struct sr_queue *q)
{
    struct sr_queue_getter *g = &q->getter;
    int64_t now = sr_os_now();
    if (now - g->tidied_at < PERIOD || q->segment.fd < 0 || sr_queue_reload(q))
        return;
    g->tidied_at = now;
    for (uint32_t i = 0; i < g->lanes; i++) {
        uint32_t lane = (g->tidy_from + i) % g->lanes;
        if (i < UNMAPPED_LANES || g->sources[lane].view.bytes > SR_KEPT_CHUNK_BYTES)
            tidy_lane(q, lane);
    }
    g->tidy_from = (g->tidy_from + UNMAPPED_LANES) % g->lanes;
}
