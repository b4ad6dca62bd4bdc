/* The putter's side of a queue: its seat, the sizes of its chunks, and the commit. */
#include "chunk.h"

/* A chunk doubles up to ITEMS items, within these bounds. */
#define SMALL_CHUNK (UINT64_C(1) << 20)
#define LARGE_CHUNK (UINT64_C(64) << 20)
enum { ITEMS = 16 };

/* A lane that needs a chunk again within this time of its last is a stream. */
#define STREAM_TIME (1000 * SR_MS)

/* A getter that copies nothing for this long has other work to do. */
#define BETWEEN_GETS (100 * SR_US)

static uint32_t lane_of(uint64_t tail) { return tail % SR_MAX_LANES; }

/* Nobody waits for a putter, so nobody else would notice that one has died. Without this its seat
 * would be the last to be reused, and getters would have ever more lanes to scan. */
static void probe_some_seats(const struct sr_queue *q)
{
    uint32_t used = sr_segment_lanes_used(&q->segment), count = (uint32_t)sr_min(used, 8);
    for (uint32_t turn = atomic_fetch_add(&q->header->probes, count); count--; turn++)
        sr_seat_probe(&q->segment, (struct sr_place){.index = turn % used});
}

static int take_seat(struct sr_queue *q)
{
    struct sr_queue_putter *p = &q->putter;
    struct sr_place place = {0};
    sr_chunk_close(q, p->lane, &p->view); /* the parent's, in a forked child */
    *p = (struct sr_queue_putter){0};
    probe_some_seats(q);
    int status = sr_seat_take(&q->segment, &place, &p->lock);
    if (status == SHM_RING_NO_SEAT)
        return sr_fail(status,
                       "%d processes have put into this queue and still hold it, which is "
                       "the limit",
                       SR_MAX_LANES);
    p->lane = status ? 0 : place.index;
    return status;
}

/* Maps the last chunk that a predecessor left in the lane, if any. */
static int find_last_chunk(struct sr_queue *q)
{
    struct sr_queue_putter *p = &q->putter;
    _Atomic uint64_t *first = &q->header->lanes[p->lane].first;
    uint64_t recent = atomic_load(&q->header->lanes[p->lane].recent);
    for (uint64_t offset = sr_max(atomic_load(first), recent); offset;) {
        int status = sr_chunk_open(q, p->lane, offset, &p->view);
        if (status && status != SR_AGAIN)
            return status;
        uint64_t next = status ? 0 : atomic_load(&p->view.chunk->next);
        if (sr_chunk_is_passed(q, p->lane, offset)) {
            next = atomic_load(first);
        } else if (!next && !status) {
            p->written = atomic_load(&p->view.chunk->write) & ~(uint64_t)SR_CHUNK_STATES;
            p->read = atomic_load(&p->view.chunk->read);
            break;
        }
        sr_chunk_close(q, p->lane, &p->view);
        if (next <= offset)
            return sr_queue_damaged(q);
        offset = next;
    }
    return SHM_RING_OK;
}

static uint64_t largest_chunk(const struct sr_queue *q, uint64_t need)
{
    uint64_t items = q->maxsize ? sr_min(q->maxsize + 2, ITEMS) : ITEMS;
    return need > LARGE_CHUNK / 2 ? need : sr_min(sr_max(items * need, SMALL_CHUNK), LARGE_CHUNK);
}

static uint64_t chunk_bytes(uint64_t capacity)
{
    uint64_t page = sr_os_page_size();
    return (capacity + sizeof(struct sr_chunk) + page - 1) / page * page;
}

/* Chooses the capacity of the next chunk, and whether it is warm. A backlog is not, so all of its
 * memory comes back as it drains. A stream pays for that once, and then keeps its pages. */
