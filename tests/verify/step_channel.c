/* The victim is a client that asks, or a batcher that scans, gathers, scatters or inherits. Every
 * request has two rows. With scenario->many, the channel has slots and restart, and not state. */
#include "stepper.h"

#include "channel/closing.h"

static const struct sr_place READER = {.reader = true};
static struct sr_client *client, *other;
static struct sr_call first, second, others;
static struct sr_batcher *batcher;
static struct work work;

static void serve(void)
{
    int status;
    while ((status = sr_batcher_wait(batcher, 0)) == SHM_RING_OK) {
        gather(batcher, &work);
        compute(&work);
        add_to_trail(work.requests.head, work.rows);
        scatter(batcher, &work);
    }
    CHECK(status == SHM_RING_TIMEOUT);
}

static void collect(struct sr_client *c, struct sr_call *call, char id)
{
    const char *reply;
    CHECK(sr_call_is_answered(c, call) && !sr_call_collect(c, call, &reply));
    check_reply(c->geometry, reply, letter(id), 2);
    sr_call_end(c, call, false);
}

static void new_segment(void) { segment = new_channel(2, 1, 2, !scenario->many); }

/* The victim, in lane 1, asks "ab", or "ab" and "cd" at once. The batcher sleeps, and does not
 * watch that lane. */

static int wait_for_batch(void) { return sr_batcher_wait(batcher, SR_NEVER); }

static void arrange_submit(void)
{
    new_segment();
    batcher = new_batcher(segment, 0, 0);
    other = new_client(segment);
}

static void prepare_submit(void) { client = new_client(segment); }

static void settle_submit(void) { start_sleeper(wait_for_batch); }

static void act_submit(void)
{
    stage_call(client, &first, letter('a'), 2);
    if (scenario->many)
        stage_call(client, &second, letter('c'), 2);
    sr_client_publish(client);
}

static bool judge_submit(bool killed)
{
    struct sr_place seat = {.index = 1};
    struct sr_lane_block *block = sr_segment_block(segment, seat.index);
    uint32_t asked = sr_open_slots(block);
    CHECK(!asked || asked == 1u + scenario->many);
    ask(other, &others, letter('o'), 2);
    join_sleeper();
    serve();
    collect(other, &others, 'o');
    client = (struct sr_client *)try_for_seat(sr_client_new);
    CHECK(killed == (client != NULL));
    check_seat(seat, SR_SEAT_ATTACHED, 1 + killed, killed);
    if (!killed)
        continue_victim();
    serve();
    bool arrived = asked || !killed;
    CHECK(!sr_open_slots(block));
    CHECK(!arrived         ? trail_is("op")
          : scenario->many ? trail_is("abcdop") || trail_is("opabcd")
                           : trail_is("abop") || trail_is("opab"));
    if (arrived)
        check_slot(segment, seat.index, 0, letter('a'), 2);
    if (killed) {
        ask(client, &first, letter('s'), 2);
        serve();
        collect(client, &first, 's');
    }
    return asked;
}

/* The victim is the batcher. "ab" is open, with its client asleep, and so is "op"; with many, "cd"
 * of the first client comes between them. */

static int wait_for_reply(void) { return await_answer(client, &first, SR_NEVER, NULL); }

static void arrange_batch(void)
{
    new_segment();
    client = new_client(segment);
    other = new_client(segment);
    ask(client, &first, letter('a'), 2);
    if (scenario->many)
        ask(client, &second, letter('c'), 2);
    ask(other, &others, letter('o'), 2);
}

static void prepare_gather(void) { batcher = new_batcher(segment, 0, 0); }

static void settle_batch(void) { start_sleeper(wait_for_reply); }

static void act_gather(void)
{
    CHECK(!wait_for_batch());
    gather(batcher, &work);
}

static void prepare_scatter(void)
{
    prepare_gather();
    act_gather();
    compute(&work);
}

static void act_scatter(void) { scatter(batcher, &work); }

