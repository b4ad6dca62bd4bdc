/* csrc/channel/slot.h: a client asks twice, while its batcher scans, stops watching the lane whenever
 * it finds nothing, and sleeps. Setting and clearing the bit are stores here, which may linger.
 *
 * Claim: when nothing else can happen and the batcher is asleep, it has noticed every request. */
#define ROUNDS 2
#define CLIENT 0
#define BATCHER 1
#define PROCESSES 2

#define ASKED 0
#define WATCHED 1
#define SLEEP 2
#define FUTEX 3
#define WORDS 4

#include "memory.pml"

bool in_kernel;
byte noticed;

proctype client() {
    byte asked, sleep, rung;
    do
    :: asked == ROUNDS -> break
    :: else ->
        asked++;
        store(CLIENT, ASKED, asked, true); /* [ask] */
        fence(CLIENT, KNOCK_FENCE);
        if
        :: !load(CLIENT, WATCHED) ->
            store(CLIENT, WATCHED, 1, true); /* [knock] */
            fence(CLIENT, SECOND_FENCE)
        :: else
        fi;
        sleep = load(CLIENT, SLEEP);
        if
        :: sleep % 2 == 1 && sleep != rung ->
            rung = sleep;
            increment(CLIENT, FUTEX, true, sleep);
            d_step { drained(CLIENT); in_kernel = false }
        :: else
        fi
    od
}

inline scan() {
    news = false;
    if
    :: load(BATCHER, WATCHED) ->
        if
        :: d_step { load(BATCHER, ASKED) != noticed; noticed = load(BATCHER, ASKED); news = true }
        :: load(BATCHER, ASKED) == noticed /* the lane is still active */
        :: load(BATCHER, ASKED) == noticed ->
            store(BATCHER, WATCHED, 0, false);
            fence(BATCHER, UNWATCH_FENCE);
            if
            :: REWATCHES && load(BATCHER, ASKED) != noticed -> store(BATCHER, WATCHED, 1, true)
            :: else
            fi
        fi
    :: else
    fi
}

proctype batcher() {
    byte seen, sleep;
    bool news;
    do
    :: scan();
       seen = load(BATCHER, FUTEX);
       sleep = (sleep + 1) | 1;
       store(BATCHER, SLEEP, sleep, true);
       fence(BATCHER, true);
       scan();
       if
       :: news
       :: else ->
           d_step { drained(BATCHER); in_kernel = (memory[FUTEX] == seen); seen = 0 }
           if
           :: !in_kernel
           :: timeout -> break
           fi
       fi;
       sleep++;
       store(BATCHER, SLEEP, sleep, false)
    od;
    assert(noticed == ROUNDS)
}

init { atomic { run client(); run batcher() } }
