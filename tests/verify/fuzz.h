/* Damages segments, and uses them: fuzz.c makes each case, and fuzz_ends.c drives its endpoints. */
#ifndef FUZZ_H
#define FUZZ_H

#include "harness.h"

/* A number below `bound`, from the case's seed. */
uint64_t draw(uint64_t bound);

/* Overwrites one of the words that peers share: a cursor, frame, ticket, seat word and so on. */
void scribble(const struct sr_segment *segment);

/* Makes `calls` random calls, none of which waits. If `damaged`, it scribbles between them, and
 * they may report that. */
void exercise(const struct sr_segment *segment, unsigned calls, bool damaged);

/* On damaged segments. */
extern struct tally {
    unsigned long calls, refusals, deliveries;
} tally;

#endif