/* Returns whether the first request had been answered. */
static bool judge_batch(bool killed, bool scatters)
{
    bool ours = sr_call_is_answered(client, &first), theirs = sr_call_is_answered(other, &others);
    if (ours)
        check_slot(segment, 0, 0, letter('a'), 2);
    if (theirs)
        check_slot(segment, 1, 0, letter('o'), 2);
    else
        CHECK(await_answer(other, &others, 0, NULL) ==
              (killed && !scenario->many ? SHM_RING_PEER_DIED : SHM_RING_TIMEOUT));
    if (!killed) {
        check_seat(READER, SR_SEAT_ATTACHED, 1, 0);
        continue_victim();
        if (scatters)
            join_sleeper();
        kill_victim();
    } else if (ours) {
        expire_sleep(); /* it may have died between the answer and the ring */
    }
    batcher = new_batcher(segment, 0, 0);
    check_seat(READER, SR_SEAT_ATTACHED, 2, 1);
    CHECK(!scenario->many || !sr_batcher_inherit(batcher));
    serve();
    CHECK(trail_is(theirs || (scatters && !killed) ? ""
                   : ours                          ? "op"
                   : scenario->many                ? "abcdop"
                                                   : "abop"));
    join_sleeper();
    collect(client, &first, 'a');
    if (scenario->many)
        collect(client, &second, 'c');
    collect(other, &others, 'o');
    return ours;
}

static bool judge_gather(bool killed)
{
    bool counted = atomic_load(&sr_segment_reader(segment, 0)->counters[SR_COUNT_BATCHES]);
    CHECK(!judge_batch(killed, false));
    return counted;
}

static bool judge_scatter(bool killed) { return judge_batch(killed, true); }

/* The victim is a successor, which begins to run "ab" alone. Only that may be blamed for its death.
 */

static void act_inherit(void)
{
    CHECK(!sr_batcher_inherit(batcher));
    act_gather();
    CHECK(work.rows == 2);
}

static bool judge_inherit(bool killed)
{
    const char *reply;
    bool began =
        ((struct sr_request_head *)sr_segment_lane(segment, 0))->progress == SR_RERUN_ALONE;
    if (!killed) {
        continue_victim();
        kill_victim();
    }
    bool blamed = began || !killed;
    batcher = new_batcher(segment, 0, 0);
    CHECK(sr_batcher_inherit(batcher) == blamed);
    serve();
    CHECK(trail_is(blamed ? "cdop" : "abcdop"));
    join_sleeper();
    CHECK(sr_call_collect(client, &first, &reply) ==
          (blamed ? SHM_RING_REMOTE_ERROR : SHM_RING_OK));
    collect(client, &second, 'c');
    collect(other, &others, 'o');
    return began;
}

/* The victim is a batcher that stops watching a quiet lane, whose client then asks. */

static _Atomic uint64_t *watched(void) { return sr_segment_reader(segment, 0)->watched; }

static void arrange_unwatch(void)
{
    new_segment();
    client = new_client(segment);
    atomic_store(watched(), 1);
}

static void act_unwatch(void) { CHECK(sr_batcher_wait(batcher, 0) <= SHM_RING_TIMEOUT); }

static bool judge_unwatch(bool killed)
{
    bool cleared = !atomic_load(watched());
    ask(client, &first, letter('a'), 2);
    if (!killed) {
        continue_victim();
        bool still_watched = atomic_load(watched());
        CHECK(still_watched);
        kill_victim();
    }
    batcher = new_batcher(segment, 0, 0);
    serve();
    collect(client, &first, 'a');
    return cleared;
}

/* The victim has "ab" and "cd" open, and withdraws "ab". */

static void arrange_one_client(void)
{
    segment = new_channel(1, 1, 2, false);
    batcher = new_batcher(segment, 0, 0);
}

static void prepare_withdraw(void)
{
    client = new_client(segment);
    ask(client, &first, letter('a'), 2);
    ask(client, &second, letter('c'), 2);
}

static void act_withdraw(void) { sr_call_end(client, &first, false); }

/* Whatever the victim has left in the first slot's bit, the seat's next holder is answered. */
static void check_next_holder(bool killed)
{
    if (!killed)
        kill_victim();
    client = new_client(segment);
    ask(client, &first, letter('s'), 2);
    serve();
    collect(client, &first, 's');
}

static bool judge_withdraw(bool killed)
{
    bool withdrawn = atomic_load(sr_segment_block(segment, 0)->withdrawn);
    serve();
    CHECK(trail_is(withdrawn ? "cd" : "abcd"));
    if (!killed)
        continue_victim();
    check_next_holder(killed);
    return withdrawn;
}

/* The victim's "ab" was withdrawn and passed over, and it asks "ef" in the same slot. */

static void prepare_renew(void)
{
    prepare_withdraw();
    act_withdraw();
}

static void act_renew(void) { ask(client, &first, letter('e'), 2); }

