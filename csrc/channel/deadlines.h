/* Answering as many requests in time as the model can.
 *
 * A queue that is served oldest first collapses under overload: each batch is made of requests that
 * are about to expire. So when the waiting requests cannot all be answered by their deadlines, the
 * batcher passes over those with too little time left for a batch of a good size, and their callers
 * get a timeout at once. Overloaded or not, a batch is kept small enough for its members'
 * deadlines.
 *
 * Predictions can be wrong. If no waiting request seems to have a chance, there is nothing to gain
 * by passing any over, so they run, and that corrects the prediction. */
#ifndef SR_DEADLINES_H
#define SR_DEADLINES_H

#include "batcher_state.h"

/* For when a batch of b->calls is due. It may take requests out, even all of them. Returns the most
 * rows that the batch may have. */
uint64_t sr_deadlines_plan(struct sr_batcher *b);

#endif
