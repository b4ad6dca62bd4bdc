/* The victim puts, gets, or waits for a message. */
#include "stepper.h"

static const struct sr_place READER = {.reader = true};
static struct sr_producer *producer, *other;
static struct sr_consumer *consumer;

/* Room for exactly `messages` in each lane. */
static void make_ring(uint64_t messages)
{
    uint64_t bytes = (messages * sr_frame_units(RECORD_BYTES) - 1) * sizeof(struct sr_frame);
    segment =
        new_ring(scenario->kind, scenario->lanes, scenario->kind == SR_BYTES ? bytes : messages);
}

static int wait_for_message(void) { return sr_consumer_wait(consumer, SR_NEVER); }

/* The victim puts "a", or "abc" at once, after another producer's "e" if the consumer is awake. */

static void arrange_put(void)
{
    make_ring(4);
    consumer = new_consumer(segment);
    if (scenario->lanes > 1)
        other = new_producer(segment);
}

static void prepare_put(void) { producer = new_producer(segment); }

static void settle_put(void)
{
    if (scenario->asleep)
        start_sleeper(wait_for_message);
    else
        put(other, letter('e'), 1);
}

static void act_put(void) { put(producer, letter('a'), scenario->many ? 3 : 1); }

static bool judge_put(bool killed)
{
    struct sr_place seat = {.index = scenario->lanes - 1};
    bool committed =
        atomic_load(&sr_segment_block(segment, seat.index)->written) != segment->geometry.units - 1;
    if (other) {
        put(other, letter('o'), 1);
        join_sleeper();
        drain(consumer);
    }
    if (killed) {
        producer = new_producer(segment);
        check_seat(seat, SR_SEAT_ATTACHED, 2, 1);
        put(producer, letter('s'), 1);
    } else {
        CHECK(!try_for_seat(sr_producer_new));
        check_seat(seat, SR_SEAT_ATTACHED, 1, 0);
        continue_victim();
    }
    join_sleeper();
    drain(consumer);

    char expected[16];
    const char *own = scenario->many ? "abc" : "a";
    snprintf(expected, sizeof expected, "%s%s%s%s", scenario->asleep ? "" : "e",
             committed ? own : "", other ? "o" : "",
             killed      ? "s"
             : committed ? ""
                         : own);
    CHECK(trail_is(expected));

    if (other)
        sr_endpoint_free(&other->endpoint);
    if (killed) {
        sr_endpoint_free(&producer->endpoint);
        CHECK(sr_consumer_wait(consumer, 0) == SHM_RING_PEER_DIED);
    }
    CHECK(sr_consumer_wait(consumer, 0) == SHM_RING_TIMEOUT);
    return committed;
}

/* The victim gets "a" from a full lane, whose producer sleeps until there is room. */

static int wait_for_room(void)
{
    return sr_producer_wait(producer, producer->geometry->limit / 2, SR_NEVER);
}

static void arrange_get(void)
{
    make_ring(2);
    producer = new_producer(segment);
    other = scenario->lanes > 1 ? new_producer(segment) : NULL;
    put(producer, letter('a'), 1);
    if (other)
        put(other, letter('o'), 1);
    put(producer, letter('b'), 1);
}

static void prepare_get(void) { consumer = new_consumer(segment); }

static void settle_get(void) { start_sleeper(wait_for_room); }

static void act_get(void) { get(consumer, &notes->received, 1); }

static bool judge_get(bool killed)
{
    bool released = atomic_load(&producer->lane.block->read) != segment->geometry.units - 1;
    CHECK(!released || notes->received.id == 'a');
    if (other) {
        put(other, letter('p'), 1);
        int status = sr_producer_wait(other, other->geometry->limit, 0);
        CHECK(status == (killed ? SHM_RING_PEER_DIED : SHM_RING_TIMEOUT));
    }
    if (!killed) {
        CHECK(!try_for_seat(sr_consumer_new));
        check_seat(READER, SR_SEAT_ATTACHED, 1, 0);
        continue_victim();
        CHECK(notes->received.id == 'a');
        join_sleeper();
        kill_victim();
    }
    consumer = new_consumer(segment);
    check_seat(READER, SR_SEAT_ATTACHED, 2, 1);
    drain(consumer);
    join_sleeper();
    put(producer, letter('c'), 1);
    drain(consumer);
    const char *all = other ? "aobpc" : "abc";
    CHECK(trail_is(killed && !released ? all : all + 1));
    return released;
}

/* The victim waits on an empty ring. Meanwhile "a" is put, and then "b" in the last lane. */

static void arrange_wait(void)
{
    make_ring(2);
    producer = new_producer(segment);
    other = new_producer(segment);
}

static void act_wait(void)
{
    if (wait_for_message() == SHM_RING_OK)
        get(consumer, &notes->received, 1);
}

static bool judge_wait(bool killed)
{
    bool announced = atomic_load(&sr_seat_at(segment, READER)->sleep);
    if (killed) {
        /* The producer rings for the dead consumer's sleep, and must ring for its successor's too.
         */
        put(producer, letter('e'), 1);
        consumer = new_consumer(segment);
        drain(consumer);
        start_sleeper(wait_for_message);
    }
    put(producer, letter('a'), 1);
    join_sleeper();
    put(other, letter('b'), 1);
    if (!killed) {
        check_seat(READER, SR_SEAT_ATTACHED, 1, 0);
        notes->sleep_for_real = true;
        continue_victim();
        add_to_trail(&notes->received, notes->received.id != 0);
        kill_victim();
        consumer = new_consumer(segment);
    }
    drain(consumer);
    bool in_order = trail_is(killed ? "eab" : "ab");
    CHECK(in_order);
    check_seat(READER, SR_SEAT_ATTACHED, 2, 1);
    return announced;
}

