#include "flags.h"

/* Beside the flags of layout.h, and never sent. Either means that the row needs a reset. */
enum { ROW_GIVEN_UP = 4, ROW_LOST = 8, ROW_UNKNOWN = ROW_GIVEN_UP | ROW_LOST };

void sr_flags_init(struct sr_flags *f, const struct sr_geometry *g, uint8_t *memory)
{
    size_t rows = sr_flags_bytes(g) / 2;
    *f = (struct sr_flags){.geometry = g, .next = memory, .sent = memory + rows};
    memset(f->next, SR_ROW_RESET | SR_ROW_DEFAULT_PARAMS, rows);
}

static int unknown_state(uint8_t flag)
{
    return sr_fail(SHM_RING_MISUSE, "the recurrent state is %s: call reset() first",
                   flag & ROW_LOST ? "lost, because the batcher was restarted"
                                   : "unknown, because a request was given up on");
}

int sr_flags_check(const struct sr_flags *f, const struct sr_request_head *head)
{
    for (uint32_t row = 0; head->operation != SR_SET_PARAMS && row < f->geometry->max_rows; row++)
        if (f->next[row] & ROW_UNKNOWN)
            return unknown_state(f->next[row]);
    return SHM_RING_OK;
}

int sr_flags_reset(struct sr_flags *f, const uint8_t *mask, size_t rows)
{
    if (!mask)
        rows = f->geometry->max_rows;
    if (rows > f->geometry->max_rows)
        return sr_fail(SHM_RING_SPEC_ERROR, "mask: expected at most %u rows, got %zu",
                       f->geometry->max_rows, rows);
    for (size_t row = 0; f->geometry->stateful && row < rows; row++)
        if (!mask || mask[row])
            f->next[row] = (uint8_t)((f->next[row] & ~ROW_UNKNOWN) | SR_ROW_RESET);
    return SHM_RING_OK;
}

static void note_params(struct sr_flags *f, uint32_t rows)
{
    memset(f->next, SR_ROW_RESET, rows);
    f->params_rows = (uint32_t)sr_max(f->params_rows, rows);
}

void sr_flags_adopt_params(struct sr_flags *f, uint32_t rows)
{
    note_params(f, rows);
    f->params_are_new = true;
}

void sr_flags_send(struct sr_flags *f, struct sr_request_head *head, uint8_t *flags)
{
    if (head->operation == SR_SET_PARAMS)
        sr_flags_reset(f, NULL, 0);
    memcpy(flags, f->next, head->rows);
    if (head->operation == SR_CALL) {
        memcpy(f->sent, f->next, head->rows);
        memset(f->next, 0, head->rows);
    } else if (head->operation == SR_SET_PARAMS) {
        note_params(f, head->rows);
    }
    head->brings_params = f->params_are_new;
}

static void doubt_state(struct sr_flags *f, uint32_t first, uint32_t end, uint8_t why)
{
    for (uint32_t row = first; f->geometry->records[SR_STATE].count && row < end; row++)
        if (!(f->next[row] & SR_ROW_RESET))
            f->next[row] |= why;
}

void sr_flags_take_back(struct sr_flags *f, const struct sr_request_head *head, bool may_have_run)
{
    if (head->operation != SR_CALL)
        return;
    if (may_have_run)
        doubt_state(f, 0, head->rows, ROW_GIVEN_UP);
    for (uint32_t row = 0; row < head->rows; row++)
        f->next[row] |= f->sent[row];
}

int sr_flags_settle(struct sr_flags *f, const struct sr_request_head *head,
                    const struct sr_reply_head *reply)
{
    bool ran = head->operation == SR_CALL && !reply->error_bytes && !reply->state_lost;
    if (!ran)
        sr_flags_take_back(f, head, false);
    if (reply->epoch != f->epoch)
        doubt_state(f, ran ? head->rows : 0, f->geometry->max_rows, ROW_LOST);
    f->epoch = reply->epoch;
    f->params_are_new &= reply->error_bytes != 0; /* an error may come before they are loaded */
    return reply->state_lost ? unknown_state(ROW_LOST) : SHM_RING_OK;
}
