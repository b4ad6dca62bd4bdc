#include "harness.h"

#include <signal.h>
#include <unistd.h>

void fail(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: failed: %s (last error: %s)\n", file, line, what, sr_error_text());
    abort();
}

static void report_hang(int number)
{
    static const char text[] = "failed: a hang or a lost wake\n";
    if (write(STDERR_FILENO, text, sizeof text - 1) < 0)
        _exit(number);
    abort();
}

void watchdog(void)
{
    const char *seconds = getenv("HANG_SECONDS");
    signal(SIGALRM, report_hang);
    alarm(seconds ? (unsigned)atoi(seconds) : 60);
}

enum { FILLER_WORDS = 3 };

static uint64_t mix(uint64_t x)
{
    x *= UINT64_C(0x9e3779b97f4a7c15);
    return x ^ x >> 29;
}

uint64_t random_below(uint64_t *state, uint64_t bound) { return mix(mix(mix(++*state))) % bound; }

static uint64_t filler(struct message m, unsigned word) { return mix(m.id + word) ^ m.note; }

static void write_row(struct table *table, unsigned row, struct message m)
{
    table->head[row] = m;
    for (unsigned word = 0; word < COUNT(table->filler[row]); word++)
        table->filler[row][word] = filler(m, word);
}

static struct message read_row(const struct table *table, unsigned row)
{
    struct message m = table->head[row];
    bool whole = m.id;
    for (unsigned word = 0; word < COUNT(table->filler[row]); word++)
        whole &= table->filler[row][word] == filler(m, word);
    CHECK(whole);
    return m;
}

struct bytes {
    struct message head;
    uint64_t filler[(RECORD_BYTES + EXTRA_BYTES) / 8];
};

static size_t spell(struct bytes *bytes, struct message m)
{
    size_t size = RECORD_BYTES + m.note % EXTRA_BYTES;
    bytes->head = m;
    for (unsigned word = 0; sizeof m + 8 * word < size; word++)
        bytes->filler[word] = filler(m, word);
    return size;
}

static struct message read_bytes(struct sr_message seen)
{
    struct message m;
    struct bytes right;
    memcpy(&m, seen.data, sizeof m);
    bool whole = m.id && spell(&right, m) == seen.size && !memcmp(&right, seen.data, seen.size);
    CHECK(whole);
    return m;
}

struct sr_segment *new_nameless_segment(struct sr_plan plan, const struct sr_field *fields)
{
    struct sr_segment *segment;
    char name[32], path[SR_PATH_BYTES];
    snprintf(name, sizeof name, "verify-%010d", getpid());
    snprintf(path, sizeof path, "/" SR_NAME_PREFIX "%s", name);
    CHECK(!sr_segment_create(name, &plan, fields, "", &segment));
    CHECK(!sr_os_unlink(path));
    return segment;
}

static struct sr_segment *new_segment(struct sr_plan plan)
{
    struct sr_field head = {"head", 'u', 8, .dimensions = 1, .shape = {2}};
    struct sr_field rest = {"filler", 'u', 8, .dimensions = 1, .shape = {FILLER_WORDS}};
    if (plan.restartable)
        rest = (struct sr_field){"filler", 'u', 8, .ragged = SR_RAGGED_ARRAY, .max = FILLER_WORDS};
    const struct sr_field fields[] = {head, rest, head, rest, head};
    return new_nameless_segment(plan, fields);
}

struct sr_segment *new_ring(enum sr_kind kind, uint32_t lanes, uint64_t capacity)
{
    struct sr_segment *segment =
        new_segment((struct sr_plan){.kind = kind,
                                     .lanes = lanes,
                                     .readers = 1,
                                     .capacity = capacity,
                                     .fields = {kind == SR_RECORDS ? 2 : 0}});
    for (uint32_t i = 0; i < lanes; i++) {
        atomic_store(&sr_segment_block(segment, i)->written, segment->geometry.units - 1);
        atomic_store(&sr_segment_block(segment, i)->read, segment->geometry.units - 1);
    }
    return segment;
}

struct sr_segment *new_channel(uint32_t lanes, uint32_t readers, uint32_t rows, bool state)
{
    return new_segment((struct sr_plan){.kind = SR_CHANNEL,
                                        .lanes = lanes,
                                        .readers = readers,
                                        .rows = rows,
                                        .restartable = !state,
                                        .fields = {2, 2, state}});
}

struct sr_producer *new_producer(const struct sr_segment *segment)
{
    struct sr_endpoint *endpoint;
    CHECK(!sr_producer_new(segment, &endpoint));
    return (struct sr_producer *)endpoint;
}

struct sr_consumer *new_consumer(const struct sr_segment *segment)
{
    struct sr_endpoint *endpoint;
    CHECK(!sr_consumer_new(segment, &endpoint));
    return (struct sr_consumer *)endpoint;
}

struct sr_client *new_client(const struct sr_segment *segment)
{
    struct sr_endpoint *endpoint;
    CHECK(!sr_client_new(segment, &endpoint));
    return (struct sr_client *)endpoint;
}

struct sr_batcher *new_batcher(const struct sr_segment *segment, uint32_t index, int64_t max_wait)
{
    struct sr_endpoint *endpoint;
    CHECK(!sr_batcher_new(segment, index, (struct sr_batcher_settings){TABLE_ROWS, max_wait, false},
                          &endpoint));
    return (struct sr_batcher *)endpoint;
}

