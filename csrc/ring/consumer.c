#include "consumer.h"

int sr_consumer_new(const struct sr_segment *segment, struct sr_endpoint **endpoint)
{
    const struct sr_geometry *g = &segment->geometry;
    if (!sr_is_ring(g->plan.kind))
        return sr_fail(SHM_RING_MISUSE, "'%s' is a %s, not a ring", segment->name,
                       sr_kind_name(g->plan.kind));
    size_t size = sizeof(struct sr_consumer) +
                  g->plan.lanes * (sizeof(struct sr_source) + sizeof(struct sr_heap_entry));
    int status = sr_endpoint_new(segment, (struct sr_place){.reader = true}, size, endpoint);
    if (status)
        return status;
    struct sr_consumer *c = (struct sr_consumer *)*endpoint;
    c->geometry = g;
    c->heap = (struct sr_heap_entry *)&c->sources[g->plan.lanes];
    c->ticketed = g->plan.lanes > 1;
    return SHM_RING_OK;
}

int sr_consumer_damaged(const struct sr_consumer *c)
{
    return sr_damaged(c->endpoint.segment->name,
                      "a lane's cursor, length or ticket is out of range");
}

int sr_consumer_read_spilled(const struct sr_consumer *c, uint64_t size, struct sr_message *message)
{
    const struct sr_lane *lane = &c->heap[0].source->lane;
    message->size = 0;
    message->units = sr_spill_units(c->geometry);
    message->is_spilled = true;
    message->spilled = size ^ SR_FRAME_SPILLED;
    if (c->geometry->plan.kind != SR_OBJECTS || message->spilled > SR_MAX_LANE_BYTES ||
        message->units > lane->written - lane->read)
        return sr_consumer_damaged(c);
    return SHM_RING_OK;
}

void sr_consumer_restore_spilled(struct sr_consumer *c, uint64_t size)
{
    struct sr_frame *frame = (struct sr_frame *)sr_lane_slot(&c->heap[0].source->lane, c->geometry);
    atomic_store(&frame->size, SR_FRAME_SPILLED | size);
}

void sr_consumer_free_spilled(struct sr_consumer *c)
{
    sr_consumer_restore_spilled(c, 0); /* first, so that no successor reads what was freed */
    sr_spill_free(c->endpoint.segment, sr_consumer_head_lane(c));
}

static void sift_down(struct sr_consumer *c, uint32_t at)
{
    struct sr_heap_entry entry = c->heap[at];
    for (uint32_t child; (child = 2 * at + 1) < c->heaped; at = child) {
        if (child + 1 < c->heaped && c->heap[child + 1].ticket < c->heap[child].ticket)
            child++;
        if (entry.ticket <= c->heap[child].ticket)
            break;
        c->heap[at] = c->heap[child];
    }
    c->heap[at] = entry;
}

static uint64_t head_ticket(const struct sr_consumer *c, const struct sr_lane *lane)
{
    return c->ticketed ? *sr_lane_ticket(lane, c->geometry, lane->index) : 0;
}

void sr_consumer_reorder(struct sr_consumer *c)
{
    struct sr_heap_entry *first = &c->heap[0];
    const struct sr_lane *lane = &first->source->lane;
    if (lane->read == lane->written || (first->ticket = head_ticket(c, lane)) > c->horizon)
        *first = c->heap[--c->heaped];
    if (c->heaped > 1)
        sift_down(c, 0);
}

static void open_new_lanes(struct sr_consumer *c)
{
    const struct sr_segment *segment = c->endpoint.segment;
    for (uint32_t used = sr_segment_lanes_used(segment); c->opened < used; c->opened++)
        c->sources[c->opened] = (struct sr_source){
            sr_lane_open(segment, c->opened, &sr_segment_block(segment, c->opened)->read),
            sr_doorbell_of_writer(segment, c->opened)};
}

/* Rebuilds the heap, and returns the highest head ticket that is past the horizon, or 0. */
static uint64_t reload_lanes(struct sr_consumer *c)
{
    uint64_t beyond = 0;
    if (c->ticketed) /* [horizon] pairs with [draw], and comes before the loads of the cursors. */
        c->horizon =
            atomic_load_explicit(&c->endpoint.segment->header->tickets, memory_order_acquire);
    open_new_lanes(c);
    c->heaped = 0;
    for (struct sr_source *source = c->sources; source < c->sources + c->opened; source++) {
        if (!sr_lane_peek(&source->lane, c->geometry))
            c->damaged = true;
        if (source->lane.read == source->lane.written)
            continue;
        uint64_t ticket = head_ticket(c, &source->lane);
        if (ticket <= c->horizon)
            c->heap[c->heaped++] = (struct sr_heap_entry){ticket, source};
        else
            beyond = sr_max(beyond, ticket);
    }
    for (uint32_t at = c->heaped / 2; at--;)
        sift_down(c, at);
    return beyond;
}

bool sr_consumer_refresh(struct sr_consumer *c)
{
    uint64_t beyond = reload_lanes(c);
    if (beyond && !c->heaped) {
        /* Never report "empty" with a message in sight. Its ticket was drawn before it was
         * committed, so a second horizon covers it, unless it is rubbish. */
        reload_lanes(c);
        c->damaged |= !c->heaped;
    }
    return c->heaped;
}

void sr_consumer_release_passed(struct sr_consumer *c)
{
    for (struct sr_source *source = c->sources; source < c->sources + c->opened; source++)
        if (source->lane.read !=
            atomic_load_explicit(&source->lane.block->read, memory_order_relaxed)) {
            c->unreleased = source;
            sr_consumer_release(c);
        }
}

