#include "client.h"

#include <string.h>

/* Beside the flags of layout.h, and never sent: a request with this row was given up on. */
enum { ROW_UNKNOWN = 4 };

int sr_client_new(const struct sr_segment *segment, struct sr_endpoint **endpoint)
{
    const struct sr_geometry *g = &segment->geometry;
    if (g->plan.kind != SR_CHANNEL)
        return sr_fail(SHM_RING_MISUSE, "'%s' is a ring, not a channel", segment->name);
    size_t flags = g->flagged ? g->max_rows : 0;
    int status = sr_endpoint_new(segment, (struct sr_place){0},
                                 sizeof(struct sr_client) + 2 * flags, endpoint);
    if (status)
        return status;
    struct sr_client *c = (struct sr_client *)*endpoint;
    uint32_t index = c->endpoint.place.index;
    c->geometry = g;
    c->block = sr_segment_block(segment, index);
    c->request = sr_segment_lane(segment, index) + g->request_at;
    c->reply = sr_segment_lane(segment, index) + g->reply_at;
    c->batcher = sr_doorbell_of_reader(segment, index % g->plan.readers);
    c->asked = atomic_load(&c->block->written);
    c->version = -1;
    /* Nothing of the seat's last holder reaches this one. */
    memset(c->flags, SR_ROW_RESET | SR_ROW_DEFAULT_PARAMS, flags);
    return SHM_RING_OK;
}

/* The flags that a call took with it hold for the next one, if nobody can say that it ran. */
static void take_flags_back(struct sr_client *c, bool may_have_run)
{
    if (!c->geometry->flagged || c->operation != SR_CALL)
        return;
    bool unknown = may_have_run && c->geometry->records[SR_STATE].count;
    const uint8_t *sent = c->flags + c->geometry->max_rows;
    for (uint32_t row = 0; row < c->rows; row++) {
        if (unknown && !(c->flags[row] & SR_ROW_RESET))
            c->flags[row] |= ROW_UNKNOWN;
        c->flags[row] |= sent[row];
    }
}

int sr_client_prepare(struct sr_client *c, enum sr_operation operation)
{
    if (c->in_flight)
        take_flags_back(c, true);
    c->in_flight = false;
    if (sr_segment_finished(c->endpoint.segment))
        return sr_stream_check(c->endpoint.segment);
    if (c->geometry->flagged && operation != SR_SET_PARAMS)
        for (uint32_t row = 0; row < c->geometry->max_rows; row++)
            if (c->flags[row] & ROW_UNKNOWN)
                return sr_fail(SHM_RING_MISUSE, "the recurrent state is unknown, because a request "
                                                "was given up on: call reset() first");
    return SHM_RING_OK;
}

static void send_flags(struct sr_client *c)
{
    uint32_t max_rows = c->geometry->max_rows;
    if (c->operation == SR_SET_PARAMS)
        sr_client_reset(c, NULL, 0);
    memcpy(sr_segment_lane(c->endpoint.segment, c->endpoint.place.index), c->flags, c->rows);
    if (c->operation == SR_CALL) {
        memcpy(c->flags + max_rows, c->flags, c->rows);
        memset(c->flags, 0, c->rows);
    } else if (c->operation == SR_SET_PARAMS) {
        memset(c->flags, SR_ROW_RESET, c->rows);
    }
}

void sr_client_submit(struct sr_client *c, enum sr_operation operation, uint32_t rows)
{
    c->operation = operation;
    c->rows = rows;
    c->in_flight = true;
    if (c->geometry->flagged)
        send_flags(c);
    atomic_store_explicit(&c->block->operation, operation, memory_order_relaxed);
    atomic_store_explicit(&c->block->rows, rows, memory_order_relaxed);
    atomic_store_explicit(&c->block->asked_at, sr_os_now(), memory_order_relaxed);
    /* [ask] pairs with [notice]: the request is visible before the count that opens it. */
    atomic_store_explicit(&c->block->written, ++c->asked, memory_order_release);
    sr_doorbell_ring(&c->batcher);
}

static bool is_answered(struct sr_endpoint *endpoint)
{
    return sr_client_is_answered((struct sr_client *)endpoint);
}

static int batcher_gone(struct sr_endpoint *endpoint, bool probe)
{
    struct sr_client *c = (struct sr_client *)endpoint;
    const struct sr_segment *segment = endpoint->segment;
    if (atomic_load(&c->block->written) != c->asked || c->asked - atomic_load(&c->block->read) > 1)
        return sr_damaged(segment->name, "a lane's cursors are out of range");
    int status = sr_channel_check(segment, probe);
    if (status)
        return status;
    status = sr_reader_check(segment, endpoint->place.index % c->geometry->plan.readers, probe);
    if (status != SHM_RING_PEER_DIED || !c->geometry->plan.store_bytes) {
        c->death_seen_at = 0;
        return status;
    }
    if (!c->death_seen_at)
        c->death_seen_at = sr_os_now();
    return sr_os_now() - c->death_seen_at < SR_OWNER_TIME ? SHM_RING_OK : status;
}

int sr_client_wait(struct sr_client *c, int64_t deadline)
{
    static const struct sr_goal reply = {is_answered, batcher_gone};
    int status = sr_endpoint_wait(&c->endpoint, &reply, deadline);
    if (status == SHM_RING_TIMEOUT && c->death_seen_at)
        return sr_reader_check(c->endpoint.segment,
                               c->endpoint.place.index % c->geometry->plan.readers, false)
                   ?: status;
    if (status == SHM_RING_TIMEOUT)
        return sr_fail(status, "no reply from '%s' in time", c->endpoint.segment->name);
    return status;
}

int sr_client_collect(struct sr_client *c)
{
    uint32_t error_bytes = atomic_load_explicit(&c->block->error_bytes, memory_order_relaxed);
    c->in_flight = false;
    if (error_bytes >= SR_ERROR_BYTES)
        return sr_damaged(c->endpoint.segment->name, "a reply's length is out of range");
    if (error_bytes) {
        take_flags_back(c, false);
        return sr_fail(SHM_RING_REMOTE_ERROR, "%.*s", (int)error_bytes, c->reply);
    }
    if (c->operation == SR_CALL)
        c->version = (int64_t)atomic_load_explicit(&c->block->version, memory_order_relaxed);
    return SHM_RING_OK;
}

int sr_client_reset(struct sr_client *c, const uint8_t *mask, size_t rows)
{
    if (!mask)
        rows = c->geometry->max_rows;
    if (rows > c->geometry->max_rows)
        return sr_fail(SHM_RING_SPEC_ERROR, "mask: expected at most %u rows, got %zu",
                       c->geometry->max_rows, rows);
    for (size_t row = 0; c->geometry->flagged && row < rows; row++)
        if (!mask || mask[row])
            c->flags[row] = (uint8_t)((c->flags[row] & ~ROW_UNKNOWN) | SR_ROW_RESET);
    return SHM_RING_OK;
}
