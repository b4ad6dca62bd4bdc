#include "closing.h"

void sr_channel_begin_closing(const struct sr_segment *segment)
{
    if (!atomic_exchange(&segment->header->closing, true))
        sr_doorbell_ring_readers(segment);
}

static bool has_requests(const struct sr_segment *segment, uint32_t lane)
{
    struct sr_lane_block *block = sr_segment_block(segment, lane);
    /* [see backlog] pairs with [backlog]: if it is clear, the slots that took it over are open. */
    bool backlog = atomic_load_explicit(&block->backlog, memory_order_acquire);
    return sr_open_slots(block) ||
           (backlog && sr_seat_is_held(segment, (struct sr_place){.index = lane}));
}

bool sr_channel_is_drained(const struct sr_segment *segment)
{
    if (sr_segment_finished(segment))
        return true;
    for (uint32_t lane = 0, used = sr_segment_lanes_used(segment); lane < used; lane++)
        if (has_requests(segment, lane) &&
            !sr_reader_check(segment, lane % segment->geometry.plan.readers, true))
            return false;
    return true;
}