/* The victim puts or gets "a" as an object that is larger than the lane; see ring/spill.h. */

enum { SPILLED_BYTES = 8000 }; /* two pages, and each is written to */
static blkcnt_t blocks_when_empty;

static void put_spilled(char id)
{
    char *base;
    uint64_t units = sr_spill_units(&segment->geometry);
    CHECK(sr_producer_has_room(producer, units));
    CHECK(!sr_spill_map_to_write(segment, 0, SPILLED_BYTES, &base));
    base[0] = base[SPILLED_BYTES - 1] = id;
    sr_os_unmap(base, SPILLED_BYTES);
    sr_producer_frame(producer, SR_FRAME_SPILLED | SPILLED_BYTES);
    sr_producer_stage(producer, units);
    sr_producer_commit(producer);
}

/* Notes the object's id, unless there is none or a predecessor took it. */
static void get_spilled(uint64_t *id)
{
    struct sr_message message;
    char *base;
    if (!sr_consumer_has_message(consumer))
        return;
    CHECK(!sr_consumer_head(consumer, &message) && message.is_spilled);
    if (message.spilled) {
        CHECK(!sr_spill_map_to_read(segment, 0, message.spilled, &base));
        CHECK(base[0] && base[0] == base[SPILLED_BYTES - 1]);
        *id = (uint64_t)base[0];
        sr_os_unmap(base, message.spilled);
    }
    sr_consumer_free_spilled(consumer);
    sr_consumer_advance(consumer, message.units);
    sr_consumer_release(consumer);
}

static void arrange_spilled_put(void)
{
    segment = new_ring(SR_OBJECTS, 1, 64);
    consumer = new_consumer(segment);
    blocks_when_empty = blocks();
}

static void act_spilled_put(void) { put_spilled('a'); }

static bool judge_spilled_put(bool killed)
{
    uint64_t id = 0;
    get_spilled(&id);
    bool committed = id == 'a';
    if (killed) {
        sr_seat_probe(segment, (struct sr_place){0});
        CHECK(sr_consumer_wait(consumer, 0) == SHM_RING_PEER_DIED);
    } else {
        continue_victim();
        get_spilled(&id);
        CHECK(id == 'a');
    }
    CHECK(blocks() == blocks_when_empty);
    return committed;
}

static void arrange_spilled_get(void)
{
    segment = new_ring(SR_OBJECTS, 1, 64);
    producer = new_producer(segment);
    blocks_when_empty = blocks();
    put_spilled('a');
}

static void act_spilled_get(void) { get_spilled(&notes->received.id); }

static bool judge_spilled_get(bool killed)
{
    bool released = sr_producer_has_room(producer, producer->geometry->limit);
    if (released)
        put_spilled('b'); /* which the victim must not free as it goes on */
    if (!killed) {
        continue_victim();
        kill_victim();
    }
    uint64_t id = 0;
    consumer = new_consumer(segment);
    get_spilled(&id);
    CHECK(released ? id == 'b' : id == 'a' || notes->received.id == 'a');
    CHECK(blocks() == blocks_when_empty);
    return released;
}

#define PUT arrange_put, prepare_put, settle_put, act_put, judge_put
#define GET arrange_get, prepare_get, settle_get, act_get, judge_get
#define WAIT arrange_wait, prepare_get, NULL, act_wait, judge_wait

const struct scenario ring_scenarios[] = {
    {"put a record, SPSC, consumer asleep", PUT, .kind = SR_RECORDS, .lanes = 1, .asleep = true},
    {"put bytes, SPSC, consumer asleep", PUT, .kind = SR_BYTES, .lanes = 1, .asleep = true},
    {"put a record, MPSC, consumer asleep", PUT, .kind = SR_RECORDS, .lanes = 2, .asleep = true},
    {"put bytes, MPSC, consumer asleep", PUT, .kind = SR_BYTES, .lanes = 2, .asleep = true},
    {"put three records, MPSC, behind another's", PUT, .kind = SR_RECORDS, .lanes = 2,
     .many = true},
    {"put three messages, MPSC, behind another's", PUT, .kind = SR_BYTES, .lanes = 2, .many = true},
    {"get a record, SPSC, producer asleep", GET, .kind = SR_RECORDS, .lanes = 1},
    {"get a record, MPSC, producer asleep", GET, .kind = SR_RECORDS, .lanes = 2},
    {"get bytes, MPSC, producer asleep", GET, .kind = SR_BYTES, .lanes = 2},
    {"wait and sleep while two puts arrive", WAIT, .kind = SR_RECORDS, .lanes = 2},
    {"put a spilled object", arrange_spilled_put, prepare_put, NULL, act_spilled_put,
     judge_spilled_put, .kind = SR_OBJECTS, .lanes = 1},
    {"get a spilled object", arrange_spilled_get, prepare_get, NULL, act_spilled_get,
     judge_spilled_get, .kind = SR_OBJECTS, .lanes = 1},
    {0},
};
