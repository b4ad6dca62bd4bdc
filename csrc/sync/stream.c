/* How a stream ends, and how each side learns that the other has gone. */
#include "endpoint.h"

#include <string.h>

bool sr_stream_abort_text(const struct sr_segment *segment, char text[SR_MAX_ABORT_TEXT + 1])
{
    if (atomic_load(&segment->header->finished) != SR_ABORTED)
        return false;
    memcpy(text, segment->header->abort_text, SR_MAX_ABORT_TEXT);
    text[SR_MAX_ABORT_TEXT] = 0;
    return true;
}

int sr_stream_check(const struct sr_segment *segment)
{
    char text[SR_MAX_ABORT_TEXT + 1];
    if (!sr_segment_finished(segment))
        return SHM_RING_OK;
    if (sr_stream_abort_text(segment, text))
        return sr_fail(SHM_RING_PEER_DIED, "%s", text);
    return sr_fail(SHM_RING_CLOSED, "%s '%s' is finished",
                   sr_kind_name(segment->geometry.plan.kind), segment->name);
}

int sr_reader_check(const struct sr_segment *segment, uint32_t index, bool probe)
{
    struct sr_place place = {.reader = true, .index = index};
    bool replaced = segment->geometry.plan.restartable; /* however it ends, so that is no news */
    struct sr_seat_view view =
        probe && !replaced ? sr_seat_probe(segment, place) : sr_seat_read(segment, place);
    struct sr_seat *seat = sr_seat_at(segment, place);
    const char *role = segment->geometry.plan.kind == SR_CHANNEL ? "batcher" : "consumer";
    if (view.state == SR_SEAT_CLOSED && !replaced)
        return sr_fail(SHM_RING_CLOSED, "the %s of '%s' has closed", role, segment->name);
    if (view.state == SR_SEAT_FAILED && !replaced)
        return sr_fail(SHM_RING_PEER_DIED, "the %s of '%s' (process %u) %s", role, segment->name,
                       atomic_load(&seat->lost_pid), sr_seat_fate(seat));
    return SHM_RING_OK;
}

int sr_channel_check(const struct sr_segment *segment, bool probe)
{
    /* A creator that closes finishes first and unlocks second, so look in the other order. */
    bool orphaned = probe && !sr_os_is_locked(segment->fd, SR_LOCK_CREATOR);
    int status = sr_stream_check(segment);
    if (status || !orphaned)
        return status;
    return sr_fail(SHM_RING_PEER_DIED, "the creator of '%s' (process %u) was killed or crashed",
                   segment->name, segment->creator_pid);
}

static void end_stream(const struct sr_segment *segment, enum sr_ending ending)
{
    uint32_t running = SR_RUNNING;
    /* [finish] */
    atomic_compare_exchange_strong(&segment->header->finished, &running, ending);
    atomic_fetch_add(&segment->header->events, 1);
    sr_doorbell_ring_readers(segment);
    sr_doorbell_ring_writers(segment);
}

void sr_stream_finish(const struct sr_segment *segment) { end_stream(segment, SR_FINISHED); }

void sr_stream_abort(const struct sr_segment *segment, const char *text, size_t size)
{
    if (sr_segment_finished(segment))
        return;
    memcpy(segment->header->abort_text, text, sr_min(size, SR_MAX_ABORT_TEXT));
    end_stream(segment, SR_ABORTED);
}
