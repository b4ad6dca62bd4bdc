/* The victim puts into a queue, gets from it, or calls task_done. The referee does all three. */
#include "queue_harness.h"
#include "stepper.h"

/* Gaps. Two items of one size fit its first chunk. That of a large one is sealed when it drains. */
enum { SMALL = 1500, LARGE = 40000 };

static struct sr_queue *own, *rival, *reader; /* the first is the victim's */
static uint64_t gap, puts_before;

static void make_queue(uint64_t maxsize, uint64_t item_gap)
{
    own = new_queue(maxsize);
    rival = new_handle(own);
    reader = new_handle(own);
    gap = item_gap;
}

static void put_all(struct sr_queue *q, const char *letters)
{
    for (; *letters; letters++)
        CHECK(!try_put(q, letter(*letters), gap));
}

static void get_all(void)
{
    for (struct message m; get_whole(reader, &m);)
        add_to_trail(&m, 1);
    CHECK(sr_queue_size(reader) == 0);
}

static void check_trail(const char *format, const char *first, const char *second)
{
    char expected[32];
    snprintf(expected, sizeof expected, format, first, second);
    bool each_once_in_order = trail_is(expected);
    CHECK(each_once_in_order);
}

static int wait_for_item(void) { return await_event(reader, SR_QUEUE_ITEM); }

static int wait_for_room(void) { return await_event(rival, SR_QUEUE_ROOM); }

static int wait_until_done(void) { return await_event(reader, SR_QUEUE_DONE); }

static void do_nothing(void) {}

/* The victim puts "a". Before that, it has put "xy" if `many`, which fills its chunk. */

static void arrange_small(void) { make_queue(0, SMALL); }

static void arrange_large(void) { make_queue(0, LARGE); }

/* The victim takes over a lane with two chunks. */
static void arrange_heir(void)
{
    make_queue(0, SMALL);
    struct sr_queue *predecessor = new_handle(own);
    put_all(predecessor, "xyz");
    put_all(rival, "e");
    sr_queue_free(predecessor);
}

static void prepare_put(void) { put_all(own, scenario->many ? "xy" : "x"); }

static void settle_put(void)
{
    if (!scenario->inherited)
        put_all(rival, "e");
    if (scenario->asleep) {
        get_all();
        start_sleeper(wait_for_item);
    }
    puts_before = sr_queue_puts(reader);
}

static void act_put(void) { notes->received.id = !try_put(own, letter('a'), gap); }

static bool judge_put(bool killed)
{
    bool committed = sr_queue_puts(reader) > puts_before;
    put_all(rival, "o");
    join_sleeper();
    get_all();
    if (killed) {
        put_all(new_handle(reader), "s");
        CHECK(sr_segment_lanes_used(&reader->segment) == 2); /* it has the victim's lane */
    } else {
        continue_victim();
        CHECK(notes->received.id);
    }
    get_all();
    char format[16];
    snprintf(format, sizeof format, "%se%%so%%s",
             scenario->inherited ? "xyz"
             : scenario->many    ? "xy"
                                 : "x");
    check_trail(format, committed ? "a" : "", killed ? "s" : committed ? "" : "a");
    return committed;
}

/* The victim and the rival want the one place. */

static void arrange_one_place(void) { make_queue(1, SMALL); }

static void settle_one_place(void)
{
    get_all();
    put_all(rival, "e");
    get_all();
}

static bool judge_one_place(bool killed)
{
    bool committed = sr_queue_size(reader);
    CHECK(try_put(rival, letter('o'), gap) == (committed ? SHM_RING_TIMEOUT : SHM_RING_OK));
    if (!killed)
        continue_victim();
    bool within_maxsize = sr_queue_size(reader) == 1 && (killed || notes->received.id == committed);
    CHECK(within_maxsize);
    get_all();
    put_all(killed ? new_handle(reader) : rival, "s");
    get_all();
    check_trail("xe%s%s", committed ? "a" : "o", "s");
    return committed;
}

/* The victim gets "a". It has had "xy" before if `many`, so that "a" is in the next chunk. */

