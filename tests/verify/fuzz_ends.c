/* Every kind of endpoint, used as its header says; a channel's are in fuzz_calls.c. Private buffers
 * have their exact sizes, so that ASan sees an overrun, and whatever the core hands out must lie
 * within its own lane. */
#include "fuzz.h"

enum { WRITERS = 3 };

struct tally tally;
static const struct sr_segment *segment;
static const struct sr_geometry *g;
bool damaged;

/* Says whether the call succeeded. Rubbish may also look like a stream's end, or like an error. */
bool ok(int status)
{
    bool allowed = status == SHM_RING_OK || status == SHM_RING_TIMEOUT ||
                   status == SHM_RING_CLOSED || status == SHM_RING_PEER_DIED ||
                   status == SHM_RING_REMOTE_ERROR || (damaged && status == SHM_RING_SEGMENT_ERROR);
    CHECK(allowed);
    tally.refusals += status == SHM_RING_SEGMENT_ERROR;
    return !status;
}

void check_in_lane(uint32_t index, const char *data, uint64_t size)
{
    uint64_t room = g->lane_bytes * (g->framed ? 2 : 1);
    uint64_t offset = (uintptr_t)data - (uintptr_t)sr_segment_lane(segment, index);
    bool in_lane = index < g->plan.lanes && offset <= room && size <= room - offset;
    CHECK(in_lane);
}

static char **new_columns(enum sr_side side, uint64_t rows)
{
    const struct sr_record *record = &g->records[side];
    char **columns = calloc(record->count + 1, sizeof *columns);
    for (uint32_t i = 0; i < record->count; i++)
        columns[i] = calloc(rows, record->spans[i].size);
    return columns;
}

static void free_columns(enum sr_side side, char **columns)
{
    for (uint32_t i = 0; i < g->records[side].count; i++)
        free(columns[i]);
    free(columns);
}

static void write_records(enum sr_side side, uint32_t lane, char *at, uint64_t rows)
{
    char **columns = new_columns(side, rows);
    check_in_lane(lane, at, rows * g->records[side].size);
    sr_record_pack(&g->records[side], at, columns, 0, rows);
    free_columns(side, columns);
}

static void read_records(enum sr_side side, uint32_t lane, const char *at, uint64_t rows)
{
    char **columns = new_columns(side, rows);
    check_in_lane(lane, at, rows * g->records[side].size);
    sr_record_unpack(&g->records[side], at, columns, 0, rows);
    free_columns(side, columns);
}

static void produce(struct sr_producer *p)
{
    uint32_t lane = p->endpoint.place.index;
    uint64_t size = draw(2) ? draw(sr_min(g->plan.capacity, 40) + 1) : g->plan.capacity, units = 1;
    CHECK(!g->framed || !sr_producer_measure(p, size, &units));
    if (!sr_producer_has_room(p, units) && !ok(sr_producer_wait(p, units, 0)))
        return;
    if (g->framed) {
        char *payload = sr_producer_frame(p, size);
        check_in_lane(lane, payload, size);
        memset(payload, (int)draw(3), size);
    } else {
        units = sr_min(1 + draw(4), sr_producer_run(p));
        write_records(SR_REQUEST, lane, sr_producer_slot(p), units);
    }
    sr_producer_stage(p, units);
    (draw(10) ? sr_producer_commit : sr_producer_unstage)(p);
}

static void consume(struct sr_consumer *c)
{
    struct sr_message message;
    c->expect = draw(3);
    if (!sr_consumer_has_message(c) && !ok(sr_consumer_wait(c, 0)))
        return;
    if ((!draw(6) && !ok(sr_consumer_skip_to_latest(c))) || !ok(sr_consumer_head(c, &message)))
        return;
    uint32_t lane = (uint32_t)(c->heap[0].source - c->sources);
    CHECK(sr_consumer_backlog(c) <= g->plan.lanes * g->limit);
    if (g->framed) {
        check_in_lane(lane, message.data, message.size);
        char *copy = malloc(message.size + 1);
        free(memcpy(copy, message.data, message.size));
    } else {
        message.units = sr_consumer_run(c, 1 + draw(20));
        read_records(SR_REQUEST, lane, message.data, message.units);
    }
    sr_consumer_advance(c, message.units);
    sr_consumer_release(c);
    tally.deliveries += damaged;
}

static int take_seat(bool reader, struct sr_endpoint **endpoint)
{
    if (g->plan.kind != SR_CHANNEL)
        return (reader ? sr_consumer_new : sr_producer_new)(segment, endpoint);
    if (!reader)
        return sr_client_new(segment, endpoint);
    struct sr_batcher_settings settings = {g->max_rows + draw(4), 0, draw(2)};
    int status = sr_batcher_new(segment, (uint32_t)draw(g->plan.readers), settings, endpoint);
    if (!status && draw(2))
        sr_batcher_inherit((struct sr_batcher *)*endpoint);
    return status;
}

static void use(bool reader, struct sr_endpoint **endpoint)
{
    if (!*endpoint && !ok(take_seat(reader, endpoint)))
        return;
    if (!draw(20)) {
        sr_endpoint_leave(*endpoint, draw(2));
        end_calls(*endpoint);
        sr_endpoint_free(*endpoint);
        *endpoint = NULL;
    } else if (g->plan.kind == SR_CHANNEL) {
        reader ? answer((void *)*endpoint) : call((void *)*endpoint);
    } else {
        reader ? consume((void *)*endpoint) : produce((void *)*endpoint);
    }
}

void exercise(const struct sr_segment *of, unsigned calls, bool is_damaged)
{
    struct sr_endpoint *reader = NULL, *writers[WRITERS] = {0};
    segment = of;
    g = &segment->geometry;
    damaged = is_damaged;
    tally.calls += damaged ? calls : 0;
    while (calls--) {
        if (damaged && !draw(16))
            scribble(segment);
        if (draw(5) < 2)
            use(true, &reader);
        else
            use(false, &writers[draw(sr_min(g->plan.lanes, WRITERS))]);
    }
    if (damaged)
        sr_stream_finish(segment);
    if (reader)
        sr_endpoint_free(reader);
    for (int i = 0; i < WRITERS; i++)
        if (writers[i]) {
            end_calls(writers[i]);
            sr_endpoint_free(writers[i]);
        }
}
