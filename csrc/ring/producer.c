#include "producer.h"

static int damaged(const struct sr_segment *segment)
{
    return sr_damaged(segment->name, "a lane's cursors are out of range");
}

int sr_producer_new(const struct sr_segment *segment, struct sr_endpoint **endpoint)
{
    uint32_t kind = segment->geometry.plan.kind;
    if (!sr_is_ring(kind))
        return sr_fail(SHM_RING_MISUSE, "'%s' is a %s, not a ring", segment->name,
                       sr_kind_name(kind));
    int status =
        sr_endpoint_new(segment, (struct sr_place){0}, sizeof(struct sr_producer), endpoint);
    if (status)
        return status;
    struct sr_producer *p = (struct sr_producer *)*endpoint;
    uint32_t index = p->endpoint.place.index;
    p->geometry = &segment->geometry;
    p->lane = sr_lane_open(segment, index, &sr_segment_block(segment, index)->written);
    p->consumer = sr_doorbell_of_reader(segment, 0);
    p->ticketed = p->geometry->plan.lanes > 1;
    if (sr_lane_reclaim(&p->lane, p->geometry)) {
        if (sr_producer_room(p) >= sr_spill_units(p->geometry))
            sr_spill_free(segment, index);
        return SHM_RING_OK;
    }
    sr_endpoint_leave(*endpoint, true);
    sr_endpoint_free(*endpoint);
    *endpoint = NULL;
    return damaged(segment);
}

static bool has_room(struct sr_endpoint *endpoint)
{
    struct sr_producer *p = (struct sr_producer *)endpoint;
    return sr_producer_has_room(p, p->wanted) || p->damaged;
}

static int consumer_gone(struct sr_endpoint *endpoint, bool probe)
{
    int status = sr_stream_check(endpoint->segment);
    return status ? status : sr_reader_check(endpoint->segment, 0, probe);
}

int sr_producer_wait(struct sr_producer *p, uint64_t units, int64_t deadline)
{
    static const struct sr_goal room = {has_room, consumer_gone};
    p->wanted = units;
    /* The consumer has thousands of messages to work on. Following it slot by slot would cost it a
     * wake or a cache miss for each, so come back when there is room for many. */
    if (sr_producer_is_deep(p, units, 4096)) {
        uint64_t lanes = sr_segment_lanes_used(p->endpoint.segment);
        sr_endpoint_stand_back(&p->endpoint, (int64_t)sr_min(lanes * 60 * SR_US, SR_MS), deadline);
    }
    int status = sr_endpoint_wait(&p->endpoint, &room, deadline);
    if (p->damaged)
        return damaged(p->endpoint.segment);
    if (status == SHM_RING_TIMEOUT)
        return sr_fail(status, "ring '%s' is full", p->endpoint.segment->name);
    return status;
}
