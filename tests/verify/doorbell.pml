/* csrc/sync/doorbell.h: one sleeper, and two wakers that commit and ring twice each. The first waker may
 * die, or be stopped for good, between any two of its steps.
 *
 * Claim: when nothing else can happen and the sleeper is asleep, it has seen every commit but the
 * one that the dead waker had not finished ringing for. Only that one needs the bound on a sleep.
 *
 * model.py defines the switches from the labelled lines of the source. */
#define ROUNDS 2
#define SLEEPER 2
#define PROCESSES 3

#define CURSOR(waker) waker
#define SLEEP 2
#define FUTEX 3
#define WORDS 4

#include "memory.pml"

bool in_kernel;
byte received[2], finished[2]; /* commits seen, and commits whose ring has returned */

#define news (load(SLEEPER, CURSOR(0)) != received[0] || load(SLEEPER, CURSOR(1)) != received[1])

inline maybe_die() {
    if
    :: self == 0 -> goto dead
    :: true
    fi
}

proctype waker(byte self) {
    byte sleep, rung;
    do
    :: finished[self] == ROUNDS -> break
    :: else ->
        store(self, CURSOR(self), finished[self] + 1, COMMIT_RELEASES);
        maybe_die();
        fence(self, WAKER_FENCE);
        sleep = load(self, SLEEP); /* [listen] */
        if
        :: sleep % 2 == 1 && sleep != rung ->
            rung = sleep;
            maybe_die();
            increment(self, FUTEX, RING_RELEASES, sleep); /* [ring] */
            maybe_die();
            d_step { drained(self); in_kernel = false }
        :: else
        fi;
        d_step { finished[self]++; sleep = 0 }
    od;
dead:
    atomic { sleep = 0; rung = 0 }
}

proctype sleeper() {
    byte seen, sleep; /* only the sleeper writes SLEEP, so it knows what that holds */
    do
    :: received[0] = load(SLEEPER, CURSOR(0));
       received[1] = load(SLEEPER, CURSOR(1));
       seen = load(SLEEPER, FUTEX);
       sleep = (sleep + 1) | 1;
       store(SLEEPER, SLEEP, sleep, true); /* [announce] */
       fence(SLEEPER, SLEEPER_FENCE);
       if
       :: news
       :: else ->
           d_step { drained(SLEEPER); in_kernel = (memory[FUTEX] == seen); seen = 0 }
           if
           :: !in_kernel
           :: timeout -> break
           fi
       fi;
       sleep++;
       store(SLEEPER, SLEEP, sleep, false)
    od;
    assert(received[0] >= finished[0] && received[1] == ROUNDS)
}

init { atomic { run waker(0); run waker(1); run sleeper() } }
