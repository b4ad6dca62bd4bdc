/* The victim is a client or a batcher, and the request and the reply are objects that no slot has
 * room for; see channel/overflow.h. An object is one letter many times, and so is its reply. */
#include "stepper.h"

enum { SLOT_ROOM = 16, OBJECT_BYTES = 64 };

static struct sr_client *client;
static struct sr_call call;
static struct sr_batcher *batcher;
static struct sr_batch batch;
static blkcnt_t blocks_when_empty;

static void new_segment(void)
{
    struct sr_field object = {"", 'u', 1, .ragged = SR_RAGGED_OBJECT, .max = SLOT_ROOM};
    struct sr_plan plan = {
        .kind = SR_CHANNEL, .lanes = 1, .readers = 1, .restartable = true, .fields = {1, 1}};
    segment = new_nameless_segment(plan, (struct sr_field[]){object, object});
    blocks_when_empty = blocks();
}

static void write_size(char *payload)
{
    memcpy(payload, &(uint64_t){OBJECT_BYTES}, SR_OBJECT_HEAD);
}

static char read_object(const char *object)
{
    bool whole = object[0] && !memcmp(object, object + 1, OBJECT_BYTES - 1);
    CHECK(whole);
    return object[0];
}

static void queue_object(char id)
{
    struct sr_request_head head = {.rows = 1};
    CHECK(!sr_call_begin(client, &call, head, SR_OBJECT_HEAD + OBJECT_BYTES));
    write_size(call.request);
    memset(call.request + SR_OBJECT_HEAD, id, OBJECT_BYTES);
    sr_call_send(client, &call);
}

static void send_object(char id)
{
    queue_object(id);
    sr_client_publish(client);
}

static void collect_object(char id)
{
    const char *reply;
    CHECK(sr_call_is_answered(client, &call) && !sr_call_collect(client, &call, &reply));
    CHECK(sr_object_size(reply) == OBJECT_BYTES && read_object(reply + SR_OBJECT_HEAD) == id);
    sr_call_end(client, &call, false);
}

/* The batch that is due has one request. */
static char gather_object(void)
{
    char *base;
    batch = (struct sr_batch){0};
    sr_batcher_choose(batcher, &batch);
    sr_batcher_gather(batcher, &batch, (char *[]){NULL});
    struct sr_request *request = batch.members.first;
    CHECK(sr_object_size(request->slot + segment->geometry.request_at) == OBJECT_BYTES);
    struct sr_area area = sr_batcher_area(batcher, request, SR_REQUEST);
    CHECK(!sr_overflow_map_to_read(area, OBJECT_BYTES, &base));
    char id = read_object(base);
    sr_os_unmap(base, OBJECT_BYTES);
    return id;
}

static void scatter_object(char id)
{
    char *base;
    struct sr_request *request = batch.members.first;
    struct sr_area area = sr_batcher_area(batcher, request, SR_REPLY);
    CHECK(!sr_overflow_map_to_write(area, OBJECT_BYTES, &base));
    write_size(request->slot + segment->geometry.reply_at);
    memset(base, id, OBJECT_BYTES);
    sr_os_unmap(base, OBJECT_BYTES);
    sr_batcher_scatter(batcher, &batch, NULL, 0);
}

/* Before each scan it looks for what clients have left behind, as it would now and then. */
static void serve(void)
{
    for (;;) {
        batcher->tidied_at = 0;
        if (sr_batcher_wait(batcher, 0) == SHM_RING_TIMEOUT)
            return;
        struct message request = letter(gather_object());
        add_to_trail(&request, 1);
        scatter_object((char)request.id);
    }
}

/* The victim sends "a" in a lane that the batcher has stopped watching. With scenario->inherited,
 * another client takes its seat before the batcher looks. */

static void arrange_client(void)
{
    new_segment();
    batcher = new_batcher(segment, 0, 0);
}

static void prepare_client(void)
{
    client = new_client(segment);
    queue_object('a');
}

static void act_send(void) { sr_client_publish(client); }

static bool judge_send(bool killed)
{
    bool asked = sr_open_slots(sr_segment_block(segment, 0));
    if (!killed) {
        serve();
        continue_victim();
        kill_victim();
    }
    if (scenario->inherited)
        client = new_client(segment);
    serve();
    CHECK(trail_is(asked || !killed ? "a" : ""));
    if (scenario->inherited) {
        send_object('s');
        serve();
        collect_object('s');
    }
    CHECK(blocks() == blocks_when_empty);
    return asked;
}

/* The victim is a batcher that replies to "a". With scenario->failed, that has been withdrawn since
 * its batch left, and its client does nothing more. */

static void arrange_reply(void)
{
    new_segment();
    client = new_client(segment);
    send_object('a');
}

static void prepare_reply(void)
{
    batcher = new_batcher(segment, 0, 0);
    CHECK(!sr_batcher_wait(batcher, 0) && gather_object() == 'a');
}

static void settle_reply(void)
{
    if (scenario->failed)
        sr_call_end(client, &call, false);
}

static void act_reply(void) { scatter_object('a'); }

static bool judge_reply(bool killed)
{
    bool answered = !sr_client_open(client, 0), is_wanted = !scenario->failed;
    if (answered) { /* the victim must not touch the slot's next request as it goes on */
        if (is_wanted)
            collect_object('a');
        CHECK(blocks() == blocks_when_empty);
        send_object('b');
    }
    if (!killed) {
        continue_victim();
        kill_victim();
    }
    batcher = new_batcher(segment, 0, 0);
    CHECK(!sr_batcher_inherit(batcher));
    serve();
    CHECK(trail_is(answered ? "b" : killed && is_wanted ? "a" : ""));
    if (answered || is_wanted)
        collect_object(answered ? 'b' : 'a');
    CHECK(blocks() == blocks_when_empty);
    return answered;
}

#define SEND arrange_client, prepare_client, serve, act_send, judge_send
#define REPLY arrange_reply, prepare_reply, settle_reply, act_reply, judge_reply

const struct scenario overflow_scenarios[] = {
    {"overflow: send an object", SEND, .inherited = false},
    {"overflow: send an object, and lose the seat", SEND, .inherited = true},
    {"overflow: reply with an object", REPLY, .failed = false},
    {"overflow: reply to a withdrawn request", REPLY, .failed = true},
    {0},
};
