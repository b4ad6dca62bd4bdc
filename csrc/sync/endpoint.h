/* What producers, consumers, clients and batchers share: a seat, and a way to wait.
 *
 * Each of them begins with this struct and is one allocation, which sr_endpoint_free() ends. One
 * thread uses an endpoint at a time. Their waits all go the same way:
 *
 *     while ((status = sr_..._wait(endpoint, deadline)) == SR_AGAIN)
 *         answer signals;
 */
#ifndef SR_ENDPOINT_H
#define SR_ENDPOINT_H

#include "../system/status.h"
#include "doorbell.h"
#include "seat.h"

/* What recent waits suggest about the next one. */
struct sr_backoff {
    int64_t last_wait;
    int64_t no_yield_until;
    int64_t paced_at;
    int64_t began; /* of a wait that has slept and is not over, or 0 */
};

struct sr_endpoint {
    const struct sr_segment *segment;
    struct sr_place place;
    struct sr_lock lock;
    struct sr_doorbell bell; /* its own */
    struct sr_backoff backoff;
    uint32_t events_seen;
    int64_t next_probe;
    bool patient; /* a wait that has lasted SR_PATIENT_TIME sleeps eight times as long */
    void (*dispose)(struct sr_endpoint *endpoint); /* NULL, or what to do before it is freed */
};

/* What a wait is for. */
struct sr_goal {
    /* Whether to stop waiting. It may be called very often. */
    bool (*reached)(struct sr_endpoint *endpoint);
    /* Why it can never be reached, or SHM_RING_OK. It may probe locks only if `probe`. */
    int (*abort_reason)(struct sr_endpoint *endpoint, bool probe);
};

#define SR_PATIENT_TIME (1000 * SR_MS)

/* The longest sleep. Tests lengthen it, so that a lost wake cannot hide behind it. */
extern int64_t sr_sleep_bound;

/* Allocates `size` zeroed bytes that begin with an endpoint, and takes a seat for it. */
int sr_endpoint_new(const struct sr_segment *segment, struct sr_place place, size_t size,
                    struct sr_endpoint **endpoint);

/* The same without a seat, for one of any number that share the first reader's doorbell. */
int sr_endpoint_new_seatless(const struct sr_segment *segment, size_t size,
                             struct sr_endpoint **endpoint);

/* Tells the other side that this one has left. The seat stays locked until it is freed. Both calls
 * leave the parent's seat alone when they are made in a forked child. */
void sr_endpoint_leave(struct sr_endpoint *endpoint, bool failed);
void sr_endpoint_free(struct sr_endpoint *endpoint);

/* Spins, yields, then sleeps at most once. Returns SHM_RING_OK, SR_AGAIN, SHM_RING_TIMEOUT, or the
 * reason to abort; the last only if the goal was still not reached after that reason had been seen.
 */
int sr_endpoint_wait(struct sr_endpoint *endpoint, const struct sr_goal *goal, int64_t deadline);

/* For a caller that has no need to wait: the reason to abort that a wait would meet now, if any. */
int sr_endpoint_check(struct sr_endpoint *endpoint,
                      int (*abort_reason)(struct sr_endpoint *endpoint, bool probe));

/* Spins until a moment has passed since the last call. In a fast stream, each look at the peer's
 * cursor takes the cache line from the peer and stalls its next fence. Fewer looks find more each.
 */
void sr_endpoint_pace(struct sr_endpoint *endpoint);

/* Starts a wait with a nap that no doorbell ends, in place of its spinning and yielding. */
void sr_endpoint_stand_back(struct sr_endpoint *endpoint, int64_t duration, int64_t deadline);

/* Reasons to abort that several kinds of endpoint meet. */
int sr_stream_check(const struct sr_segment *segment); /* it was finished */
int sr_reader_check(const struct sr_segment *segment, uint32_t index, bool probe);
int sr_channel_check(const struct sr_segment *segment, bool probe); /* it ends with its creator */

/* Ends the stream for everyone. Any process may call it, with or without a seat. */
void sr_stream_finish(const struct sr_segment *segment);

/* The creator ends it as a death: whoever waits gets SHM_RING_PEER_DIED, with this text. */
void sr_stream_abort(const struct sr_segment *segment, const char *text, size_t size);

/* Returns false unless the stream was aborted. */
bool sr_stream_abort_text(const struct sr_segment *segment, char text[SR_MAX_ABORT_TEXT + 1]);

/* How long a server's owner gets to say how its batcher died, before others say what they saw. */
#define SR_OWNER_TIME (300 * SR_MS)

/* When a timeout that starts now ends; a negative one never does. */
static inline int64_t sr_deadline(double seconds)
{
    return seconds >= 0 && seconds < 1e9 ? sr_os_now() + (int64_t)(seconds * 1e9) : SR_NEVER;
}

#endif
