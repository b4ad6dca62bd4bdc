/* How a batcher's requests end; for the files of the batcher. */
#ifndef SR_ANSWER_H
#define SR_ANSWER_H

#include "batcher_state.h"

/* Each publishes its replies, wakes their clients, and empties the list. */
void sr_answer(struct sr_batcher *b, struct sr_requests *members);
void sr_answer_error(struct sr_batcher *b, struct sr_requests *members, const char *text,
                     size_t size);
void sr_answer_state_lost(struct sr_batcher *b, struct sr_requests *members);

/* For requests that nobody waits for, and those that would be late. They count neither as errors
 * nor in the latencies. */
void sr_answer_unwanted(struct sr_batcher *b, struct sr_requests *members);
void sr_answer_passed_over(struct sr_batcher *b, struct sr_requests *members);

#endif
