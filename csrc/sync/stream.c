/* How a stream ends, and how each side learns that the other has gone. */
#include "endpoint.h"

int sr_stream_check(const struct sr_segment *segment)
{
    if (!sr_segment_finished(segment))
        return SHM_RING_OK;
    return sr_fail(SHM_RING_CLOSED, "%s '%s' is finished",
                   segment->geometry.plan.kind == SR_CHANNEL ? "channel" : "ring", segment->name);
}

int sr_reader_check(const struct sr_segment *segment, uint32_t index, bool probe)
{
    struct sr_place place = {.reader = true, .index = index};
    struct sr_seat_view view = probe ? sr_seat_probe(segment, place) : sr_seat_read(segment, place);
    const char *role = segment->geometry.plan.kind == SR_CHANNEL ? "batcher" : "consumer";
    if (view.state == SR_SEAT_CLOSED)
        return sr_fail(SHM_RING_CLOSED, "the %s of '%s' has closed", role, segment->name);
    if (view.state == SR_SEAT_FAILED)
        return sr_fail(SHM_RING_PEER_DIED, "the %s of '%s' (process %u) was killed or crashed",
                       role, segment->name, atomic_load(&sr_seat_at(segment, place)->lost_pid));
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

void sr_stream_finish(const struct sr_segment *segment)
{
    /* [finish] */
    atomic_store(&segment->header->finished, 1);
    atomic_fetch_add(&segment->header->events, 1);
    sr_doorbell_ring_readers(segment);
    sr_doorbell_ring_writers(segment);
}