void put(struct sr_producer *p, struct message m, unsigned count)
{
    const struct sr_geometry *g = p->geometry;
    uint64_t units = g->framed ? sr_frame_units(RECORD_BYTES + m.note % EXTRA_BYTES) : 1;
    while (!sr_producer_has_room(p, units * count))
        CHECK(sr_producer_wait(p, units * count, SR_NEVER) <= SHM_RING_OK);
    if (g->framed) {
        for (; count--; m.id++) {
            struct bytes bytes;
            size_t size = spell(&bytes, m);
            memcpy(sr_producer_frame(p, size), &bytes, size);
            sr_producer_stage(p, units);
        }
    } else {
        struct table table;
        for (unsigned row = 0; row < count; row++, m.id++)
            write_row(&table, row, m);
        for (uint64_t done = 0, run; done < count; done += run) {
            run = sr_min(count - done, sr_producer_run(p));
            sr_record_pack(&g->records[SR_REQUEST], sr_producer_slot(p), COLUMNS(&table), done,
                           run);
            sr_producer_stage(p, run);
        }
    }
    sr_producer_commit(p);
}

unsigned get(struct sr_consumer *c, struct message *into, unsigned most)
{
    const struct sr_geometry *g = c->geometry;
    unsigned count = 0;
    while (count < most && sr_consumer_has_message(c)) {
        struct sr_message head;
        CHECK(!sr_consumer_head(c, &head));
        if (g->framed) {
            into[count++] = read_bytes(head);
        } else {
            struct table table;
            head.units = sr_consumer_run(c, sr_min(most - count, TABLE_ROWS));
            sr_record_unpack(&g->records[SR_REQUEST], head.data, COLUMNS(&table), 0, head.units);
            for (unsigned row = 0; row < head.units; row++)
                into[count++] = read_row(&table, row);
        }
        sr_consumer_advance(c, head.units);
    }
    sr_consumer_release(c);
    CHECK(!c->damaged);
    return count;
}

static struct sr_extent extent_of(const struct sr_geometry *g, uint32_t rows)
{
    return (struct sr_extent){rows, g->records[SR_REQUEST].arrays ? FILLER_WORDS : 0};
}

void stage_call(struct sr_client *c, struct sr_call *call, struct message m, uint32_t rows)
{
    const struct sr_record *record = &c->geometry->records[SR_REQUEST];
    struct sr_extent extent = extent_of(c->geometry, rows);
    struct sr_request_head head = {.rows = rows, .length = extent.length};
    struct table table;
    for (unsigned row = 0; row < rows; row++, m.id++)
        write_row(&table, row, m);
    CHECK(!sr_client_check(c, &head));
    CHECK(!sr_call_begin(c, call, head, sr_payload_offset(record, extent, record->count)));
    sr_payload_pack(record, call->request, extent, COLUMNS(&table), 0, FILLER_WORDS);
    sr_call_send(c, call);
}

void ask(struct sr_client *c, struct sr_call *call, struct message m, uint32_t rows)
{
    stage_call(c, call, m, rows);
    sr_client_publish(c);
}

int await_answer(struct sr_client *c, const struct sr_call *call, int64_t deadline,
                 pthread_mutex_t *lock)
{
    struct sr_waiter waiter;
    int status = SHM_RING_OK;
    sr_waiter_begin(&waiter, c, call);
    while (status <= SHM_RING_OK && !(status = sr_waiter_aim(&waiter)) &&
           (call ? !sr_call_is_answered(c, call) : sr_client_is_behind(c))) {
        CHECK(!lock || !pthread_mutex_unlock(lock));
        status = sr_waiter_wait(&waiter, deadline);
        CHECK(!lock || !pthread_mutex_lock(lock));
    }
    sr_waiter_end(&waiter);
    return status;
}

void check_slot(const struct sr_segment *segment, uint32_t lane, uint32_t slot, struct message m,
                uint32_t rows)
{
    const struct sr_geometry *g = &segment->geometry;
    check_reply(g, sr_segment_lane(segment, lane) + slot * g->slot_bytes + g->reply_at, m, rows);
}

void check_reply(const struct sr_geometry *g, const char *payload, struct message m, uint32_t rows)
{
    struct table table;
    sr_payload_unpack(&g->records[SR_REPLY], payload, extent_of(g, rows), COLUMNS(&table), 0,
                      FILLER_WORDS);
    for (unsigned row = 0; row < rows; row++) {
        struct message reply = read_row(&table, row);
        CHECK(reply.id == m.id + row && reply.note == ~m.note);
    }
}

void gather(struct sr_batcher *b, struct work *work)
{
    work->batch = (struct sr_batch){.positions = work->positions, .flags = work->flags};
    sr_batcher_choose(b, &work->batch);
    sr_batcher_gather(b, &work->batch, COLUMNS(&work->requests));
    work->rows = (unsigned)work->batch.members.rows;
}

void compute(struct work *work)
{
    for (unsigned row = 0; row < work->rows; row++) {
        struct message m = read_row(&work->requests, row);
        write_row(&work->replies, row, (struct message){m.id, ~m.note});
    }
}

void scatter(struct sr_batcher *b, struct work *work)
{
    sr_batcher_scatter(b, &work->batch, COLUMNS(&work->replies), 0);
}
