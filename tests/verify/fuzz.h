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

/* Whether exercise() is working on a damaged segment. */
extern bool damaged;

bool ok(int status);
void check_in_lane(uint32_t index, const char *data, uint64_t size);

/* One step of a client or batcher; and what must come before any endpoint is freed. */
void call(struct sr_client *c);
void answer(struct sr_batcher *b);
void end_calls(struct sr_endpoint *endpoint);

#endif
