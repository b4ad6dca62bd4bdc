/* A lock-free queue with many putters and many getters, and no bound unless it is given one.
 *
 *     putter                                   getter
 *     sr_queue_reserve(q, size, &region);      sr_queue_peek(q, &item);
 *     fill the region                          copy item.region
 *     if (!sr_queue_commit(q)) it is full;     if (!sr_queue_take(q, &item)) drop the copy;
 *
 * Items have the tickets 1, 2, 3 and so on, with no gaps. `tail` counts those put and `head` those
 * taken, and each moves by one compare-and-swap. That is the moment of the put or the get; all else
 * that either does is private, or can be done by anybody. So a process that is killed or stopped
 * holds nothing, the order is that of the commits, and tail - head is the exact size.
 *
 * Putting. Each putting process has a lane, where it stages a frame with the ticket after `tail`.
 * It commits by swapping (ticket, lane) into `tail`, if that leaves at most `maxsize` items. A
 * loser relabels its frame and tries again. Before a putter displaces another lane from `tail`, it
 * raises that lane's `last`. So a lane's last ticket is always known, from one word or the other,
 * and a frame that was only staged is never within it.
 *
 * Getting. With head = h, a lane holds an untaken item exactly if its last ticket is above h. Its
 * chunk's `read` then points at a committed frame: the oldest untaken one, or one that a getter has
 * taken and not yet passed, which anybody passes for it. A getter reads the frame's header, and
 * believes it only if `read`, `first` and `head` have not changed meanwhile; none of them ever
 * returns to an old value. It copies the item with ticket h + 1, and swaps `head` from h. If that
 * succeeds, the item was untaken all along, so `read` had not passed it, so nothing overwrote or
 * freed it: the copy is whole. A loser's copy may be rubbish, but it was read within bounds.
 *
 * Memory. A lane is a chain of chunks, and each chunk is a ring. When an item does not fit, the
 * holder links a new chunk and never writes the old one again. A getter frees that once its final
 * ticket is taken. A getter may also seal a drained chunk, by a swap that fails while the holder is
 * writing, and free its data; the holder then links a new one. So whatever is freed is never
 * written again, and it does no harm if a process that was stopped frees it late, or twice.
 * Where the system cannot free a part of a file, as under gVisor, no chunk is sealed or replaced by
 * a smaller one. A lane's chunk then doubles until it holds the largest backlog, and is kept.
 *
 * One thread at a time uses a `struct sr_queue`, but any number may wait on it and count. */
#ifndef SR_QUEUE_H
#define SR_QUEUE_H

#include "../sync/endpoint.h"
#include "../system/region.h"
#include "layout.h"

/* One process's mapping of one chunk. */
struct sr_chunk_view {
    struct sr_chunk *chunk; /* or NULL */
    uint64_t offset, bytes;
};

/* What a getter knows of a lane. */
struct sr_queue_source {
    struct sr_chunk_view view;
    uint64_t last;   /* its last ticket, or an earlier one */
    uint64_t ahead;  /* its oldest untaken ticket, when it was last looked at */
    uint64_t tidied; /* its chunk's `write`, at the last sr_queue_tidy() */
};

struct sr_queue_putter {
    struct sr_lock lock;
    uint32_t lane;
    struct sr_chunk_view view;
    uint64_t written, read; /* its own cursor, and its cached copy of the other */
    uint64_t head;          /* cached */
    uint64_t staged;        /* bytes */
    uint64_t small_bytes;   /* bytes put since an item that needed a chunk as large as this */
    int64_t opened_at;
    bool warm;
};

struct sr_queue_getter {
    struct sr_queue_source *sources;
    uint32_t lanes, current, tidy_from;
    uint64_t tail;              /* cached; only the count */
    uint64_t streak;            /* items taken since then */
    uint64_t marked, contested; /* tickets */
    int64_t contested_at, tidied_at;
};

struct sr_queue {
    struct sr_queue_header *header;
    uint64_t maxsize;
    bool can_free;
    struct sr_segment segment; /* its `fd` is -1 once the queue has been let go */
    struct sr_queue_putter putter;
    struct sr_queue_getter getter;
};

struct sr_queue_item {
    struct sr_region region;
    uint64_t ticket, position;
};

int sr_queue_create(uint64_t maxsize, struct sr_queue **q);

/* Joins the queue of this id, and takes over the descriptor whatever the result. */
int sr_queue_adopt(int fd, uint64_t id, struct sr_queue **q);

/* Stops holding the queue. It can still be counted, and waited on. */
void sr_queue_let_go(struct sr_queue *q);
void sr_queue_free(struct sr_queue *q);

/* These two return SHM_RING_TIMEOUT, with no sentence, if the queue is full or empty. */
int sr_queue_reserve(struct sr_queue *q, uint64_t size, struct sr_region *region);
int sr_queue_peek(struct sr_queue *q, struct sr_queue_item *item);
bool sr_queue_is_full(struct sr_queue *q); /* for a putter */
bool sr_queue_commit(struct sr_queue *q);
bool sr_queue_take(struct sr_queue *q, const struct sr_queue_item *item);

/* The same two steps for an item that was taken and not used. It may go past `maxsize`, and it is
 * no new task. */
int sr_queue_reserve_again(struct sr_queue *q, uint64_t size, struct sr_region *region);
void sr_queue_commit_again(struct sr_queue *q);

/* Whether to leave a large item to the getter that is copying it. That holds only for a moment. */
bool sr_queue_is_contested(struct sr_queue *q, const struct sr_queue_item *item);

/* For a getter with time to spare: frees drained chunks that have been left alone. */
void sr_queue_tidy(struct sr_queue *q);

/* For a putter that has finished: its chunk is freed as soon as it drains. */
void sr_queue_cool(struct sr_queue *q);

/* Returns false if nothing is unfinished. */
bool sr_queue_task_done(struct sr_queue *q);

/* One thread's wait, for sr_queue_wait(), which is as sr_endpoint_wait(). */
struct sr_queue_waiter {
    struct sr_endpoint endpoint;
    const struct sr_queue *queue;
    enum sr_queue_event event;
    uint64_t puts; /* when it began */
};
struct sr_queue_waiter sr_queue_waiter(const struct sr_queue *q, enum sr_queue_event event);
int sr_queue_wait(struct sr_queue_waiter *waiter, int64_t deadline);

void sr_queue_wake_one(struct sr_queue_bell *bell);

/* After a swap of `tail` or `head`. Those are sequentially consistent, and so is this load, which
 * does the work of [waker fence] in doorbell.h. */
static inline void sr_queue_ring(const struct sr_queue *q, enum sr_queue_event event)
{
    if (__builtin_expect(atomic_load(&q->header->bells[event].sleep), 0))
        sr_queue_wake_one(&q->header->bells[event]);
}

static inline uint64_t sr_queue_puts(const struct sr_queue *q)
{
    return atomic_load(&q->header->tail) >> SR_LANE_BITS;
}

/* Never more than it was at some moment of the call. */
static inline uint64_t sr_queue_size(const struct sr_queue *q)
{
    uint64_t puts = sr_queue_puts(q);
    return puts - sr_min(puts, atomic_load(&q->header->head));
}

/* Whether the next peek has to look at `tail`, which takes its cache line from the putters. */
static inline bool sr_queue_has_caught_up(const struct sr_queue *q)
{
    return q->getter.tail <= atomic_load(&q->header->head);
}

/* Whether nothing was in it at some moment of the call. */
static inline bool sr_queue_is_empty(const struct sr_queue *q)
{
    uint64_t head = atomic_load(&q->header->head);
    return sr_queue_puts(q) <= head;
}

#endif
