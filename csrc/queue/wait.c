/* Waiting on a queue, and counting finished tasks.
 *
 * The waiters for one event share a doorbell, and announce as in doorbell.h, which makes its
 * `sleep` nonzero. A ring wakes one of them. If the kernel finds none asleep, the waker clears
 * `sleep` and then wakes all: whoever announced before the clearing finds the futex changed or is
 * woken, and whoever announces later sets `sleep` again. A sleeper that is killed thus costs one
 * needless ring. One that is killed just after it was woken costs the others a sleep, which has its
 * bound. */
#include "queue.h"

void sr_queue_wake_one(struct sr_queue_bell *bell)
{
    /* As [ring] in doorbell.h. */
    atomic_fetch_add(&bell->futex, 1);
    if (!sr_os_futex_wake_one(&bell->futex)) {
        atomic_store(&bell->sleep, 0);
        sr_doorbell_wake(&bell->futex, UINT32_MAX);
    }
}

bool sr_queue_task_done(struct sr_queue *q)
{
    struct sr_queue_header *header = q->header;
    uint64_t done = atomic_load(&header->done);
    do
        if (done >= sr_queue_puts(q))
            return false;
    while (!atomic_compare_exchange_weak(&header->done, &done, done + 1));
    if (done + 1 == sr_queue_puts(q)) {
        /* A put may come before the joiners look, and they must still see that it was all done. */
        atomic_store(&header->settled, done + 1);
        struct sr_queue_bell *bell = &header->bells[SR_QUEUE_DONE];
        if (atomic_load(&bell->sleep) && atomic_exchange(&bell->sleep, 0))
            sr_doorbell_wake(&bell->futex, UINT32_MAX);
    }
    return true;
}

static bool has_happened(struct sr_endpoint *endpoint)
{
    const struct sr_queue_waiter *waiter = (struct sr_queue_waiter *)endpoint;
    const struct sr_queue *q = waiter->queue;
    if (waiter->event == SR_QUEUE_ITEM)
        return !sr_queue_is_empty(q);
    if (waiter->event == SR_QUEUE_ROOM)
        return sr_queue_size(q) < q->maxsize;
    uint64_t done = atomic_load(&q->header->done);
    return done >= sr_queue_puts(q) || atomic_load(&q->header->settled) >= waiter->puts;
}

/* Anybody who holds the queue can yet put or get, so no wait is ever in vain. */
static int never(struct sr_endpoint *endpoint, bool probe)
{
    (void)endpoint, (void)probe;
    return SHM_RING_OK;
}

struct sr_queue_waiter sr_queue_waiter(const struct sr_queue *q, enum sr_queue_event event)
{
    struct sr_queue_bell *bell = &q->header->bells[event];
    return (struct sr_queue_waiter){
        .endpoint =
            {.segment = &q->segment,
             .bell = {.sleep = &bell->sleep, .futex = &bell->futex, .bit = 1, .shared = true}},
        .queue = q,
        .event = event,
        .puts = sr_queue_puts(q),
    };
}

int sr_queue_wait(struct sr_queue_waiter *waiter, int64_t deadline)
{
    static const struct sr_goal goal = {.reached = has_happened, .abort_reason = never};
    return sr_endpoint_wait(&waiter->endpoint, &goal, deadline);
}
