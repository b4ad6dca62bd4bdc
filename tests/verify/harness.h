/* What the C checks share: segments without Python, and messages that show when they are torn. */
#ifndef HARNESS_H
#define HARNESS_H

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "channel/batcher.h"
#include "channel/waiter.h"
#include "ring/consumer.h"
#include "ring/producer.h"
#include "segment/record.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define HOUR (3600000 * SR_MS)

_Noreturn void fail(const char *file, int line, const char *what);

/* Fails the process unless it is called again within a minute, or $HANG_SECONDS. */
void watchdog(void);

uint64_t random_below(uint64_t *state, uint64_t bound);

/* A message is an id that is not 0, a free word, and filler that follows from both. In a bytes ring
 * it is `note % EXTRA_BYTES` longer than a record. */
enum { RECORD_BYTES = 40, EXTRA_BYTES = 200, TABLE_ROWS = 16 };
struct message {
    uint64_t id, note;
};

/* The same as columns. */
struct table {
    struct message head[TABLE_ROWS];
    uint64_t filler[TABLE_ROWS][3];
};
#define COLUMNS(table) ((char *const[]){(char *)(table)->head, (char *)(table)->filler})

/* No segment here has a name, so nothing is left in /dev/shm. */
struct sr_segment *new_nameless_segment(struct sr_plan plan, const struct sr_field *fields);

/* Each lane of a ring is about to wrap. */
struct sr_segment *new_ring(enum sr_kind kind, uint32_t lanes, uint64_t capacity);

/* One with state has row flags and one slot. One without has many, a ragged filler, and restart. */
struct sr_segment *new_channel(uint32_t lanes, uint32_t readers, uint32_t rows, bool state);

struct sr_producer *new_producer(const struct sr_segment *segment);
struct sr_consumer *new_consumer(const struct sr_segment *segment);
struct sr_client *new_client(const struct sr_segment *segment);
struct sr_batcher *new_batcher(const struct sr_segment *segment, uint32_t index, int64_t max_wait);

/* Waits for room, and commits `count` messages with consecutive ids at once. */
void put(struct sr_producer *p, struct message first, unsigned count);

/* Receives up to `most` whole messages without waiting, and says how many. */
unsigned get(struct sr_consumer *c, struct message *into, unsigned most);

/* Sends `rows` rows with consecutive ids. ask() also publishes them. */
void stage_call(struct sr_client *c, struct sr_call *call, struct message first, uint32_t rows);
void ask(struct sr_client *c, struct sr_call *call, struct message first, uint32_t rows);

/* Waits for the call's answer, or without one until the client is not behind. `lock` may be NULL.
 */
int await_answer(struct sr_client *c, const struct sr_call *call, int64_t deadline,
                 pthread_mutex_t *lock);

/* Checks that this is the whole reply to such a request; and the same for a slot. */
void check_reply(const struct sr_geometry *g, const char *reply, struct message first,
                 uint32_t rows);
void check_slot(const struct sr_segment *segment, uint32_t lane, uint32_t slot,
                struct message first, uint32_t rows);

/* One batch, in three steps. The second checks that each row is whole. */
struct work {
    struct sr_batch batch;
    struct table requests, replies;
    int64_t positions[TABLE_ROWS];
    uint8_t flags[TABLE_ROWS];
    unsigned rows;
};
void gather(struct sr_batcher *b, struct work *work);
void compute(struct work *work);
void scatter(struct sr_batcher *b, struct work *work);

#endif