static uint64_t plan_chunk(struct sr_queue *q, uint64_t need, bool outgrown)
{
    struct sr_queue_putter *p = &q->putter;
    uint64_t most = largest_chunk(q, need),
             before = p->view.chunk ? sr_chunk_capacity(&p->view) : 0;
    if (!q->can_free)
        return sr_max(need, outgrown ? 2 * before : 0);
    int64_t now = sr_os_now();
    /* Where a chunk can hold all of `maxsize`, to outgrow one is no sign of a backlog. */
    bool bounded = q->maxsize && q->maxsize <= most / need;
    bool streams = outgrown ? bounded || (p->warm && before < most)
                            : before && now - p->opened_at < STREAM_TIME;
    p->warm = streams && need <= LARGE_CHUNK / 2;
    p->opened_at = now;
    if (outgrown && bounded && need > SMALL_CHUNK && sr_segment_lanes_used(&q->segment) == 1)
        return most; /* each step on the way would cost its page faults */
    return sr_min(most, sr_max(2 * need, outgrown ? 2 * before : p->warm ? before : 0));
}

static int link_chunk(struct sr_queue *q, uint64_t capacity)
{
    struct sr_queue_putter *p = &q->putter;
    struct sr_chunk_view view;
    int status = sr_chunk_create(q, chunk_bytes(capacity), &view);
    if (status)
        return status;
    atomic_store(&view.chunk->warm, p->warm);
    if (p->view.chunk)
        atomic_store(&p->view.chunk->final, sr_queue_last(q, p->lane));
    /* [link] pairs with [follow]: `final` and the new chunk's header are visible before this. */
    atomic_store(p->view.chunk ? &p->view.chunk->next : &q->header->lanes[p->lane].first,
                 view.offset);
    atomic_store(&q->header->lanes[p->lane].recent, view.offset);
    sr_chunk_close(q, p->lane, &p->view);
    p->view = view;
    p->written = p->read = p->small_bytes = 0;
    return sr_chunk_fill(q, &view);
}

static int add_chunk(struct sr_queue *q, uint64_t need, bool outgrown)
{
    return link_chunk(q, plan_chunk(q, need, outgrown)) ? link_chunk(q, need) : SHM_RING_OK;
}

static bool has_room(struct sr_queue_putter *p, uint64_t need)
{
    uint64_t capacity = sr_chunk_capacity(&p->view);
    if (p->written - p->read + need > capacity)
        /* [reuse] pairs with [pass]: the winner has copied a frame before it is overwritten. */
        p->read = atomic_load_explicit(&p->view.chunk->read, memory_order_acquire);
    return need <= capacity && p->written - p->read <= capacity - need;
}

/* Whether the large items that this chunk was made for have stopped coming. */
static bool is_oversized(struct sr_queue *q, uint64_t need)
{
    struct sr_queue_putter *p = &q->putter;
    if (p->view.bytes <= 4 * SMALL_CHUNK || !q->can_free)
        return false;
    p->small_bytes = p->view.bytes > 4 * largest_chunk(q, need) ? p->small_bytes + need : 0;
    return p->small_bytes > p->view.bytes / 4;
}

/* A larger chunk for large items costs as much as dozens of copies. So while a getter is copying an
 * item out, a putter first lets it finish. Returns whether that made room. */
static bool let_getter_finish(struct sr_queue *q, uint64_t need)
{
    struct sr_queue_putter *p = &q->putter;
    if (need <= SMALL_CHUNK || 2 * need > sr_chunk_capacity(&p->view))
        return false;
    int64_t now = sr_os_now(), seen_copying = now, until = now + sr_queue_copy_time(need);
    while (!has_room(p, need)) {
        sr_os_yield();
        bool is_copying = atomic_load(&q->header->copying) > atomic_load(&q->header->head);
        now = sr_os_now();
        if (is_copying)
            seen_copying = now;
        if (now > until || now - seen_copying > BETWEEN_GETS)
            return has_room(p, need);
    }
    return true;
}

