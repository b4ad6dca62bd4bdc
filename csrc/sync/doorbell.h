/* How one process sleeps until another has something for it.
 *
 *     sleeper                                  waker
 *     seen = sr_doorbell_announce(&bell);      commit something
 *     if (nothing yet)                         sr_doorbell_ring(&bell);
 *         sr_doorbell_sleep(&bell, seen, t);
 *     sr_doorbell_withdraw(&bell);
 *
 * Each side stores, fences, then loads what the other stores. So either the sleeper sees the commit
 * or the waker sees the announcement, and a waker makes a system call only in the second case.
 *
 * Only the sleeper writes `sleep`: it is odd during a sleep, and new for each. A waker remembers in
 * private which sleep it has rung for. It thus rings once per sleep, and one that is killed or
 * stopped half-way has changed nothing that could silence the others.
 *
 * The threads of a process may share a seat's doorbell. Each then announces a new sleep, none
 * withdraws, and a ring wakes them all.
 *
 * The doorbell is a hint. A peer can die between commit and ring, so every sleep has a bound. */
#ifndef SR_DOORBELL_H
#define SR_DOORBELL_H

#include "../segment/segment.h"

/* Private to one sleeper or one waker. */
struct sr_doorbell {
    _Atomic uint32_t *sleep;
    _Atomic uint32_t *futex; /* up to 32 sleepers share one, so one call can wake a whole batch */
    uint32_t bit;
    uint32_t rung;
    bool shared; /* by several sleepers */
};

static inline struct sr_doorbell sr_doorbell_of_reader(const struct sr_segment *segment,
                                                       uint32_t index)
{
    struct sr_reader_block *block = sr_segment_reader(segment, index);
    return (struct sr_doorbell){.sleep = &block->seat.sleep, .futex = &block->bell, .bit = 1};
}

static inline struct sr_doorbell sr_doorbell_of_writer(const struct sr_segment *segment,
                                                       uint32_t index)
{
    return (struct sr_doorbell){.sleep = &sr_segment_block(segment, index)->seat.sleep,
                                .futex = &segment->header->bells[index / 32],
                                .bit = UINT32_C(1) << index % 32};
}

static inline uint32_t sr_doorbell_announce(struct sr_doorbell *bell)
{
    /* Pairs with [ring]: if this sees a ring, the look that follows sees the commit before it. */
    uint32_t seen = atomic_load_explicit(bell->futex, memory_order_acquire);
    uint32_t last = atomic_load_explicit(bell->sleep, memory_order_relaxed);
    /* [announce] pairs with [listen]: a ring for this sleep comes after `seen` was read. */
    while (!atomic_compare_exchange_weak_explicit(bell->sleep, &last, (last + 1) | 1,
                                                  memory_order_release, memory_order_relaxed)) {
    }
    /* [sleeper fence] pairs with [waker fence]: the announcement is out before the last look. */
    atomic_thread_fence(memory_order_seq_cst);
    return seen;
}

static inline void sr_doorbell_sleep(struct sr_doorbell *bell, uint32_t seen, int64_t until)
{
    sr_os_futex_wait(bell->futex, seen, bell->bit, until);
}

static inline void sr_doorbell_withdraw(struct sr_doorbell *bell)
{
    if (bell->shared)
        return;
    /* Relaxed is enough: a waker that misses this only makes a needless system call. */
    uint32_t sleep = atomic_load_explicit(bell->sleep, memory_order_relaxed);
    atomic_store_explicit(bell->sleep, sleep + 1, memory_order_relaxed);
}

/* The three steps of a ring, for a waker that has committed to many sleepers. */
static inline void sr_doorbell_fence(void)
{
    /* [waker fence] pairs with [sleeper fence]: the commit is out before [listen]. */
    atomic_thread_fence(memory_order_seq_cst);
}

static inline bool sr_doorbell_is_due(struct sr_doorbell *bell)
{
    /* [listen] */
    uint32_t sleep = atomic_load_explicit(bell->sleep, memory_order_acquire);
    if (!(sleep & 1) || sleep == bell->rung)
        return false;
    bell->rung = sleep;
    return true;
}

static inline void sr_doorbell_wake(_Atomic uint32_t *futex, uint32_t bits)
{
    /* [ring]: a sleeper that has not reached the kernel yet will find the word changed. */
    atomic_fetch_add_explicit(futex, 1, memory_order_release);
    sr_os_futex_wake(futex, bits);
}

static inline void sr_doorbell_ring(struct sr_doorbell *bell)
{
    sr_doorbell_fence();
    if (__builtin_expect(sr_doorbell_is_due(bell), 0))
        sr_doorbell_wake(bell->futex, bell->bit);
}

/* For rare news. The writers' futexes are rung whether or not anybody sleeps on them. */
static inline void sr_doorbell_ring_readers(const struct sr_segment *segment)
{
    for (uint32_t i = 0; i < segment->geometry.plan.readers; i++) {
        struct sr_doorbell bell = sr_doorbell_of_reader(segment, i);
        sr_doorbell_ring(&bell);
    }
}

static inline void sr_doorbell_ring_writers(const struct sr_segment *segment)
{
    sr_doorbell_fence();
    for (uint32_t i = 0, used = sr_segment_lanes_used(segment); i < used; i += 32)
        sr_doorbell_wake(&segment->header->bells[i / 32], UINT32_MAX);
}

#endif
