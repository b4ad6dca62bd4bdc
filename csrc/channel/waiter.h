/* One thread's wait on a client that other threads may be using.
 *
 *     sr_waiter_begin(&w, c, call);
 *     while (!(status = sr_waiter_aim(&w)) && what the caller waits for has not happened) {
 *         unlock;  status = sr_waiter_wait(&w, deadline);  lock;
 *     }
 *     sr_waiter_end(&w);
 *
 * A waiter is a private copy of the endpoint, so the threads of one client wait as those of several
 * would, with no leader among them. They share the seat's doorbell, which every answer rings. */
#ifndef SR_WAITER_H
#define SR_WAITER_H

#include "client.h"

struct sr_waiter {
    struct sr_endpoint endpoint;
    struct sr_client *client;
    const struct sr_call *call;
    enum sr_call_state state; /* of the call, when it aimed */
    uint32_t first_word, end_word;
    uint64_t mask, answered[SR_SLOT_WORDS];
    const char *reply; /* only to prefetch */
    int64_t began, death_seen_at;
};

/* Without a call, or while the call waits for a slot, any answer ends a wait. */
void sr_waiter_begin(struct sr_waiter *w, struct sr_client *c, const struct sr_call *call);
void sr_waiter_end(struct sr_waiter *w);

/* Notes what has been answered so far, and then publishes. */
int sr_waiter_aim(struct sr_waiter *w);

/* As sr_endpoint_wait(). While a server's owner may still say how its batcher died, the death is no
 * reason to abort; but see the next. */
int sr_waiter_wait(struct sr_waiter *w, int64_t deadline);

/* What to report when the time is up: such a death, or else SHM_RING_TIMEOUT. */
int sr_waiter_give_up(const struct sr_waiter *w);

#endif
