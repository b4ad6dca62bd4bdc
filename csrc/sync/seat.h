/* Who is attached, and how each of them left.
 *
 * A seat is a kernel lock on one byte of the segment. The kernel drops it at death and keeps it
 * through SIGSTOP, in any PID namespace, so a paused process is never taken for dead.
 *
 * The seat's word holds its state, how often it was taken, and how many of those holders were lost.
 * It is one word so that a kill at any instruction leaves all three consistent. A holder locks
 * before it stores "attached", and stores "closed" before it unlocks. So a word that reads
 * "attached" both before and after a probe that found no lock is a dead holder's. */
#ifndef SR_SEAT_H
#define SR_SEAT_H

#include "../segment/segment.h"

enum sr_seat_state { SR_SEAT_NEVER, SR_SEAT_ATTACHED, SR_SEAT_CLOSED, SR_SEAT_FAILED };

struct sr_seat_view {
    enum sr_seat_state state;
    uint32_t taken, lost; /* each modulo 2^31 */
};

/* Where a seat is. */
struct sr_place {
    bool reader;
    uint32_t index;
    bool keeps_reader; /* in asking for a writer's seat: prefer one whose reader is `index` */
};

static inline struct sr_seat *sr_seat_at(const struct sr_segment *segment, struct sr_place place)
{
    return place.reader ? &sr_segment_reader(segment, place.index)->seat
                        : &sr_segment_block(segment, place.index)->seat;
}

/* Takes any free writer's seat, with memory behind its lane, and fills in place->index; or takes
 * the reader's seat that `place` names. */
int sr_seat_take(const struct sr_segment *segment, struct sr_place *place, struct sr_lock *lock);

/* The status for a lock that failed with this errno, and not because another holds it. */
int sr_lock_failed(const struct sr_segment *segment, int error);

/* After SHM_RING_NO_SEAT: a holder that was just killed keeps its lock for a moment. Naps and
 * returns true while another try is worth making, for tries that started at `began`. */
bool sr_seat_await(int64_t began, int64_t deadline);

/* Stores SR_SEAT_CLOSED or SR_SEAT_FAILED and tells the other side. The holder unlocks afterwards.
 */
void sr_seat_leave(const struct sr_segment *segment, struct sr_place place, bool failed);

/* How the seat's last lost holder ended, for a message. */
static inline const char *sr_seat_fate(struct sr_seat *seat)
{
    return atomic_load(&seat->lost_raised) ? "ended by an exception" : "was killed or crashed";
}

/* Whether a process has the lock, which it keeps a little after it has left. It is a system call.
 */
bool sr_seat_is_held(const struct sr_segment *segment, struct sr_place place);

/* The word as it stands. */
struct sr_seat_view sr_seat_read(const struct sr_segment *segment, struct sr_place place);

/* The same after a probe of the lock, which records a death. It costs a system call. */
struct sr_seat_view sr_seat_probe(const struct sr_segment *segment, struct sr_place place);

#endif
