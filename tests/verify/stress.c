/* Threads on one mapping, because ThreadSanitizer cannot see a race across two.
 *
 * Sleeps have no bound here, so a lost wake is a hang. Everybody dawdles at random to make its
 * peers sleep, and writers now and then give up their seats and take others. */
#include <pthread.h>

#include "harness.h"

enum { MOST_WRITERS = 6, MOST_AT_ONCE = 3, STINTS = 4 };

static const struct test {
    const char *name;
    enum sr_kind kind;
    uint32_t writers, readers;
    uint64_t capacity, rounds; /* of each writer */
    bool shared;
} tests[] = {
    {"SPSC records", SR_RECORDS, 1, 1, 7, 60000, false},
    {"MPSC records", SR_RECORDS, 4, 1, 5, 15000, false},
    {"SPSC bytes", SR_BYTES, 1, 1, 1000, 40000, false},
    {"MPSC bytes", SR_BYTES, 4, 1, 1000, 10000, false},
    {"channel", SR_CHANNEL, 6, 2, 0, 6000, false},
    {"shared seats", SR_CHANNEL, 6, 2, 0, 300, true},
};
static const struct test *test;

static struct sr_segment *segment;
static _Atomic uint64_t completed[MOST_WRITERS]; /* messages whose put has returned */
static _Atomic uint64_t rows_asked, rows_served, rows_withdrawn;

static void dawdle(uint64_t *seed)
{
    uint64_t dice = random_below(seed, 1024);
    if (dice == 0)
        sr_os_nap(1500 * SR_US);
    else if (dice < 8)
        sr_os_nap(100 * SR_US);
}

/* Each message names how many of another writer's had been put before its own put began. A writer
 * that changes lanes relies on the tickets for the order of its own messages too. */
static void *produce(void *argument)
{
    uint64_t self = (uintptr_t)argument, seed = self << 32, sent = 0;
    for (int stint = 0; stint < STINTS; stint++) {
        struct sr_producer *p = new_producer(segment);
        for (uint64_t round = 0; round < test->rounds / STINTS; round++) {
            unsigned count = 1 + (unsigned)random_below(&seed, MOST_AT_ONCE);
            uint64_t witness = random_below(&seed, test->writers);
            uint64_t note = atomic_load(&completed[witness]) * MOST_WRITERS + witness;
            put(p, (struct message){self << 32 | (sent + 1), note}, count);
            atomic_store(&completed[self], sent += count);
            dawdle(&seed);
        }
        sr_endpoint_free(&p->endpoint);
    }
    return NULL;
}

static void *consume(void *argument)
{
    uint64_t seed = ~(uintptr_t)argument << 32, received[MOST_WRITERS] = {0};
    struct sr_consumer *c = new_consumer(segment);
    c->expect = test->writers * STINTS;
    for (int status = SHM_RING_OK; status != SHM_RING_CLOSED;) {
        struct message messages[TABLE_ROWS];
        unsigned count = get(c, messages, 1 + (unsigned)random_below(&seed, 4));
        for (struct message *m = messages; m < messages + count; m++) {
            bool in_order = (uint32_t)m->id == ++received[m->id >> 32] &&
                            received[m->note % MOST_WRITERS] >= m->note / MOST_WRITERS;
            CHECK(in_order);
        }
        if (!count)
            CHECK((status = sr_consumer_wait(c, SR_NEVER)) <= 0 || status == SHM_RING_CLOSED);
        dawdle(&seed);
    }
    for (uint32_t i = 0; i < test->writers; i++) {
        CHECK(received[i] == completed[i]);
        rows_asked += completed[i];
        rows_served += received[i];
    }
    sr_endpoint_free(&c->endpoint);
    return NULL;
}

static void check_call(struct sr_client *c, struct sr_call *call, struct message first,
                       pthread_mutex_t *lock)
{
    const char *reply;
    CHECK(!await_answer(c, call, SR_NEVER, lock) && !sr_call_collect(c, call, &reply));
    call->readers++;
    CHECK(!lock || !pthread_mutex_unlock(lock));
    check_reply(c->geometry, reply, first, call->head.rows);
    CHECK(!lock || !pthread_mutex_lock(lock));
    call->readers--;
}

/* Each stint ends with a request that is abandoned, for the seat's next holder to wait out. */
static void *call(void *argument)
{
    uint64_t self = (uintptr_t)argument, seed = self << 32, total = 0;
    for (int stint = 0; stint < STINTS; stint++) {
        struct sr_client *c = new_client(segment);
        CHECK(!await_answer(c, NULL, SR_NEVER, NULL));
        for (uint64_t left = test->rounds / STINTS; left--;) {
            uint32_t rows = (uint32_t)random_below(&seed, MOST_AT_ONCE + 1);
            struct message first = {self << 32 | (total + 1), random_below(&seed, UINT64_MAX)};
            struct sr_call one;
            ask(c, &one, first, rows);
            total += rows;
            if (left)
                check_call(c, &one, first, NULL);
            rows_withdrawn += left ? 0 : rows;
            sr_call_end(c, &one, false);
            dawdle(&seed);
            if (!random_below(&seed, 500))
                sr_os_nap(25 * SR_MS); /* until the batcher no longer watches its lane */
        }
        sr_endpoint_free(&c->endpoint);
    }
    rows_asked += total;
    return NULL;
}

