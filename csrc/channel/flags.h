/* What a client knows of its rows' state and params. */
#ifndef SR_FLAGS_H
#define SR_FLAGS_H

#include "client.h"

/* Hands the rows' flags to a request. */
void sr_flags_send(struct sr_client *c, struct sr_request_head *head, uint8_t *flags);

/* The flags that a call took with it hold for the next one, if nobody can say that it ran. */
void sr_flags_take_back(struct sr_client *c, const struct sr_request_head *head, bool may_have_run);

/* Takes note of a reply. If it is a new batcher's, the state that the last one held is gone. */
int sr_flags_settle(struct sr_client *c, const struct sr_request_head *head,
                    const struct sr_reply_head *reply);

#endif
