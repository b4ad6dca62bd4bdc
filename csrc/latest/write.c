/* Replacing the value: claiming a buffer, publishing it, and freeing memory that is left over. */
#include "buffer.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

/* Small values go round a few buffers, which gives a reader time to copy without a pin. Larger ones
 * take two in turn, which saves memory and cache. The rest are for when those are not to be had. */
enum { SMALL_VALUE = 64 << 10, USUAL_FOR_SMALL = 4, USUAL_FOR_LARGE = 2 };

/* A further buffer is shrunk once this many puts have done without it. */
enum { IDLE_PUTS = 8 };

#define RETRY_TIME (20 * SR_MS)

static uint64_t lock_byte(uint64_t writer)
{
    return SR_LOCK_LATEST_WRITERS + writer % (UINT64_C(1) << 62);
}

static int become_writer(struct sr_latest *l)
{
    const struct sr_segment *segment = l->endpoint.segment;
    uint64_t writer = sr_max(atomic_fetch_add(&segment->header->tickets, 1) + 1, 1);
    int error = sr_os_lock(segment->fd, lock_byte(writer), &l->writer_lock);
    if (error)
        return sr_lock_failed(segment, error);
    l->writer = writer;
    return SHM_RING_OK;
}

static void give_back(struct sr_buffer *buffer)
{
    /* [give back] pairs with [claim]: the next writer sees all that this one did to the buffer. */
    atomic_store_explicit(&buffer->writer, 0, memory_order_release);
}

static bool is_current(const struct sr_latest *l, uint32_t index)
{
    uint64_t current = atomic_load(&l->table->current);
    return sr_version_in(current) && sr_buffer_in(current) == index;
}

/* A reader locks first and counts second. So the lock is probed only after a new count. */
static bool is_pinned(const struct sr_latest *l, uint32_t index)
{
    struct sr_buffer *buffer = &l->table->buffers[index];
    uint32_t pins = atomic_load(&buffer->pins);
    if (pins == atomic_load(&buffer->pins_ended))
        return false;
    if (sr_os_is_locked(l->endpoint.segment->fd, SR_LOCK_PINS + index))
        return true;
    atomic_store(&buffer->pins_ended, pins);
    return false;
}

static bool try_claim(struct sr_latest *l, uint32_t index, bool heeds_pins)
{
    struct sr_buffer *buffer = &l->table->buffers[index];
    uint64_t holder = atomic_load(&buffer->writer);
    if (holder && holder != l->writer &&
        sr_os_is_locked(l->endpoint.segment->fd, lock_byte(holder)))
        return false;
    /* [claim] */
    if (!atomic_compare_exchange_strong(&buffer->writer, &holder, l->writer))
        return false;
    /* Only its claimant can make a buffer current, so the answer holds from here on. */
    if (!is_current(l, index) && !(heeds_pins && is_pinned(l, index)))
        return true;
    give_back(buffer);
    return false;
}

static int prepare(struct sr_latest *l, uint32_t index, uint64_t size)
{
    int status = sr_buffer_make_room(l, index, size);
    if (status)
        give_back(&l->table->buffers[index]);
    l->claimed = index;
    return status;
}

/* Claims the first buffer that nobody uses, and makes room in it; or returns SR_AGAIN. */
static int claim_unpinned(struct sr_latest *l, uint64_t size)
{
    uint32_t usual = size <= SMALL_VALUE ? USUAL_FOR_SMALL : USUAL_FOR_LARGE;
    uint32_t next = sr_buffer_in(atomic_load(&l->table->current)) + 1;
    for (uint32_t i = 0; i < SR_LATEST_BUFFERS; i++) {
        uint32_t index = i < usual ? (next + i) % usual : i;
        if (try_claim(l, index, true))
            return prepare(l, index, size);
    }
    return SR_AGAIN;
}

/* Where memory is short, any buffer that is large enough already will do, pinned or not. If there
 * are two, one is not current, and so it is worth waiting for. Otherwise the `failure` stands. */
static int claim_allocated(struct sr_latest *l, uint64_t size, int failure)
{
    uint32_t large_enough = 0;
    for (uint32_t index = 0; index < SR_LATEST_BUFFERS; index++) {
        if (atomic_load(&l->table->buffers[index].room) < sr_max(size, 1))
            continue;
        if (try_claim(l, index, false))
            return prepare(l, index, size);
        large_enough++;
    }
    return large_enough >= 2 ? SR_AGAIN : failure;
}

int sr_latest_claim(struct sr_latest *l, uint64_t size, char **data)
{
    if (size > SR_MAX_LANE_BYTES)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "a value of %" PRIu64 " bytes is past the limit of 64 GiB", size);
    int status = sr_latest_check(l);
    if (status || (!l->writer && (status = become_writer(l))))
        return status;
    l->awaited_after = sr_latest_version(l);
    status = claim_unpinned(l, size);
    if (status == SR_AGAIN || (status == SHM_RING_SEGMENT_ERROR && sr_error_number() == ENOSPC))
        status = claim_allocated(l, size, status);
    if (status == SR_AGAIN)
        l->retry_at = sr_os_now() + RETRY_TIME;
    if (status)
        return status;

    struct sr_buffer *buffer = &l->table->buffers[l->claimed];
    /* [clear] */
    atomic_store_explicit(&buffer->stamp, 0, memory_order_relaxed);
    /* [clear fence] pairs with [copy fence]: a reader that copies any of the new bytes also sees
     * the cleared stamp. It is a full fence, since a long copy's stores go past the cache. */
    atomic_thread_fence(memory_order_seq_cst);
    atomic_store_explicit(&buffer->size, size, memory_order_relaxed);
    *data = l->views[l->claimed].data;
    return SHM_RING_OK;
}

/* Shrinks the buffers that are far too large for today's values, or were added for a slow reader.
 */
static void free_surplus(struct sr_latest *l, uint64_t size, uint64_t version)
{
    for (uint32_t index = 0; index < SR_LATEST_BUFFERS; index++) {
        struct sr_buffer *buffer = &l->table->buffers[index];
        uint64_t room = atomic_load(&buffer->room);
        if (!room && index >= USUAL_FOR_SMALL)
            return;
        if (room <= SR_LARGE_VALUE)
            continue;
        bool is_idle =
            index >= USUAL_FOR_LARGE && atomic_load(&buffer->published) + IDLE_PUTS < version;
        if ((is_idle || room / 2 > size) && try_claim(l, index, true)) {
            sr_buffer_shrink(l, index);
            give_back(buffer);
        }
    }
}

uint64_t sr_latest_publish(struct sr_latest *l)
{
    struct sr_buffer *buffer = &l->table->buffers[l->claimed];
    uint64_t size = atomic_load_explicit(&buffer->size, memory_order_relaxed);
    uint64_t current = atomic_load(&l->table->current), version;
    do {
        version = sr_version_in(current) + 1;
        /* [stamp] pairs with [first look]: the value is visible before its stamp. */
        atomic_store_explicit(&buffer->stamp, version, memory_order_release);
    } while (!atomic_compare_exchange_strong(&l->table->current, &current,
                                             version * SR_LATEST_BUFFERS + l->claimed));
    /* [confirm] pairs with [see confirmed]: until now, another writer could have won the version.
     */
    atomic_store_explicit(&buffer->published, version, memory_order_release);
    give_back(buffer);
    sr_doorbell_ring(&l->readers);
    free_surplus(l, size, version);
    return version;
}
