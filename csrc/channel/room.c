#include "room.h"

#include "overflow.h"

/* A client can do without more slots, so it leaves this much of /dev/shm to those who cannot. */
#define RESERVE_BYTES (UINT64_C(16) << 20)
#define GROWTH_PAUSE (1000 * SR_MS)

/* A slot with more than this shrinks, once its requests have been far smaller for so long. */
#define LARGE_BYTES (UINT64_C(1) << 20)
#define IDLE_TIME (1000 * SR_MS)

static uint64_t total(struct sr_need need) { return need.request + need.reply; }

static uint64_t lane_at(const struct sr_geometry *g, uint32_t lane)
{
    return g->lanes_at + lane * g->lane_bytes;
}

static struct sr_need whole_slot(const struct sr_geometry *g)
{
    return (struct sr_need){g->reply_head_at, g->slot_bytes - g->reply_head_at};
}

void sr_room_init(struct sr_room *room, const struct sr_segment *segment, uint32_t lane)
{
    const struct sr_geometry *g = &segment->geometry;
    room->segment = segment;
    room->lane = lane;
    if (g->opening_bytes) {
        room->held[0] = whole_slot(g);
        room->bytes = g->slot_bytes;
    }
    if (g->opening_bytes == g->lane_bytes)
        room->params_bytes = g->lane_bytes - g->params_at;
    atomic_store(&sr_segment_block(segment, lane)->in_use, false);
}

/* A batcher touches only open slots, so it is done with the lane if there are none. */
static void empty_lane(const struct sr_segment *segment, uint32_t lane)
{
    const struct sr_geometry *g = &segment->geometry;
    struct sr_place batcher = {.reader = true, .index = lane % g->plan.readers};
    if (sr_open_slots(sr_segment_block(segment, lane)) && sr_seat_is_held(segment, batcher))
        return;
    sr_os_deallocate(segment->fd, lane_at(g, lane), g->lane_bytes);
    sr_overflow_free_lane(segment, lane);
}

int sr_room_enter(struct sr_room *room)
{
    if (!room->in_use) {
        room->in_use = true;
        atomic_store_explicit(&sr_segment_block(room->segment, room->lane)->in_use, true,
                              memory_order_relaxed);
        /* [use fence] pairs with [empty fence]: the flag is out before the look at `finished`. */
        atomic_thread_fence(memory_order_seq_cst);
    }
    return sr_segment_finished(room->segment) ? sr_stream_check(room->segment) : SHM_RING_OK;
}

void sr_room_leave(struct sr_room *room)
{
    if (!room->in_use)
        return;
    room->in_use = false;
    /* [done] pairs with [in use]: the last reply has been read before the lane is emptied. There is
     * no fence after it: if both sides miss each other, the memory only stays until the close. */
    atomic_store_explicit(&sr_segment_block(room->segment, room->lane)->in_use, false,
                          memory_order_release);
    if (sr_segment_finished(room->segment))
        empty_lane(room->segment, room->lane);
}

/* Weights that were sent from outside the owner's PID namespace lie behind the segment. */
static void empty_weights(const struct sr_segment *segment)
{
    uint64_t start = sr_round_up(segment->geometry.total, segment->geometry.plan.page_bytes);
    struct sr_file_facts facts;
    struct sr_lock lock = {0};
    if (sr_os_facts(segment->fd, &facts) || facts.size <= start ||
        sr_os_lock(segment->fd, SR_LOCK_UPDATE, &lock))
        return;
    sr_os_deallocate(segment->fd, start, sr_min(facts.size, SR_OVERFLOW_AT) - start);
    sr_os_unlock(&lock);
}

void sr_channel_free_memory(const struct sr_segment *segment)
{
    if (!sr_segment_finished(segment))
        return;
    /* [empty fence] pairs with [use fence]: `finished` is out before the look at each flag. */
    atomic_thread_fence(memory_order_seq_cst);
    /* The first lane has its memory from the start, whether or not it is ever taken. */
    for (uint32_t lane = 0; lane < sr_max(sr_segment_lanes_used(segment), 1); lane++) {
        /* [in use] */
        bool in_use =
            atomic_load_explicit(&sr_segment_block(segment, lane)->in_use, memory_order_acquire);
        if (!in_use || !sr_seat_is_held(segment, (struct sr_place){.index = lane}))
            empty_lane(segment, lane);
    }
    empty_weights(segment);
}

