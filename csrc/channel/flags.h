/* What a client knows of its rows' state and params. */
#ifndef SR_FLAGS_H
#define SR_FLAGS_H

#include "slot.h"

struct sr_flags {
    const struct sr_geometry *geometry;
    uint32_t epoch;       /* of the batcher that gave the last reply */
    uint32_t params_rows; /* that lie in the lane */
    bool
        params_are_new; /* they were put there with no SR_SET_PARAMS, and no reply has come since */
    uint8_t *next, *sent; /* for each row: of its next request, and of the one in flight */
};

/* The bytes of `memory` that sr_flags_init() needs. */
static inline size_t sr_flags_bytes(const struct sr_geometry *g)
{
    return g->stateful ? 2 * (size_t)g->max_rows : 0;
}

/* Every row starts from the defaults, so nothing of the seat's last holder reaches this one. */
void sr_flags_init(struct sr_flags *f, const struct sr_geometry *g, uint8_t *memory);

/* Fails if the request needs a state that is unknown. */
int sr_flags_check(const struct sr_flags *f, const struct sr_request_head *head);

/* A NULL mask means every row. */
int sr_flags_reset(struct sr_flags *f, const uint8_t *mask, size_t rows);

/* The first so many rows have params in the lane, which the next request brings to the batcher. */
void sr_flags_adopt_params(struct sr_flags *f, uint32_t rows);

/* Hands the rows' flags to a request. */
void sr_flags_send(struct sr_flags *f, struct sr_request_head *head, uint8_t *flags);

/* The flags that a call took with it hold for the next one, if nobody can say that it ran. */
void sr_flags_take_back(struct sr_flags *f, const struct sr_request_head *head, bool may_have_run);

/* Takes note of a reply. If it is a new batcher's, the state that the last one held is gone. */
int sr_flags_settle(struct sr_flags *f, const struct sr_request_head *head,
                    const struct sr_reply_head *reply);

#endif
