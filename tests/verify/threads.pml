/* csrc/channel/waiter.h: two threads share a seat's doorbell, and each waits for its own reply. The
 * batcher answers them in either order, and rings after each.
 *
 * Claim: both get their replies, though no sleep has a bound. */
#define BATCHER 2
#define PROCESSES 3

#define ANSWERED(thread) thread
#define SLEEP 2
#define FUTEX 3
#define WORDS 4

#include "memory.pml"

bool in_kernel[2];

proctype batcher() {
    byte sleep, rung, left = 2;
    bit next;
    select (next : 0 .. 1);
    do
    :: left == 0 -> break
    :: else ->
        store(BATCHER, ANSWERED(next), 1, true); /* [answer] */
        fence(BATCHER, true);
        sleep = load(BATCHER, SLEEP);
        if
        :: sleep % 2 == 1 && sleep != rung ->
            rung = sleep;
            increment(BATCHER, FUTEX, true, sleep);
            d_step { drained(BATCHER); in_kernel[0] = false; in_kernel[1] = false }
        :: else
        fi;
        d_step { next = 1 - next; left-- }
    od
}

proctype thread(byte self) {
    byte seen;
    do
    :: load(self, ANSWERED(self)) -> break
    :: else ->
       seen = load(self, FUTEX);
       d_step { drained(self); memory[SLEEP] = (memory[SLEEP] + 1) | 1 } /* [announce] */
       fence(self, SLEEPER_FENCE);
       if
       :: load(self, ANSWERED(self))
       :: else ->
           d_step { in_kernel[self] = (memory[FUTEX] == seen); seen = 0 }
           if
           :: !in_kernel[self]
           :: timeout -> assert(false)
           fi
       fi;
       if
       :: !SHARERS_STAY -> memory[SLEEP]++
       :: else
       fi
    od
}

init { atomic { run batcher(); run thread(0); run thread(1) } }
