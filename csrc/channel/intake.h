/* Noticing requests, checking them, and putting each in its queue. */
#ifndef SR_INTAKE_H
#define SR_INTAKE_H

#include "batcher_state.h"

/* Queues new requests, and answers those that were withdrawn. Returns how many more are expected
 * soon, from clients that were answered after `active_since`. */
uint32_t sr_intake_scan(struct sr_batcher *b, int64_t active_since);

/* Expects nothing more from clients that have left. */
void sr_intake_forget_leavers(struct sr_batcher *b);

/* Now and then, frees the large objects of clients that have gone. */
void sr_intake_free_orphaned_objects(struct sr_batcher *b);

/* For a successor, before its first wait: the open requests will run one by one. One that the last
 * batcher was running so is failed instead, and then this returns true. */
bool sr_batcher_inherit(struct sr_batcher *b);

/* What b->controls.first asks for. Before a client's first request to a successor, that is to set
 * the params that it had set before. */
struct sr_control {
    enum sr_operation operation;
    uint32_t rows;
    int64_t position;
    const uint8_t *flags; /* or NULL for none */
    const char *params;
};
struct sr_control sr_batcher_control(const struct sr_batcher *b);

/* Answers it, with these columns if it asks for its state. */
void sr_batcher_answer_control(struct sr_batcher *b, char *const *state);

#endif