static bool judge_renew(bool killed)
{
    bool asked = sr_open_slots(sr_segment_block(segment, 0));
    serve();
    if (!killed)
        continue_victim();
    serve();
    bool watched = atomic_load(sr_segment_reader(segment, 0)->watched);
    CHECK(trail_is((asked && watched) || !killed ? "cdef" : "cd"));
    check_next_holder(killed);
    return asked;
}

static void settle_renew(void)
{
    serve();
    CHECK(trail_is("cd"));
}

/* The victim is a batcher that passes over the withdrawn "ab". No successor runs it either. */

static void arrange_pass_over(void)
{
    arrange_batch();
    sr_call_end(client, &first, false);
}

static bool judge_pass_over(bool killed)
{
    bool passed_over = !(sr_client_open(client, 0) & 1);
    if (!killed) {
        continue_victim();
        kill_victim();
    }
    batcher = new_batcher(segment, 0, 0);
    CHECK(!sr_batcher_inherit(batcher));
    serve();
    CHECK(trail_is("cdop") && !sr_client_open(client, 0));
    collect(client, &second, 'c');
    collect(other, &others, 'o');
    return passed_over;
}

/* The victim has room for one request, and moves "cd" into it while the channel closes. */

static void prepare_backlog(void)
{
    client = new_client(segment);
    client->room.grow_after = SR_NEVER;
    ask(client, &first, letter('a'), 2);
    ask(client, &second, letter('c'), 2);
}

static void settle_backlog(void)
{
    serve();
    CHECK(trail_is("ab"));
    sr_channel_begin_closing(segment);
}

static void act_backlog(void) { sr_client_publish(client); }

static bool judge_backlog(bool killed)
{
    bool asked = sr_open_slots(sr_segment_block(segment, 0));
    CHECK(sr_channel_is_drained(segment) == (killed && !asked));
    if (!killed)
        continue_victim();
    serve();
    CHECK(trail_is(asked || !killed ? "abcd" : "ab") && sr_channel_is_drained(segment));
    return asked;
}

/* The victim begins a call while the creator finishes the channel and empties its lanes. */

static void act_begin(void)
{
    struct sr_request_head head = {.rows = 1};
    notes->received.id = sr_call_begin(client, &first, head, 0) ? 0 : 1;
}

static bool judge_begin(bool killed)
{
    char *lane = sr_segment_lane(segment, 0);
    bool in_use = atomic_load(&sr_segment_block(segment, 0)->in_use);
    *lane = 1;
    sr_stream_finish(segment);
    sr_channel_free_memory(segment);
    bool emptied = !*lane;
    CHECK(emptied == (killed || !in_use));
    if (!killed) {
        continue_victim();
        bool began = notes->received.id;
        CHECK(began != !*lane && !(began && emptied));
    }
    return in_use;
}

#define SUBMIT arrange_submit, prepare_submit, settle_submit, act_submit, judge_submit
#define GATHER arrange_batch, prepare_gather, settle_batch, act_gather, judge_gather
#define SCATTER arrange_batch, prepare_scatter, settle_batch, act_scatter, judge_scatter

const struct scenario channel_scenarios[] = {
    {"channel: submit with state, batcher asleep", SUBMIT, .many = false},
    {"channel: submit a burst, batcher asleep", SUBMIT, .many = true},
    {"channel: gather two requests with state", GATHER, .many = false},
    {"channel: scatter two replies, a client asleep", SCATTER, .many = false},
    {"channel: scatter to several slots", SCATTER, .many = true},
    {"channel: inherit, and gather one alone", arrange_batch, prepare_gather, settle_batch,
     act_inherit, judge_inherit, .many = true},
    {"channel: unwatch a quiet lane", arrange_unwatch, prepare_gather, NULL, act_unwatch,
     judge_unwatch, .many = true},
    {"channel: withdraw a request", arrange_one_client, prepare_withdraw, NULL, act_withdraw,
     judge_withdraw, .many = true},
    {"channel: ask again in a withdrawn slot", arrange_one_client, prepare_renew, settle_renew,
     act_renew, judge_renew, .many = true},
    {"channel: pass over a withdrawn request", arrange_pass_over, prepare_gather, NULL, act_gather,
     judge_pass_over, .many = true},
    {"channel: send a backlog while it closes", arrange_one_client, prepare_backlog, settle_backlog,
     act_backlog, judge_backlog, .many = true},
    {"channel: begin a call while it is emptied", arrange_one_client, prepare_submit, NULL,
     act_begin, judge_begin, .many = true},
    {0},
};
