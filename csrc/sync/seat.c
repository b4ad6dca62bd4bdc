#include "seat.h"

#include <errno.h>
#include <string.h>

#include "../system/status.h"
#include "doorbell.h"

#define COUNT_MASK UINT32_C(0x7fffffff)

static struct sr_seat_view unpack(uint64_t word)
{
    return (struct sr_seat_view){.state = (enum sr_seat_state)(word & 3),
                                 .taken = (uint32_t)(word >> 2) & COUNT_MASK,
                                 .lost = (uint32_t)(word >> 33)};
}

static uint64_t pack(enum sr_seat_state state, uint32_t taken, uint32_t lost)
{
    return state | (uint64_t)(taken & COUNT_MASK) << 2 | (uint64_t)lost << 33;
}

static uint64_t lock_byte(struct sr_place place)
{
    return (place.reader ? SR_LOCK_READERS : SR_LOCK_WRITERS) + place.index;
}

/* [seat word] Every access is sequentially consistent, and so a release or an acquire: whoever sees
 * that a holder has left also sees all that it committed. */
struct sr_seat_view sr_seat_read(const struct sr_segment *segment, struct sr_place place)
{
    return unpack(atomic_load(&sr_seat_at(segment, place)->word));
}

/* Counts the holder of `word` as lost, unless the word has moved on. */
static void record_loss(struct sr_seat *seat, uint64_t word, bool raised)
{
    struct sr_seat_view view = unpack(word);
    uint32_t pid = atomic_load(&seat->pid);
    if (view.state != SR_SEAT_ATTACHED || atomic_load(&seat->word) != word)
        return;
    atomic_store(&seat->lost_pid, pid);
    atomic_store(&seat->lost_raised, raised);
    atomic_compare_exchange_strong(&seat->word, &word,
                                   pack(SR_SEAT_FAILED, view.taken, view.lost + 1));
}

bool sr_seat_is_held(const struct sr_segment *segment, struct sr_place place)
{
    return sr_os_is_locked(segment->fd, lock_byte(place));
}

struct sr_seat_view sr_seat_probe(const struct sr_segment *segment, struct sr_place place)
{
    struct sr_seat *seat = sr_seat_at(segment, place);
    uint64_t word = atomic_load(&seat->word);
    if (unpack(word).state == SR_SEAT_ATTACHED && !sr_seat_is_held(segment, place))
        record_loss(seat, word, false);
    return sr_seat_read(segment, place);
}

static int open_lane(const struct sr_segment *segment, uint32_t index)
{
    const struct sr_geometry *g = &segment->geometry;
    if (sr_seat_read(segment, (struct sr_place){.index = index}).state == SR_SEAT_NEVER) {
        uint64_t offset = g->lanes_at + index * g->lane_bytes;
        int status = sr_segment_allocate(segment, offset, g->opening_bytes);
        if (status && index) /* the part that fitted would keep /dev/shm full */
            sr_os_deallocate(segment->fd, offset, g->opening_bytes);
        if (status)
            return status;
    }
    /* [open lane] */
    uint32_t used = atomic_load(&segment->header->lanes_used);
    while (used <= index &&
           !atomic_compare_exchange_weak(&segment->header->lanes_used, &used, index + 1)) {
    }
    return SHM_RING_OK;
}

int sr_lock_failed(const struct sr_segment *segment, int error)
{
    return sr_fail_segment(error,
                           "cannot lock a seat of segment '%s' (this needs /proc and a "
                           "free descriptor): %s",
                           segment->name, strerror(error));
}

