/* Closing a channel in order: it takes no new request, answers those that it has, and finishes.
 *
 * A request is either open in a slot, or still in its client, which then has `backlog` set. The
 * client opens a slot before it clears `backlog`, and the closer looks in the other order, so a
 * request that moves meanwhile is seen in one place at least. One that is made while the closing
 * begins may be missed. Its caller then gets SHM_RING_CLOSED when the channel finishes. */
#ifndef SR_CLOSING_H
#define SR_CLOSING_H

#include "slot.h"

/* From now on clients refuse new requests, and batches wait for no company. */
void sr_channel_begin_closing(const struct sr_segment *segment);

/* Whether every request has been answered, or has no batcher left to answer it. */
bool sr_channel_is_drained(const struct sr_segment *segment);

#endif