uint64_t sr_consumer_backlog(const struct sr_consumer *c)
{
    uint64_t units = 0;
    for (uint32_t i = 0; i < c->opened; i++)
        units += c->sources[i].lane.written - c->sources[i].lane.read;
    return units;
}

uint64_t sr_consumer_run(const struct sr_consumer *c, uint64_t most)
{
    const struct sr_lane *lane = &c->heap[0].source->lane;
    most = sr_min(most, sr_min(lane->written - lane->read, c->geometry->units - lane->index));
    if (!c->ticketed)
        return most;
    uint64_t bound = c->horizon, run = 1;
    for (uint32_t child = 1; child <= 2 && child < c->heaped; child++)
        bound = sr_min(bound, c->heap[child].ticket);
    while (run < most && *sr_lane_ticket(lane, c->geometry, lane->index + run) <= bound)
        run++;
    return run;
}

int sr_consumer_skip_to_latest(struct sr_consumer *c)
{
    if (!sr_consumer_refresh(c))
        return sr_consumer_damaged(c);
    /* Bounded by what is there now, so a fast producer cannot keep the consumer here. */
    int status = SHM_RING_OK;
    for (uint64_t left = sr_consumer_backlog(c); !status;) {
        struct sr_message message;
        if ((status = sr_consumer_head(c, &message)) || message.units >= left)
            break;
        if (message.is_spilled)
            sr_consumer_free_spilled(c);
        uint64_t units = c->geometry->framed ? message.units : sr_consumer_run(c, left - 1);
        sr_consumer_advance(c, units);
        left -= units;
        if (!sr_consumer_has_message(c))
            status = sr_consumer_damaged(c);
    }
    sr_consumer_release(c);
    return status;
}

static bool has_message(struct sr_endpoint *endpoint)
{
    struct sr_consumer *c = (struct sr_consumer *)endpoint;
    return sr_consumer_has_message(c) || c->damaged;
}

static uint64_t times_closed(struct sr_seat_view view)
{
    return view.taken - view.lost - (view.state == SR_SEAT_ATTACHED);
}

/* The `expect` at which a consumer of this ring last came to the end. */
static _Atomic uint32_t *last_end(const struct sr_consumer *c)
{
    return &sr_seat_at(c->endpoint.segment, c->endpoint.place)->reported;
}

int sr_consumer_expect(struct sr_consumer *c, uint64_t producers)
{
    const struct sr_segment *segment = c->endpoint.segment;
    uint64_t closed = 0;
    for (struct sr_place place = {0}; place.index < sr_segment_lanes_used(segment); place.index++)
        closed += times_closed(sr_seat_read(segment, place));
    if (!producers || !times_closed(sr_seat_read(segment, c->endpoint.place)) ||
        (producers > atomic_load(last_end(c)) && (producers > closed || sr_consumer_refresh(c)))) {
        c->expect = producers;
        return SHM_RING_OK;
    }
    return sr_fail(SHM_RING_MISUSE,
                   "expect=%llu was met before an earlier consumer of ring '%s' left. It counts "
                   "from the ring's creation, and %llu have closed so far: give the running total",
                   (unsigned long long)producers, segment->name, (unsigned long long)closed);
}

static int producers_gone(struct sr_endpoint *endpoint, bool probe)
{
    struct sr_consumer *c = (struct sr_consumer *)endpoint;
    const struct sr_segment *segment = endpoint->segment;
    int status = sr_stream_check(segment);
    if (status)
        return status;
    uint64_t closed = 0;
    bool attached = false;
    struct sr_seat *lost = NULL;
    for (struct sr_place place = {0}; place.index < sr_segment_lanes_used(segment); place.index++) {
        /* One living producer is reason enough to wait, so probing stops at the first. */
        struct sr_seat_view view =
            probe && !attached ? sr_seat_probe(segment, place) : sr_seat_read(segment, place);
        struct sr_seat *seat = sr_seat_at(segment, place);
        attached |= view.state == SR_SEAT_ATTACHED;
        closed += times_closed(view);
        if (!lost && view.lost > atomic_load(&seat->reported)) {
            lost = seat;
            c->lost_seat = place.index;
        }
    }
    if (c->expect && closed >= c->expect)
        return sr_fail(SHM_RING_CLOSED, "the expected producers of ring '%s' have come and closed",
                       segment->name);
    if (lost && !attached)
        return sr_fail(SHM_RING_PEER_DIED, "a producer of '%s' (seat %u, process %u) %s",
                       segment->name, c->lost_seat, atomic_load(&lost->lost_pid),
                       sr_seat_fate(lost));
    return SHM_RING_OK;
}

int sr_consumer_wait(struct sr_consumer *c, int64_t deadline)
{
    static const struct sr_goal message = {has_message, producers_gone};
    const struct sr_segment *segment = c->endpoint.segment;
    int status = sr_endpoint_wait(&c->endpoint, &message, deadline);
    if (c->damaged && !c->heaped)
        return sr_consumer_damaged(c);
    if (status == SHM_RING_CLOSED && !sr_segment_finished(segment))
        atomic_store(last_end(c), (uint32_t)c->expect);
    if (status == SHM_RING_PEER_DIED) {
        atomic_fetch_add(&sr_segment_block(segment, c->lost_seat)->seat.reported, 1);
        sr_spill_free_if_orphaned(segment, c->lost_seat);
    }
    if (status == SHM_RING_TIMEOUT)
        return sr_fail(status, "ring '%s' is empty", segment->name);
    return status;
}
