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

static struct sr_segment *new_segment(struct sr_plan plan)
{
    static const struct sr_field head = {"head", 'u', 8, 1, {2}}, rest = {"filler", 'u', 8, 1, {3}};
    const struct sr_field fields[] = {head, rest, head, rest, head};
    struct sr_segment *segment;
    char name[32], path[SR_PATH_BYTES];
    snprintf(name, sizeof name, "verify-%010d", getpid());
    snprintf(path, sizeof path, "/" SR_NAME_PREFIX "%s", name);
    CHECK(!sr_segment_create(name, &plan, fields, "", &segment));
    CHECK(!sr_os_unlink(path));
    return segment;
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

struct sr_segment *new_channel(uint32_t lanes, uint32_t readers, uint32_t rows)
{
    /* It has state, so that row flags travel too. */
    return new_segment((struct sr_plan){
        .kind = SR_CHANNEL, .lanes = lanes, .readers = readers, .rows = rows, .fields = {2, 2, 1}});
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
    CHECK(!sr_batcher_new(segment, index, TABLE_ROWS, max_wait, &endpoint));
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

void ask(struct sr_client *c, struct message m, uint32_t rows)
{
    struct table table;
    CHECK(!sr_client_prepare(c, SR_CALL) && sr_client_is_answered(c));
    for (unsigned row = 0; row < rows; row++, m.id++)
        write_row(&table, row, m);
    sr_record_pack(&c->geometry->records[SR_REQUEST], c->request, COLUMNS(&table), 0, rows);
    sr_client_submit(c, SR_CALL, rows);
}

void check_reply(const struct sr_segment *segment, uint32_t lane, struct message m, uint32_t rows)
{
    const struct sr_geometry *g = &segment->geometry;
    struct table table;
    sr_record_unpack(&g->records[SR_REPLY], sr_segment_lane(segment, lane) + g->reply_at,
                     COLUMNS(&table), 0, rows);
    for (unsigned row = 0; row < rows; row++) {
        struct message reply = read_row(&table, row);
        CHECK(reply.id == m.id + row && reply.note == ~m.note);
    }
}

void gather(struct sr_batcher *b, struct work *work)
{
    memcpy(work->columns, COLUMNS(&work->requests), sizeof work->columns);
    work->batch = (struct sr_batch){
        .columns = work->columns, .positions = work->positions, .flags = work->flags};
    sr_batcher_gather(b, &work->batch);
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
