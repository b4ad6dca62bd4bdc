/* Copying the value: finding it, pinning it if need be, and checking the copy. */
#include "buffer.h"

#include <errno.h>
#include <string.h>

/* A pin costs a few system calls, which is as much as several copies of a small value. */
enum { CHEAP_COPY = 16 << 10, CHEAP_TRIES = 8 };

/* Far more misses than a read has whose pins are heeded. */
enum { TOO_MANY_MISSES = 64 };

static bool needs_pin(const struct sr_latest *l, uint64_t size)
{
    return size > SR_LARGE_VALUE || l->misses >= (size <= CHEAP_COPY ? CHEAP_TRIES : 1);
}

static bool has_pin(const struct sr_latest *l, uint32_t index)
{
    return sr_os_holds(&l->views[index].pin);
}

static int pin(struct sr_latest *l, uint32_t index)
{
    const struct sr_segment *segment = l->endpoint.segment;
    int error = sr_os_lock_shared(segment->fd, SR_LOCK_PINS + index, &l->views[index].pin);
    if (error == EAGAIN) /* a writer is shrinking it, so another is current by now */
        return SHM_RING_OK;
    if (error)
        return sr_lock_failed(segment, error);
    atomic_fetch_add(&l->table->buffers[index].pins, 1);
    l->pins_end = (uint32_t)sr_max(l->pins_end, index + 1);
    return SHM_RING_OK;
}

static bool still_holds(const struct sr_latest *l, const struct sr_value *value)
{
    /* [copy fence] */
    atomic_thread_fence(memory_order_acquire);
    const struct sr_buffer *buffer = &l->table->buffers[value->buffer];
    return atomic_load_explicit(&buffer->stamp, memory_order_relaxed) == value->version;
}

/* Fills in all of the value but its data. Returns whether the buffer holds that version. */
static bool describe(const struct sr_latest *l, uint32_t index, uint64_t version,
                     struct sr_value *value)
{
    const struct sr_buffer *buffer = &l->table->buffers[index];
    /* [first look] */
    uint64_t stamp = atomic_load_explicit(&buffer->stamp, memory_order_acquire);
    *value = (struct sr_value){.size = atomic_load_explicit(&buffer->size, memory_order_relaxed),
                               .version = version,
                               .buffer = index};
    return stamp == version && still_holds(l, value);
}

static bool find_pinned(const struct sr_latest *l, struct sr_value *value)
{
    for (uint32_t index = 0; index < l->pins_end; index++) {
        if (!has_pin(l, index))
            continue;
        const struct sr_buffer *buffer = &l->table->buffers[index];
        /* [see confirmed] */
        uint64_t version = atomic_load_explicit(&buffer->published, memory_order_acquire);
        if (version >= l->oldest && describe(l, index, version, value))
            return true;
    }
    return false;
}

static int reach(struct sr_latest *l, struct sr_value *value)
{
    const struct sr_segment *segment = l->endpoint.segment;
    const struct sr_geometry *g = &segment->geometry;
    if (g->plan.kind == SR_LATEST_RECORD && value->size != g->records[SR_REQUEST].size)
        return sr_damaged(segment->name, "its value does not have the size of a record");
    int status = sr_buffer_map(l, value->buffer, value->size);
    value->data = l->views[value->buffer].data;
    return status;
}

int sr_latest_find(struct sr_latest *l, struct sr_value *value)
{
    const char *name = l->endpoint.segment->name;
    while (!find_pinned(l, value)) {
        uint64_t current = atomic_load(&l->table->current);
        uint64_t version = sr_version_in(current);
        uint32_t index = sr_buffer_in(current);
        if (!version)
            return sr_fail(SHM_RING_TIMEOUT, "Latest '%s' has no value yet", name);
        if (!l->oldest)
            l->oldest = version;
        bool is_there = describe(l, index, version, value);
        if (!is_there && atomic_load(&l->table->current) == current)
            return sr_damaged(name, "its current value has the wrong stamp");
        if (!is_there)
            l->misses++;
        if (needs_pin(l, value->size) && !has_pin(l, index)) {
            int status = pin(l, index);
            if (status)
                return status;
        } else if (is_there) {
            break;
        }
    }
    return reach(l, value);
}

bool sr_latest_is_whole(struct sr_latest *l, const struct sr_value *value)
{
    if (still_holds(l, value))
        return true;
    l->misses++;
    return false;
}

void sr_latest_end_read(struct sr_latest *l)
{
    for (uint32_t index = 0; index < l->pins_end; index++)
        sr_os_unlock(&l->views[index].pin);
    l->oldest = 0;
    l->misses = l->pins_end = 0;
}

int sr_latest_check_next_try(const struct sr_latest *l, int64_t deadline)
{
    if (l->misses < TOO_MANY_MISSES || sr_os_now() < deadline)
        return SHM_RING_OK;
    return sr_fail(
        SHM_RING_TIMEOUT,
        "each value of '%s' was overwritten while it was being copied: /dev/shm has no room "
        "to keep one for this reader",
        l->endpoint.segment->name);
}

int sr_latest_copy(struct sr_latest *l, void *into, uint64_t *version, int64_t deadline)
{
    struct sr_value value;
    int status;
    while (!(status = sr_latest_find(l, &value))) {
        if (value.size)
            memcpy(into, value.data, value.size);
        if (sr_latest_is_whole(l, &value)) {
            *version = value.version;
            break;
        }
        if ((status = sr_latest_check_next_try(l, deadline)))
            break;
    }
    sr_latest_end_read(l);
    return status;
}
