/* What lies in a segment, byte for byte. Any change here needs a new SR_LAYOUT_VERSION.
 *
 *     header | reader blocks | lane blocks | fields | text | lane 0 | lane 1 | ... | weight store
 *
 * A writer (producer or client) owns a lane; a reader (consumer or batcher) drains lanes. The words
 * that change with each message lie on 128-byte lines of their own, one for each writing side. */
#ifndef SR_LAYOUT_H
#define SR_LAYOUT_H

#include <stdatomic.h>
#include <stdint.h>

#define SR_MAGIC UINT64_C(0x676e69725f6d6873) /* "shm_ring" */
#define SR_LAYOUT_VERSION 2
#define SR_LINE _Alignas(128)

#define SR_MAX_LANE_BYTES (UINT64_C(1) << 36)
#define SR_MAX_SEGMENT_BYTES (UINT64_C(1) << 42)
enum {
    SR_MAX_LANES = 4096,
    SR_MAX_READERS = 64,
    SR_MAX_ROWS = 65536,
    SR_MAX_FIELDS = 1024,
    SR_MAX_DIMENSIONS = 16,
    SR_MAX_FIELD_NAME = 255,
    SR_MAX_TEXT = 4 << 20,
    SR_MAX_ABORT_TEXT = 255,
};

/* The bytes of the file that are locked. The first two keep their meaning in every layout version,
 * so that any release can tell whether any other's segment is abandoned. */
enum {
    SR_LOCK_HANDLE = 0,  /* shared, by every open handle */
    SR_LOCK_CREATOR = 1, /* by the owner of the name */
    SR_LOCK_UPDATE_QUEUE = 2,
    SR_LOCK_UPDATE = 3,
    SR_LOCK_READERS = 64,
    SR_LOCK_WRITERS = SR_LOCK_READERS + SR_MAX_READERS,
};

enum sr_kind { SR_RECORDS, SR_BYTES, SR_OBJECTS, SR_CHANNEL, SR_KINDS };
enum sr_side { SR_REQUEST, SR_REPLY, SR_STATE, SR_PARAMS, SR_SIDES }; /* a ring has the first */

/* All that the creator chooses. Every offset follows from this and the fields. */
struct sr_plan {
    uint32_t kind, lanes, readers;
    uint32_t rows;             /* the most in one request, or 0 for no leading axis */
    uint32_t fields[SR_SIDES]; /* how many each record has */
    uint32_t text_bytes;       /* JSON for Python: how the fields nest */
    uint32_t page_bytes;
    uint64_t capacity;    /* of a ring's lane, in records or bytes */
    uint64_t store_bytes; /* where a server's weights travel; allocated on use */
};

struct sr_field {
    char name[SR_MAX_FIELD_NAME + 1];
    uint16_t kind; /* NumPy's letter: b, i, u, f or c */
    uint16_t item_bytes;
    uint32_t dimensions;
    uint64_t shape[SR_MAX_DIMENSIONS];
};

/* Written once, before the magic. */
struct sr_identity {
    uint32_t version, creator_pid;
    uint64_t id;       /* random, so that a handle never joins a reused name */
    uint64_t checksum; /* of the plan, the fields and the text */
    struct sr_plan plan;
};

enum sr_ending { SR_RUNNING, SR_FINISHED, SR_ABORTED };

struct sr_header {
    _Atomic uint64_t magic;
    struct sr_identity identity;
    SR_LINE _Atomic uint32_t finished; /* an sr_ending; the first to set it wins */
    _Atomic uint32_t events;     /* a hint: it changes after finish and after a seat is left */
    _Atomic uint32_t lanes_used; /* no lane at or past this was ever taken */
    _Atomic uint64_t posted;     /* how often the weight store has been filled */
    char abort_text[SR_MAX_ABORT_TEXT + 1]; /* the creator's, written before SR_ABORTED */
    SR_LINE _Atomic uint64_t tickets;
    SR_LINE _Atomic uint32_t bells[SR_MAX_LANES / 32]; /* a futex for each 32 writers */
};

struct sr_seat {
    _Atomic uint64_t word;          /* see seat.h */
    _Atomic uint32_t pid, lost_pid; /* for messages only */
    _Atomic uint32_t lost_raised;   /* likewise: it left by an exception */
    _Atomic uint32_t reported;      /* losses that a consumer has told of */
    _Atomic uint32_t sleep;         /* see doorbell.h */
};

/* Batches of up to SR_EXACT_SIZES rows have a counter each; then one per power of two. */
enum { SR_EXACT_SIZES = 256, SR_SIZE_COUNTERS = SR_EXACT_SIZES + 21 };

/* Latencies have eight counters to each doubling of their nanoseconds. */
enum { SR_LATENCY_STEPS = 8, SR_LATENCY_COUNTERS = 42 * SR_LATENCY_STEPS };

enum sr_counter {
    SR_COUNT_REQUESTS,
    SR_COUNT_ROWS,
    SR_COUNT_BATCHES,
    SR_COUNT_QUEUE_NS,
    SR_COUNT_COPY_NS,
    SR_COUNT_FORWARD_NS,
    SR_COUNT_ERRORS,
    SR_COUNT_RESTARTS,
    SR_COUNT_GOOD_BATCHES,
    SR_COUNTERS
};

struct sr_reader_block {
    SR_LINE struct sr_seat seat;
    _Atomic uint32_t bell;
    SR_LINE _Atomic uint64_t version; /* of the weights that this batcher runs */
    _Atomic uint64_t handled;         /* the last of header->posted that it has dealt with */
    _Atomic uint64_t counters[SR_COUNTERS];
    _Atomic uint64_t sizes[SR_SIZE_COUNTERS];
    _Atomic uint64_t latencies[SR_LATENCY_COUNTERS];
};

/* In a channel a lane holds one request and its reply: `written` counts the requests, `read` the
 * replies, and the words beside each cursor are published by it. */
struct sr_lane_block {
    SR_LINE struct sr_seat seat;
    SR_LINE _Atomic uint64_t written;
    _Atomic uint32_t operation, rows;
    _Atomic int64_t asked_at;
    SR_LINE _Atomic uint64_t read;
    _Atomic uint64_t version;
    _Atomic uint32_t error_bytes; /* 0 for a good reply */
};

/* What precedes each message of a bytes ring. */
struct sr_frame {
    _Atomic uint64_t size;
    uint64_t ticket;
};

enum sr_operation { SR_CALL, SR_SET_PARAMS, SR_GET_STATE, SR_OPERATIONS };

/* One byte of these goes with each row, where a channel has state or params. */
enum { SR_ROW_RESET = 1, SR_ROW_DEFAULT_PARAMS = 2 };

#endif
