/* The reading end of a ring, which merges its lanes by ticket.
 *
 *     if (!sr_consumer_begin(c)) wait;
 *     sr_consumer_head(c, &message);          read it
 *     sr_consumer_advance(c, message.units);  as often as there are messages
 *     sr_consumer_release(c);                 gives the room back
 *
 * Why a put that returned before another began is received first. A refresh loads the ticket
 * counter (the horizon) and then every lane's cursor, and until the next refresh only tickets
 * within the horizon are delivered, lowest first. If the later put's ticket is within it, the
 * earlier put had committed before that ticket was drawn, so the refresh saw it, and its ticket is
 * lower. A ticket that was drawn and never committed is just a gap, so a killed producer blocks
 * nobody. */
#ifndef SR_CONSUMER_H
#define SR_CONSUMER_H

#include "../sync/endpoint.h"
#include "lane.h"
#include "spill.h"

struct sr_source {
    struct sr_lane lane;
    struct sr_doorbell producer;
};

struct sr_heap_entry {
    uint64_t ticket;
    struct sr_source *source;
};

struct sr_consumer {
    struct sr_endpoint endpoint;
    const struct sr_geometry *geometry;
    struct sr_heap_entry *heap; /* the lanes that can deliver, lowest ticket first */
    uint32_t heaped, opened;
    uint64_t horizon;
    uint64_t advances; /* since the last look for a first message */
    struct sr_source *unreleased;
    uint64_t expect;    /* producers, or 0 for no limit */
    uint32_t lost_seat; /* whose loss the last wait told of */
    bool ticketed, damaged;
    struct sr_source sources[];
};

struct sr_message {
    const char *data;
    uint64_t size, units;
    bool is_spilled;  /* then `size` is 0; see spill.h */
    uint64_t spilled; /* bytes, or 0 if a predecessor has taken them */
};

int sr_consumer_new(const struct sr_segment *segment, struct sr_endpoint **endpoint);

/* Sets `expect`, and refuses one that only an earlier consumer's producers can have met. */
int sr_consumer_expect(struct sr_consumer *c, uint64_t producers);

/* Waits until there is a message. */
int sr_consumer_wait(struct sr_consumer *c, int64_t deadline);

/* Reloads the lanes, and says whether there is a message. */
bool sr_consumer_refresh(struct sr_consumer *c);

/* The unread units that the last refresh saw. All of them can be received without waiting. */
uint64_t sr_consumer_backlog(const struct sr_consumer *c);

/* How many records, up to `most`, lie in one piece at the head and are next in order. */
uint64_t sr_consumer_run(const struct sr_consumer *c, uint64_t most);

/* Drops all but the newest message. There must be one. */
int sr_consumer_skip_to_latest(struct sr_consumer *c);

/* Puts the first lane where its next ticket belongs. */
void sr_consumer_reorder(struct sr_consumer *c);

int sr_consumer_damaged(const struct sr_consumer *c);

/* Reads a frame whose length cannot be that of a message in the lane. */
int sr_consumer_read_spilled(const struct sr_consumer *c, uint64_t size,
                             struct sr_message *message);

/* Takes the spilled object at the head and frees its memory. Its frame is yet to be passed. */
void sr_consumer_free_spilled(struct sr_consumer *c);

/* Undoes that, once `size` bytes have been written to the lane's area again. */
void sr_consumer_restore_spilled(struct sr_consumer *c, uint64_t size);

static inline uint32_t sr_consumer_head_lane(const struct sr_consumer *c)
{
    return (uint32_t)(c->heap[0].source - c->sources);
}

static inline bool sr_consumer_has_message(struct sr_consumer *c)
{
    return c->heaped || sr_consumer_refresh(c);
}

/* The same, at the start of a call. Two messages in a row mark a stream, which is worth pacing;
 * a request and its reply are not. */
static inline bool sr_consumer_begin(struct sr_consumer *c)
{
    if (c->heaped)
        return true;
    if (c->advances > 1)
        sr_endpoint_pace(&c->endpoint);
    c->advances = 0;
    return sr_consumer_refresh(c);
}

static inline int sr_consumer_head(const struct sr_consumer *c, struct sr_message *message)
{
    const struct sr_geometry *g = c->geometry;
    const struct sr_lane *lane = &c->heap[0].source->lane;
    char *slot = sr_lane_slot(lane, g);
    if (!g->framed) {
        *message = (struct sr_message){.data = slot, .size = g->unit_bytes, .units = 1};
        return SHM_RING_OK;
    }
    struct sr_frame *frame = (struct sr_frame *)slot;
    uint64_t size = atomic_load_explicit(&frame->size, memory_order_relaxed);
    *message = (struct sr_message){
        .data = (char *)(frame + 1), .size = size, .units = sr_frame_units(size)};
    if (size > g->plan.capacity || message->units > lane->written - lane->read)
        return sr_consumer_read_spilled(c, size, message);
    return SHM_RING_OK;
}

static inline void sr_consumer_release(struct sr_consumer *c)
{
    struct sr_source *source = c->unreleased;
    if (source) {
        c->unreleased = NULL;
        sr_lane_release(&source->lane);
        sr_doorbell_ring(&source->producer);
    }
}

/* Moves on in private only, until sr_consumer_release_passed() or sr_consumer_rewind(). */
static inline void sr_consumer_pass(struct sr_consumer *c, uint64_t units)
{
    struct sr_source *source = c->heap[0].source;
    source->lane.read += units;
    sr_lane_step(&source->lane, c->geometry, units);
    c->advances++;
    if (c->ticketed)
        sr_consumer_reorder(c);
    else
        c->heaped = source->lane.read != source->lane.written;
}

void sr_consumer_release_passed(struct sr_consumer *c);

static inline void sr_consumer_rewind(struct sr_consumer *c) { c->opened = c->heaped = 0; }

static inline void sr_consumer_advance(struct sr_consumer *c, uint64_t units)
{
    if (c->unreleased != c->heap[0].source)
        sr_consumer_release(c);
    c->unreleased = c->heap[0].source;
    sr_consumer_pass(c, units);
}

#endif
