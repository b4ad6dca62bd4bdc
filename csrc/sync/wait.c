/* The wait policy: spin while that has been paying, then yield, then sleep. */
#include "endpoint.h"

#define PROBE_PERIOD (50 * SR_MS)
#define BUSY_PROBE_DELAY (350 * SR_MS) /* a probe walks the locks of all seats */
#define PACE (3 * SR_US)
#define SPIN_TIME (4 * SR_US)
#define YIELD_TIME (60 * SR_US)
#ifndef BRISK_YIELD_TIME
#define BRISK_YIELD_TIME (200 * SR_US) /* a small model's forward pass, or a few cheap steps */
#endif
#define LONG_WAIT (1 * SR_MS)

int64_t sr_sleep_bound = 50 * SR_MS;

static uint32_t events(const struct sr_endpoint *endpoint)
{
    /* Pairs with the increments in [finish] and sr_seat_leave(): the news is visible before it. */
    return atomic_load_explicit(&endpoint->segment->header->events, memory_order_acquire);
}

/* Looks for a reason to abort after news, and on a clock, since a death makes no news. */
static int look_around(struct sr_endpoint *endpoint, const struct sr_goal *goal, int64_t now,
                       bool stalled)
{
    uint32_t seen = events(endpoint);
    bool probe = now >= endpoint->next_probe + (stalled ? 0 : BUSY_PROBE_DELAY);
    if (!probe && seen == endpoint->events_seen)
        return SHM_RING_OK;
    int status = goal->abort_reason(endpoint, probe);
    endpoint->events_seen = seen;
    if (status)
        endpoint->next_probe = 0; /* so that the next wait meets it too */
    else if (probe)
        endpoint->next_probe = now + PROBE_PERIOD;
    return status;
}

int sr_endpoint_check(struct sr_endpoint *endpoint,
                      int (*abort_reason)(struct sr_endpoint *endpoint, bool probe))
{
    struct sr_goal goal = {.abort_reason = abort_reason};
    return look_around(endpoint, &goal, sr_os_now_roughly(), true);
}

void sr_endpoint_pace(struct sr_endpoint *endpoint)
{
    int64_t now, until = endpoint->backoff.paced_at + PACE;
    while ((now = sr_os_now()) < until)
        sr_os_relax();
    endpoint->backoff.paced_at = now;
}

void sr_endpoint_stand_back(struct sr_endpoint *endpoint, int64_t duration, int64_t deadline)
{
    int64_t now = sr_os_now();
    if (!endpoint->backoff.began && deadline - now > duration) {
        endpoint->backoff.began = now;
        sr_os_nap(duration);
    }
}

static bool spin(struct sr_endpoint *endpoint, const struct sr_goal *goal, int64_t until)
{
    do
        for (int i = 0; i < 8; i++) {
            sr_os_relax();
            if (goal->reached(endpoint))
                return true;
        }
    while (sr_os_now() < until);
    return false;
}

/* With more processes than cores, a yield lets the peer run and saves both a sleep and a wake. But
 * beside a process that never waits, each yield gives away a whole time slice; so after a slow one,
 * do without for long enough that the loss is small. */
static bool yield(struct sr_endpoint *endpoint, const struct sr_goal *goal, int64_t now,
                  int64_t until)
{
    while (now < until) {
        int64_t before = now;
        sr_os_yield();
        now = sr_os_now();
        if (now - before > LONG_WAIT)
            endpoint->backoff.no_yield_until = now + (int64_t)sr_min(now - before, 10 * SR_MS) * 20;
        if (goal->reached(endpoint))
            return true;
    }
    return false;
}

static bool stay_awake(struct sr_endpoint *endpoint, const struct sr_goal *goal, int64_t now,
                       int64_t deadline)
{
    const struct sr_backoff *backoff = &endpoint->backoff;
    if (backoff->last_wait < SPIN_TIME && spin(endpoint, goal, now + SPIN_TIME))
        return true;
    if (backoff->last_wait >= LONG_WAIT || now < backoff->no_yield_until)
        return false;
    int64_t until = now + (backoff->last_wait < BRISK_YIELD_TIME ? BRISK_YIELD_TIME : YIELD_TIME);
    return yield(endpoint, goal, now, (int64_t)sr_min(deadline, until));
}

static bool sleep_once(struct sr_endpoint *endpoint, const struct sr_goal *goal, int64_t until)
{
    uint32_t seen = sr_doorbell_announce(&endpoint->bell);
    bool reached = goal->reached(endpoint);
    if (!reached && events(endpoint) == endpoint->events_seen)
        sr_doorbell_sleep(&endpoint->bell, seen, until);
    sr_doorbell_withdraw(&endpoint->bell);
    return reached || goal->reached(endpoint);
}

int sr_endpoint_wait(struct sr_endpoint *endpoint, const struct sr_goal *goal, int64_t deadline)
{
    struct sr_backoff *backoff = &endpoint->backoff;
    int64_t now = sr_os_now();
    bool resumed = backoff->began;
    int64_t began = resumed ? backoff->began : now;
    backoff->began = 0;

    int status = look_around(endpoint, goal, now, resumed || now >= deadline);
    if (!goal->reached(endpoint)) {
        if (status || now >= deadline) {
            if (resumed)
                backoff->last_wait = now - began;
            return status ? status : SHM_RING_TIMEOUT;
        }
        int64_t bound =
            sr_sleep_bound * (endpoint->patient && now - began > SR_PATIENT_TIME ? 8 : 1);
        if ((resumed || !stay_awake(endpoint, goal, now, deadline)) &&
            !sleep_once(endpoint, goal, (int64_t)sr_min(deadline, now + bound))) {
            backoff->began = began;
            return SR_AGAIN;
        }
    }
    backoff->last_wait = sr_os_now() - began;
    return SHM_RING_OK;
}