static void arrange_get(void)
{
    make_queue(scenario->asleep, SMALL);
    put_all(rival, scenario->many ? "xya" : "a");
}

static void arrange_get_large(void)
{
    make_queue(0, LARGE);
    put_all(rival, "a");
}

static void prepare_get(void)
{
    struct sr_queue_item item;
    CHECK(!sr_queue_peek(own, &item));
    for (int i = 0; scenario->many && i < 2; i++)
        CHECK(get_whole(own, &notes->received));
}

static void settle_get(void)
{
    if (scenario->asleep)
        start_sleeper(wait_for_room);
}

static void act_get(void) { get_whole(own, &notes->received); }

static bool judge_get(bool killed)
{
    bool taken = sr_queue_size(reader) == 0;
    get_all();
    if (taken && scenario->asleep)
        expire_sleep(); /* the victim may not have rung */
    join_sleeper();
    /* Enough to overwrite whatever the victim was reading, and then to outgrow its chunk. */
    for (const char *next = "bcd"; *next; next++) {
        put_all(rival, (char[]){*next, 0});
        get_all();
    }
    put_all(rival, scenario->asleep ? "e" : "efghij");
    if (!killed) {
        continue_victim();
        CHECK(notes->received.id == (taken ? 'a' : 'e'));
    }
    get_all();
    check_trail(scenario->asleep ? "%sbcd%s" : "%sbcd%sfghij", taken ? "" : "a",
                taken || killed ? "e" : "");
    return taken;
}

/* A loser that finds nothing left must not have disturbed the lane. */
static bool judge_last_item(bool killed)
{
    bool taken = sr_queue_size(reader) == 0;
    get_all();
    if (!killed) {
        continue_victim();
        CHECK(notes->received.id == (taken ? 'a' : 0));
    }
    bool undisturbed = atomic_load(&rival->putter.view.chunk->read) <= rival->putter.written;
    CHECK(undisturbed);
    put_all(rival, "b");
    get_all();
    check_trail("%s%s", taken ? "" : "a", "b");
    return taken;
}

/* The victim finishes the one task, for which a joiner sleeps. */

static void arrange_done(void)
{
    make_queue(0, SMALL);
    put_all(rival, "a");
}

static void settle_done(void) { start_sleeper(wait_until_done); }

static void act_done(void) { notes->received.id = sr_queue_task_done(own); }

static bool judge_done(bool killed)
{
    bool counted = !sr_queue_task_done(rival);
    if (!killed) {
        continue_victim();
        CHECK(notes->received.id == counted);
    } else if (counted) {
        expire_sleep();
    }
    join_sleeper();
    put_all(rival, "b");
    start_sleeper(wait_until_done);
    CHECK(sr_queue_task_done(rival) && !sr_queue_task_done(rival));
    join_sleeper();
    return counted;
}

#define PUT prepare_put, settle_put, act_put, judge_put
#define GET prepare_get, settle_get, act_get, judge_get

const struct scenario queue_scenarios[] = {
    {"queue: put, a getter asleep", arrange_small, PUT, .asleep = true},
    {"queue: put, and spill into a new chunk", arrange_small, PUT, .many = true},
    {"queue: put, after its chunk was sealed", arrange_large, PUT, .asleep = true},
    {"queue: put, first in a predecessor's lane", arrange_heir, do_nothing, settle_put, act_put,
     judge_put, .inherited = true},
    {"queue: put, with a rival for maxsize=1", arrange_one_place, prepare_put, settle_one_place,
     act_put, judge_one_place, .lanes = 2},
    {"queue: get, with a rival", arrange_get, GET, .lanes = 1},
    {"queue: get, the last item", arrange_get, prepare_get, NULL, act_get, judge_last_item,
     .lanes = 1},
    {"queue: get, a putter asleep", arrange_get, GET, .asleep = true},
    {"queue: get, and free a chunk", arrange_get, GET, .many = true},
    {"queue: get, and seal a chunk", arrange_get_large, GET, .lanes = 1},
    {"queue: task_done, a joiner asleep", arrange_done, do_nothing, settle_done, act_done,
     judge_done, .lanes = 1},
    {0},
};
