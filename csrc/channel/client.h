/* The asking end of a channel.
 *
 *     sr_client_prepare(c, operation);
 *     if (!sr_client_is_answered(c)) wait;    out an abandoned request, its own or a predecessor's
 *     fill c->request;
 *     sr_client_submit(c, operation, rows);
 *     wait;
 *     sr_client_collect(c);                   then read c->reply
 *
 * The lane holds one request and its reply. Request n is open while `written` is n and `read` is
 * not, and the count goes on from one holder of the seat to the next. A new request waits until the
 * last was answered, so no reply can be taken for another's, and the batcher never waits to write
 * one. */
#ifndef SR_CLIENT_H
#define SR_CLIENT_H

#include "../sync/endpoint.h"

struct sr_client {
    struct sr_endpoint endpoint;
    const struct sr_geometry *geometry;
    struct sr_lane_block *block;
    char *request;
    const char *reply;
    struct sr_doorbell batcher;
    uint64_t asked;
    int64_t version;
    int64_t death_seen_at; /* of a server's batcher, or 0 */
    bool in_flight;        /* submitted, and neither collected nor given up on */
    enum sr_operation operation;
    uint32_t rows;
    uint8_t flags[]; /* for each row's next request; then, as many again, for the one in flight */
};

int sr_client_new(const struct sr_segment *segment, struct sr_endpoint **endpoint);

/* Gives up on a request in flight. Fails if the channel is finished, or the state is unknown. */
int sr_client_prepare(struct sr_client *c, enum sr_operation operation);

void sr_client_submit(struct sr_client *c, enum sr_operation operation, uint32_t rows);

/* Waits until the last request is answered. */
int sr_client_wait(struct sr_client *c, int64_t deadline);

/* Returns SHM_RING_OK, or SHM_RING_REMOTE_ERROR with the batcher's text. */
int sr_client_collect(struct sr_client *c);

/* A NULL mask means every row. */
int sr_client_reset(struct sr_client *c, const uint8_t *mask, size_t rows);

static inline bool sr_client_is_answered(const struct sr_client *c)
{
    /* [collect] pairs with [answer]: the reply is visible, and the request has been read. */
    return atomic_load_explicit(&c->block->read, memory_order_acquire) == c->asked;
}

#endif