/* Makes the lane's last chunk busy, with room for `need` bytes. */
static int claim_room(struct sr_queue *q, uint64_t need)
{
    struct sr_queue_putter *p = &q->putter;
    int status = p->view.chunk ? SHM_RING_OK : find_last_chunk(q);
    if (status || !p->view.chunk)
        return status ? status : add_chunk(q, need, false);
    uint64_t write = p->written | SR_CHUNK_IDLE;
    if ((!has_room(p, need) && !let_getter_finish(q, need)) || is_oversized(q, need))
        return add_chunk(q, need, atomic_load(&p->view.chunk->write) == write);
    /* [claim] fails on a chunk that was sealed, or in which a predecessor was killed. */
    if (!atomic_compare_exchange_strong(&p->view.chunk->write, &write, write | SR_CHUNK_BUSY))
        return add_chunk(q, need, false);
    return SHM_RING_OK;
}

/* `head` only grows, so a cached one can be wrong only on the safe side. */
static bool is_full(struct sr_queue *q, uint64_t tail)
{
    uint64_t puts = tail >> SR_LANE_BITS;
    return q->maxsize && puts >= q->putter.head + q->maxsize &&
           puts >= (q->putter.head = atomic_load(&q->header->head)) + q->maxsize;
}

bool sr_queue_is_full(struct sr_queue *q)
{
    return q->maxsize && is_full(q, atomic_load(&q->header->tail));
}

int sr_queue_reserve(struct sr_queue *q, uint64_t size, struct sr_region *region)
{
    return sr_queue_is_full(q) ? SHM_RING_TIMEOUT : sr_queue_reserve_again(q, size, region);
}

int sr_queue_reserve_again(struct sr_queue *q, uint64_t size, struct sr_region *region)
{
    struct sr_queue_putter *p = &q->putter;
    int status = sr_os_holds(&p->lock) ? SHM_RING_OK : take_seat(q);
    if (status || (status = claim_room(q, sr_queue_frame_bytes(size))))
        return status;
    p->staged = sr_queue_frame_bytes(size);
    struct sr_queue_frame *frame = sr_chunk_frame(&p->view, p->written);
    atomic_store_explicit(&frame->size, size, memory_order_relaxed);
    *region = sr_chunk_payload(&p->view, frame, size);
    return SHM_RING_OK;
}

/* [displace] pairs with [last]. It comes before the swap that makes `tail` forget this ticket. */
static void record_last(const struct sr_queue *q, uint64_t tail)
{
    _Atomic uint64_t *last = &q->header->lanes[lane_of(tail)].last;
    uint64_t known = atomic_load(last), ticket = tail >> SR_LANE_BITS;
    while (known < ticket && !atomic_compare_exchange_weak(last, &known, ticket)) {
    }
}

static inline bool commit(struct sr_queue *q, bool is_bounded)
{
    struct sr_queue_putter *p = &q->putter;
    struct sr_queue_frame *frame = sr_chunk_frame(&p->view, p->written);
    uint64_t tail = atomic_load(&q->header->tail);
    bool committed = false;
    while (!committed && !(is_bounded && is_full(q, tail))) {
        uint64_t ticket = (tail >> SR_LANE_BITS) + 1;
        if (lane_of(tail) != p->lane)
            record_last(q, tail);
        atomic_store_explicit(&frame->ticket, ticket, memory_order_relaxed);
        /* [commit] pairs with [tail]: the frame is visible before the count that covers it. */
        committed = atomic_compare_exchange_strong(&q->header->tail, &tail,
                                                   ticket << SR_LANE_BITS | p->lane);
    }
    p->written += committed ? p->staged : 0;
    /* Pairs with [seal]: the frame was written before its page can be freed. */
    atomic_store_explicit(&p->view.chunk->write, p->written | SR_CHUNK_IDLE, memory_order_release);
    if (committed)
        sr_queue_ring(q, SR_QUEUE_ITEM);
    return committed;
}

bool sr_queue_commit(struct sr_queue *q) { return commit(q, true); }

void sr_queue_commit_again(struct sr_queue *q)
{
    commit(q, false);
    sr_queue_task_done(q); /* it was counted when it was first put */
}

void sr_queue_cool(struct sr_queue *q)
{
    struct sr_queue_putter *p = &q->putter;
    if (sr_os_holds(&p->lock) && p->view.chunk) {
        atomic_store(&p->view.chunk->warm, p->warm = false);
        sr_chunk_seal(q, &p->view);
    }
}
