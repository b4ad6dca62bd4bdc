/* csrc/channel/closing.h and room.h: a client has one request in its backlog, and opens a slot for
 * it. Later it begins another call. Meanwhile the creator closes the channel, and empties the lane.
 *
 * Claims: the creator never takes the channel for drained before that request has been answered;
 * and it never empties a lane that the client goes on to touch. */
#define CLIENT 0
#define CREATOR 1
#define PROCESSES 2

#define SENT 0 /* the opposite of `backlog`, as every word starts from 0 */
#define ASKED 1
#define IN_USE 2
#define FINISHED 3
#define WORDS 4

#include "memory.pml"

bool answered, touched, emptied;

proctype client() {
    store(CLIENT, ASKED, 1, true);
    store(CLIENT, SENT, 1, BACKLOG_RELEASES);
    store(CLIENT, IN_USE, 1, false);
    fence(CLIENT, USE_FENCE);
    touched = !load(CLIENT, FINISHED);
    assert(!(touched && emptied))
}

proctype batcher() { memory[ASKED] -> answered = true }

proctype creator() {
    bool has_backlog, is_open;
    do
    :: if
       :: BACKLOG_FIRST ->
           has_backlog = !load(CREATOR, SENT);
           is_open = load(CREATOR, ASKED) && !answered
       :: else ->
           is_open = load(CREATOR, ASKED) && !answered;
           has_backlog = !load(CREATOR, SENT)
       fi;
       if
       :: has_backlog || is_open
       :: else -> assert(answered); break
       fi
    :: break /* its timeout has passed */
    od;
    store(CREATOR, FINISHED, 1, true);
    fence(CREATOR, EMPTY_FENCE);
    emptied = !load(CREATOR, IN_USE);
    assert(!(touched && emptied))
}

init { atomic { run client(); run batcher(); run creator() } }