static struct sr_client *shared[2];
static pthread_mutex_t seat_locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};

/* Three threads share each seat. Their bursts outnumber its slots, and are collected last first. */
static void *call_in_bursts(void *argument)
{
    enum { MOST = 300 };
    uint64_t self = (uintptr_t)argument, seed = self << 32, total = 0;
    struct sr_client *c = shared[self % 2];
    pthread_mutex_t *lock = &seat_locks[self % 2];
    struct sr_call calls[MOST];
    struct message firsts[MOST];
    for (uint64_t round = 0; round < test->rounds; round++) {
        uint64_t count = 1 + random_below(&seed, round % 4 ? 2 : MOST);
        CHECK(!pthread_mutex_lock(lock));
        for (uint64_t i = 0; i < count; i++) {
            uint32_t rows = 1 + (uint32_t)random_below(&seed, MOST_AT_ONCE);
            firsts[i] = (struct message){self << 32 | (total + 1), random_below(&seed, UINT64_MAX)};
            (random_below(&seed, 8) ? stage_call : ask)(c, &calls[i], firsts[i], rows);
            total += rows;
        }
        for (uint64_t i = count; i--;) {
            bool withdraws = i < count - 1 && !random_below(&seed, 16);
            if (withdraws)
                rows_withdrawn += calls[i].head.rows;
            else if (i == count - 1 || random_below(&seed, 16))
                check_call(c, &calls[i], firsts[i], lock);
            sr_call_end(c, &calls[i], !withdraws);
        }
        CHECK(!pthread_mutex_unlock(lock));
        dawdle(&seed);
    }
    rows_asked += total;
    return NULL;
}

static void *answer(void *argument)
{
    uint64_t seed = ~(uintptr_t)argument << 32, total = 0;
    struct sr_batcher *b = new_batcher(segment, (uint32_t)(uintptr_t)argument, -1);
    struct work work;
    for (int status; (status = sr_batcher_wait(b, SR_NEVER)) != SHM_RING_CLOSED;) {
        CHECK(status <= SHM_RING_OK);
        if (status == SR_AGAIN)
            continue;
        gather(b, &work);
        if (!random_below(&seed, 8) && sr_batcher_split(b, &work.batch))
            continue;
        compute(&work);
        dawdle(&seed);
        scatter(b, &work);
        total += work.rows;
    }
    rows_served += total;
    sr_endpoint_free(&b->endpoint);
    return NULL;
}

static void finish_channel(void)
{
    for (uint32_t i = 0; i < test->writers; i++) {
        while (sr_open_slots(sr_segment_block(segment, i)))
            sr_os_nap(SR_MS);
    }
    for (uint32_t i = 0; test->shared && i < COUNT(shared); i++)
        sr_endpoint_free(&shared[i]->endpoint);
    sr_stream_finish(segment);
}

static uint32_t sleeps(bool reader, uint32_t seats)
{
    uint32_t total = 0;
    for (uint32_t i = 0; i < seats; i++)
        total += atomic_load(
                     &sr_seat_at(segment, (struct sr_place){.reader = reader, .index = i})->sleep) /
                 2;
    return total;
}

static void run(void)
{
    bool channel = test->kind == SR_CHANNEL;
    pthread_t writers[MOST_WRITERS], readers[MOST_WRITERS];
    segment = channel ? new_channel(test->writers, test->readers, MOST_AT_ONCE, !test->shared)
                      : new_ring(test->kind, test->writers, test->capacity);
    rows_asked = rows_served = rows_withdrawn = 0;
    for (uint32_t i = 0; test->shared && i < COUNT(shared); i++)
        shared[i] = new_client(segment);
    for (uint32_t i = 0; i < MOST_WRITERS; i++)
        completed[i] = 0;
    for (uintptr_t i = 0; i < test->readers; i++)
        CHECK(!pthread_create(&readers[i], NULL, channel ? answer : consume, (void *)i));
    for (uintptr_t i = 0; i < test->writers; i++)
        CHECK(!pthread_create(&writers[i], NULL,
                              test->shared ? call_in_bursts
                              : channel    ? call
                                           : produce,
                              (void *)i));
    for (uint32_t i = 0; i < test->writers; i++)
        CHECK(!pthread_join(writers[i], NULL));
    if (channel)
        finish_channel();
    for (uint32_t i = 0; i < test->readers; i++)
        CHECK(!pthread_join(readers[i], NULL));
    uint32_t of_writers = sleeps(false, test->writers), of_readers = sleeps(true, test->readers);
    CHECK(rows_served <= rows_asked && rows_served >= rows_asked - rows_withdrawn);
    CHECK(of_writers && of_readers);
    printf("%s: %-12s %6llu %s, %5u sleeps of writers, %5u of readers\n", FLAVOUR, test->name,
           (unsigned long long)rows_served, channel ? "rows    " : "messages", of_writers,
           of_readers);
    sr_segment_free(segment);
}

/* An argument picks the tests whose names contain it. */
int main(int argc, char **argv)
{
    sr_sleep_bound = HOUR;
    setvbuf(stdout, NULL, _IONBF, 0);
    for (test = tests; test < tests + COUNT(tests); test++)
        if (argc < 2 || strstr(test->name, argv[1])) {
            watchdog();
            run();
        }
    return 0;
}
