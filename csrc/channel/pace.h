/* How long one method's batches take, by their rows.
 *
 * It keeps one point for each doubling of the rows, and draws lines between them. Where it has seen
 * nothing it guesses low: a low guess is put right by the batch that follows from it, whereas a
 * high one could keep that batch from ever running. */
#ifndef SR_PACE_H
#define SR_PACE_H

#include <stdint.h>

enum { SR_PACE_POINTS = 24 };

struct sr_pace_point {
    float rows, time; /* no rows, if there has been no such batch */
};

/* All zeros is a pace that knows nothing. */
struct sr_pace {
    uint32_t batches, used;
    struct sr_pace_point points[SR_PACE_POINTS];
};

void sr_pace_observe(struct sr_pace *pace, uint64_t rows, int64_t took);

/* In nanoseconds. It is 0 for the first few batches, which may be slow with loading or compiling.
 */
double sr_pace_predict(const struct sr_pace *pace, uint64_t rows);

#endif
