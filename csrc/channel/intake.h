/* Noticing requests, checking them, and putting each in its queue; for batcher.c. */
#ifndef SR_INTAKE_H
#define SR_INTAKE_H

#include "batcher.h"

/* Queues new requests, and answers those that were withdrawn. Returns how many more are expected
 * soon, from clients that were answered after `active_since`. */
uint32_t sr_intake_scan(struct sr_batcher *b, int64_t active_since);

/* Expects nothing more from clients that have left. */
void sr_intake_forget_leavers(struct sr_batcher *b);

#endif
