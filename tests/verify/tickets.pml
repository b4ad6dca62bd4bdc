/* csrc/ring/producer.h and csrc/ring/consumer.c: two producers put two messages each, and the consumer merges
 * their lanes. The first producer may die between drawing a ticket and committing.
 *
 * Claims: a put that returned before another began is received first; a second horizon always
 * covers a ticket that is in sight; and every commit is received, whatever gaps the tickets have.
 *
 * model.py defines the switches from the labelled lines of the source. */
#define ROUNDS 2
#define PROCESSES 2

#define WRITTEN(lane) lane
#define TICKET(lane, index) (2 + (lane) * ROUNDS + (index))
#define RETURNED(lane) (6 + lane) /* how one producer tells the other that a put has returned */
#define COUNTER 8
#define WORDS 9

#include "memory.pml"

byte must_follow[2 * ROUNDS]; /* for each message, how many of the other lane's */
byte read[2];

proctype producer(byte self) {
    byte sent, ticket;
    do
    :: sent == ROUNDS -> break
    :: else ->
        must_follow[self * ROUNDS + sent] = load(self, RETURNED(1 - self));
        increment(self, COUNTER, true, ticket); /* [draw] */
        store(self, TICKET(self, sent), ticket, false);
        if
        :: self == 0 -> break
        :: ticket = 0
        fi;
        store(self, WRITTEN(self), sent + 1, COMMIT_RELEASES); /* [commit] */
        sent++;
        store(self, RETURNED(self), sent, true)
    od
}

#define head(lane) memory[TICKET(lane, read[lane])]
#define in_sight(lane) (read[lane] < written[lane])
#define ready(lane) (in_sight(lane) && head(lane) <= horizon)
#define is_next(lane) (ready(lane) && (!ready(1 - lane) || head(lane) <= head(1 - lane)))

inline reload_lanes() {
#if HORIZON_FIRST
    horizon = memory[COUNTER]; /* [horizon] */
#endif
    written[0] = memory[WRITTEN(0)]; /* [peek] */
    written[1] = memory[WRITTEN(1)];
#if !HORIZON_FIRST
    horizon = memory[COUNTER]
#endif
}

inline deliver(lane) {
    assert(read[1 - lane] >= must_follow[lane * ROUNDS + read[lane]]);
    read[lane]++
}

proctype consumer() {
    byte horizon, written[2];
    do
    :: d_step { is_next(0); deliver(0) }
    :: d_step { is_next(1); deliver(1) }
    :: !ready(0) && !ready(1) && (read[0] < memory[WRITTEN(0)] || read[1] < memory[WRITTEN(1)]) ->
        reload_lanes();
        if
        :: !ready(0) && !ready(1) -> reload_lanes(); assert(ready(0) || ready(1))
        :: else
        fi
    :: timeout -> break
    od;
    assert(read[0] == memory[WRITTEN(0)] && read[1] == ROUNDS)
}

init { atomic { run producer(0); run producer(1); run consumer() } }