/* Makes the memory of the area at `offset` reach from *held bytes to `wanted`. */
static int extend(struct sr_room *room, uint64_t offset, uint64_t *held, uint64_t wanted)
{
    const struct sr_segment *segment = room->segment;
    if (wanted <= *held)
        return SHM_RING_OK;
    offset += lane_at(&segment->geometry, room->lane) + *held;
    int status = sr_segment_allocate(segment, offset, wanted - *held);
    if (!status) {
        room->bytes += wanted - *held;
        *held = wanted;
    } else if (!sr_open_slots(sr_segment_block(segment, room->lane))) {
        /* The part that fitted would keep /dev/shm full. But an open request may be one that the
         * seat's last holder left there. */
        sr_os_deallocate(segment->fd, offset, wanted - *held);
    }
    return status;
}

static void cut(struct sr_room *room, uint64_t offset, uint64_t *held, uint64_t wanted)
{
    if (wanted >= *held)
        return;
    offset += lane_at(&room->segment->geometry, room->lane) + wanted;
    sr_os_deallocate(room->segment->fd, offset, *held - wanted);
    room->bytes -= *held - wanted;
    *held = wanted;
}

/* In whole pages, so that a request that is a little longer than the last needs no system call. */
static struct sr_need rounded(const struct sr_geometry *g, struct sr_need need)
{
    struct sr_need most = whole_slot(g);
    return (struct sr_need){sr_min(sr_round_up(need.request, g->plan.page_bytes), most.request),
                            sr_min(sr_round_up(need.reply, g->plan.page_bytes), most.reply)};
}

static int grow(struct sr_room *room, uint32_t slot, struct sr_need need)
{
    const struct sr_geometry *g = &room->segment->geometry;
    struct sr_need *held = &room->held[slot], wanted = rounded(g, need);
    uint64_t at = slot * g->slot_bytes;
    room->needed_at[slot] = sr_os_now();
    int status = extend(room, at, &held->request, wanted.request);
    return status ? status : extend(room, at + g->reply_head_at, &held->reply, wanted.reply);
}

static void shrink_if_idle(struct sr_room *room, uint32_t slot, struct sr_need need)
{
    const struct sr_geometry *g = &room->segment->geometry;
    struct sr_need *held = &room->held[slot], wanted = rounded(g, need);
    int64_t now = sr_os_now();
    if (total(wanted) > total(*held) / 4) {
        room->needed_at[slot] = now;
    } else if (now - room->needed_at[slot] > IDLE_TIME) {
        cut(room, slot * g->slot_bytes, &held->request, wanted.request);
        cut(room, slot * g->slot_bytes + g->reply_head_at, &held->reply, wanted.reply);
    }
}

static bool fits(const struct sr_room *room, uint32_t slot, struct sr_need need)
{
    return need.request <= room->held[slot].request && need.reply <= room->held[slot].reply;
}

bool sr_room_can_spare(const struct sr_room *room, uint64_t bytes)
{
    return sr_os_free_bytes(room->segment->fd) >= RESERVE_BYTES + bytes;
}

bool sr_room_fit(struct sr_room *room, uint32_t slot, struct sr_need need, uint32_t sharers,
                 bool may_shrink)
{
    struct sr_need held = room->held[slot];
    if (fits(room, slot, need)) {
        bool is_permanent = !slot && room->segment->geometry.opening_bytes;
        if (total(held) > LARGE_BYTES && may_shrink && !is_permanent)
            shrink_if_idle(room, slot, need);
        return true;
    }
    if (!slot)
        return !grow(room, slot, need);
    uint64_t more =
        sr_max(need.request, held.request) + sr_max(need.reply, held.reply) - total(held);
    bool is_small = total(need) <= SR_LANE_BUDGET / SR_MAX_SLOTS;
    if ((!is_small && room->bytes + more > SR_LANE_BUDGET * sr_max(sharers, 1)) ||
        sr_os_now() < room->grow_after)
        return false;
    if (sr_room_can_spare(room, more) && !grow(room, slot, need))
        return true;
    room->grow_after = sr_os_now() + GROWTH_PAUSE;
    return false;
}

int sr_room_guarantee(struct sr_room *room, struct sr_need need)
{
    return fits(room, 0, need) ? SHM_RING_OK : grow(room, 0, need);
}

int sr_room_hold_params(struct sr_room *room, uint32_t rows)
{
    const struct sr_geometry *g = &room->segment->geometry;
    return extend(room, g->params_at, &room->params_bytes, rows * g->records[SR_PARAMS].size);
}

void sr_room_free(struct sr_room *room)
{
    const struct sr_segment *segment = room->segment;
    const struct sr_geometry *g = &segment->geometry;
    if (g->opening_bytes < g->lane_bytes && !sr_open_slots(sr_segment_block(segment, room->lane)))
        sr_os_deallocate(segment->fd, lane_at(g, room->lane) + g->opening_bytes,
                         g->lane_bytes - g->opening_bytes);
    sr_room_leave(room);
}
