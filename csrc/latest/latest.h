/* A Latest: one value, which any number of writers replace and any number of readers copy.
 *
 *     writer                                      reader
 *     sr_latest_claim(l, size, &data);            do {
 *     fill data;                                      sr_latest_find(l, &value);
 *     version = sr_latest_publish(l);                 copy value.data;
 *                                                 } while (!sr_latest_is_whole(l, &value));
 *                                                 sr_latest_end_read(l);
 *
 * Values lie in buffers, past the segment's mapping, and the word `current` names the newest. A
 * writer claims a buffer that is not current, fills it, and publishes it with one compare-and-swap.
 * So a writer that is killed or stopped leaves the current value whole, and holds only its own
 * buffer. Its claim is a number whose kernel lock it holds, so another can tell when it has died.
 *
 * No value is torn, because a writer clears a buffer's stamp before it changes the buffer, and a
 * reader looks at the stamp again after its copy. A stamp that a reader has used never comes back.
 *
 * No reader starves, because one that was overtaken pins the buffer, with a shared kernel lock.
 * Writers pass over a pinned buffer and take another. One writer may have claimed it already, but
 * what that one publishes there is newer, so the reader may take that instead. A pin is only a
 * request: a writer that finds no memory for another buffer ignores it, and never waits for it.
 *
 * Neither side takes a seat, so neither has a limit. All sleep on the first reader's doorbell. */
#ifndef SR_LATEST_H
#define SR_LATEST_H

#include "../sync/endpoint.h"

/* A value larger than this is only ever read under a pin. So a writer that has shut pins out can
 * free what lies past this in a buffer, and no reader will touch the hole. */
#ifndef SR_LARGE_VALUE
#define SR_LARGE_VALUE (UINT64_C(2) << 20)
#endif

/* What one endpoint holds of one buffer. */
struct sr_buffer_view {
    char *data;
    uint64_t mapped;
    struct sr_lock pin;
};

struct sr_latest {
    struct sr_endpoint endpoint;
    struct sr_latest_table *table;
    uint64_t awaited_after; /* a wait is for a version past this */

    /* As a writer. */
    uint64_t writer; /* its number, or 0 before its first put */
    struct sr_lock writer_lock;
    struct sr_doorbell readers;
    uint32_t claimed;
    int64_t retry_at;

    /* Of the read that is under way. */
    uint64_t oldest; /* the version that was current when it began, or 0 */
    uint32_t misses;
    uint32_t pins_end; /* it pins no buffer at or past this */

    struct sr_buffer_view views[SR_LATEST_BUFFERS];
};

/* Where a reader finds a value. */
struct sr_value {
    const char *data;
    uint64_t size, version;
    uint32_t buffer;
};

int sr_latest_new(const struct sr_segment *segment, struct sr_endpoint **endpoint);

/* Waits until the version is past `after`. */
int sr_latest_wait(struct sr_latest *l, uint64_t after, int64_t deadline);

/* Returns SHM_RING_OK unless the creator has closed it or died. It seldom makes a system call. */
int sr_latest_check(struct sr_latest *l);

/* The same for a reader, who is told of the end only when it has seen the last value. */
int sr_latest_check_after(struct sr_latest *l, uint64_t seen);

/* Returns SR_AGAIN if other writers are filling all the buffers for which there is memory. The
 * caller then waits with sr_latest_await_turn(), and tries again. */
int sr_latest_claim(struct sr_latest *l, uint64_t size, char **data);
int sr_latest_await_turn(struct sr_latest *l, int64_t deadline);
uint64_t sr_latest_publish(struct sr_latest *l);

/* Finds a value that was the newest at some moment of this read; SHM_RING_TIMEOUT if none was put.
 */
int sr_latest_find(struct sr_latest *l, struct sr_value *value);
bool sr_latest_is_whole(struct sr_latest *l, const struct sr_value *value);
void sr_latest_end_read(struct sr_latest *l);

/* After a torn copy. It gives SHM_RING_TIMEOUT only where pins have plainly been ignored. */
int sr_latest_check_next_try(const struct sr_latest *l, int64_t deadline);

/* A whole read, into room that the caller knows to be enough. */
int sr_latest_copy(struct sr_latest *l, void *into, uint64_t *version, int64_t deadline);

static inline struct sr_latest_table *sr_latest_table_of(const struct sr_segment *segment)
{
    return (struct sr_latest_table *)sr_segment_lane(segment, 0);
}

static inline uint64_t sr_version_in(uint64_t current) { return current / SR_LATEST_BUFFERS; }

static inline uint32_t sr_buffer_in(uint64_t current) { return current % SR_LATEST_BUFFERS; }

/* 0 before the first put. */
static inline uint64_t sr_latest_version(const struct sr_latest *l)
{
    return sr_version_in(atomic_load(&l->table->current));
}

#endif