/* Lock, allocate, publish. */
static int try_seat(const struct sr_segment *segment, struct sr_place place, struct sr_lock *lock)
{
    struct sr_seat *seat = sr_seat_at(segment, place);
    int error = sr_os_lock(segment->fd, lock_byte(place), lock);
    if (error == EAGAIN)
        return SHM_RING_NO_SEAT;
    if (error)
        return sr_lock_failed(segment, error);
    int status = place.reader ? SHM_RING_OK : open_lane(segment, place.index);
    if (status) {
        sr_os_unlock(lock);
        return status;
    }
    /* The lock was free, so a holder that the word still shows is dead. Once that is recorded, here
     * or by a probe, nobody else writes the word. */
    record_loss(seat, atomic_load(&seat->word), false);
    struct sr_seat_view view = sr_seat_read(segment, place);
    atomic_store(&seat->pid, sr_os_pid());
    atomic_store(&seat->word, pack(SR_SEAT_ATTACHED, view.taken + 1, view.lost));
    return SHM_RING_OK;
}

static bool is_vacant_and_drained(const struct sr_segment *segment, struct sr_place place)
{
    struct sr_lane_block *block = sr_segment_block(segment, place.index);
    return sr_seat_read(segment, place).state != SR_SEAT_ATTACHED &&
           atomic_load(&block->written) == atomic_load(&block->read) && !sr_open_slots(block);
}

/* The lowest seat that will do: that keeps scans short, reuses memory, and spreads clients evenly
 * over batchers. A seat whose lane still holds something, or whose holder may be dead, comes last.
 */
static int try_writer_seats(const struct sr_segment *segment, struct sr_place *place,
                            struct sr_lock *lock)
{
    const struct sr_plan *plan = &segment->geometry.plan;
    for (; place->keeps_reader && place->index < plan->lanes; place->index += plan->readers)
        if (is_vacant_and_drained(segment, *place) && !try_seat(segment, *place, lock))
            return SHM_RING_OK;
    int failure = SHM_RING_NO_SEAT;
    for (int choosy = 1; choosy >= 0; choosy--)
        for (place->index = 0; place->index < plan->lanes; place->index++) {
            if (choosy && !is_vacant_and_drained(segment, *place))
                continue;
            int status = try_seat(segment, *place, lock);
            if (!status)
                return SHM_RING_OK;
            if (status != SHM_RING_NO_SEAT) {
                failure = status;
                break;
            }
        }
    return failure;
}

static int no_seat(const struct sr_segment *segment, struct sr_place place)
{
    const struct sr_plan *plan = &segment->geometry.plan;
    bool channel = plan->kind == SR_CHANNEL;
    if (place.reader)
        return sr_fail(SHM_RING_NO_SEAT, "'%s' already has its one %s, in process %u",
                       segment->name, channel ? "batcher" : "consumer",
                       atomic_load(&sr_seat_at(segment, place)->pid));
    return sr_fail(SHM_RING_NO_SEAT,
                   "every seat of '%s' is taken: create it with more than %s=%u, "
                   "or close each one when its task ends, as `with` does",
                   segment->name, channel ? "clients" : "producers", plan->lanes);
}

int sr_seat_take(const struct sr_segment *segment, struct sr_place *place, struct sr_lock *lock)
{
    int status =
        place->reader ? try_seat(segment, *place, lock) : try_writer_seats(segment, place, lock);
    return status == SHM_RING_NO_SEAT ? no_seat(segment, *place) : status;
}

bool sr_seat_await(int64_t began, int64_t deadline)
{
    int64_t left = (int64_t)sr_min(deadline, began + SR_DYING_TIME) - sr_os_now();
    if (left > 0)
        sr_os_nap((int64_t)sr_min(left, 10 * SR_MS));
    return left > 0;
}

void sr_seat_leave(const struct sr_segment *segment, struct sr_place place, bool failed)
{
    struct sr_seat *seat = sr_seat_at(segment, place);
    uint64_t word = atomic_load(&seat->word);
    struct sr_seat_view view = unpack(word);
    if (view.state != SR_SEAT_ATTACHED)
        return;
    if (failed)
        record_loss(seat, word, true);
    else
        atomic_store(&seat->word, pack(SR_SEAT_CLOSED, view.taken, view.lost));
    atomic_fetch_add(&segment->header->events, 1);
    if (place.reader)
        sr_doorbell_ring_writers(segment);
    else
        sr_doorbell_ring_readers(segment);
}
