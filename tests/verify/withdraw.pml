/* csrc/channel/slot.h: a client asks, withdraws its request, and uses the same slot again. Requests
 * are numbered here, where the C flips a bit.
 *
 * Claims: a scan that begins after the withdrawal has returned does not run the first request; and
 * the second request, which nobody withdrew, is run. */
#define CLIENT 0
#define BATCHER 1
#define PROCESSES 2

#define ASKED 0
#define WITHDRAWN 1
#define ANSWERED 2
#define WORDS 3

#include "memory.pml"

bool has_given_up;

proctype client() {
    store(CLIENT, ASKED, 1, ASK_RELEASES);
    store(CLIENT, WITHDRAWN, 1, false);
    fence(CLIENT, WITHDRAW_FENCE);
    has_given_up = true;
    load(CLIENT, ANSWERED) == 1;
    if
    :: RENEWS -> store(CLIENT, WITHDRAWN, 0, false)
    :: else
    fi;
    store(CLIENT, ASKED, 2, ASK_RELEASES)
}

proctype batcher() {
    byte noticed, answered;
    bool is_late, is_withdrawn;
    do
    :: answered == 2 -> break
    :: else ->
        is_late = has_given_up;
        if
        :: HEEDS_AFTER_NOTICE ->
            noticed = load(BATCHER, ASKED);
            is_withdrawn = load(BATCHER, WITHDRAWN)
        :: else ->
            is_withdrawn = load(BATCHER, WITHDRAWN);
            noticed = load(BATCHER, ASKED)
        fi;
        if
        :: noticed != answered ->
            assert(noticed == 2 || is_withdrawn || !is_late);
            assert(noticed == 1 || !is_withdrawn);
            answered = noticed;
            store(BATCHER, ANSWERED, answered, true)
        :: else
        fi
    od
}

init { atomic { run client(); run batcher() } }
