#include "flags.h"

/* Beside the flags of layout.h, and never sent. Either means that the row needs a reset. */
enum { ROW_GIVEN_UP = 4, ROW_LOST = 8, ROW_UNKNOWN = ROW_GIVEN_UP | ROW_LOST };

static int unknown_state(uint8_t flag)
{
    return sr_fail(SHM_RING_MISUSE, "the recurrent state is %s: call reset() first",
                   flag & ROW_LOST ? "lost, because the batcher was restarted"
                                   : "unknown, because a request was given up on");
}

int sr_client_check(const struct sr_client *c, const struct sr_request_head *head)
{
    if (sr_segment_finished(c->endpoint.segment))
        return sr_stream_check(c->endpoint.segment);
    if (sr_has_flags(c->geometry, head) && head->operation != SR_SET_PARAMS)
        for (uint32_t row = 0; row < c->geometry->max_rows; row++)
            if (c->flags[row] & ROW_UNKNOWN)
                return unknown_state(c->flags[row]);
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

void sr_flags_send(struct sr_client *c, struct sr_request_head *head, uint8_t *flags)
{
    if (head->operation == SR_SET_PARAMS)
        sr_client_reset(c, NULL, 0);
    memcpy(flags, c->flags, head->rows);
    if (head->operation == SR_CALL) {
        memcpy(c->flags + c->geometry->max_rows, c->flags, head->rows);
        memset(c->flags, 0, head->rows);
    } else if (head->operation == SR_SET_PARAMS) {
        memset(c->flags, SR_ROW_RESET, head->rows);
        c->params_rows = (uint32_t)sr_max(c->params_rows, head->rows);
    }
}

static void doubt_state(struct sr_client *c, uint32_t first, uint32_t end, uint8_t why)
{
    for (uint32_t row = first; c->geometry->records[SR_STATE].count && row < end; row++)
        if (!(c->flags[row] & SR_ROW_RESET))
            c->flags[row] |= why;
}

void sr_flags_take_back(struct sr_client *c, const struct sr_request_head *head, bool may_have_run)
{
    if (head->operation != SR_CALL)
        return;
    if (may_have_run)
        doubt_state(c, 0, head->rows, ROW_GIVEN_UP);
    for (uint32_t row = 0; row < head->rows; row++)
        c->flags[row] |= c->flags[c->geometry->max_rows + row];
}

int sr_flags_settle(struct sr_client *c, const struct sr_request_head *head,
                    const struct sr_reply_head *reply)
{
    bool ran = head->operation == SR_CALL && !reply->error_bytes && !reply->state_lost;
    if (!ran)
        sr_flags_take_back(c, head, false);
    if (reply->epoch != c->epoch)
        doubt_state(c, ran ? head->rows : 0, c->geometry->max_rows, ROW_LOST);
    c->epoch = reply->epoch;
    return reply->state_lost ? unknown_state(ROW_LOST) : SHM_RING_OK;
}
