/* What lies in a segment, byte for byte. Any change here needs a new SR_LAYOUT_VERSION.
 *
 *     header | reader blocks | lane blocks | fields | text | lane 0 | lane 1 | ... | weight store
 *
 * A writer (producer or client) owns a lane; a reader (consumer or batcher) drains lanes. The words
 * that change with each message lie on 128-byte lines of their own, one for each writing side. */
#ifndef SR_LAYOUT_H
#define SR_LAYOUT_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define SR_MAGIC UINT64_C(0x676e69725f6d6873) /* "shm_ring" */
#define SR_LAYOUT_VERSION 3
#define SR_LINE _Alignas(128)

#define SR_MAX_LANE_BYTES (UINT64_C(1) << 36)
#define SR_MAX_SEGMENT_BYTES (UINT64_C(1) << 42)
enum {
    SR_MAX_LANES = 4096,
    SR_MAX_READERS = 64,
    SR_MAX_ROWS = 65536,
    SR_MAX_SLOTS = 256, /* of a client's lane */
    SR_SLOT_WORDS = SR_MAX_SLOTS / 64,
    SR_MAX_METHODS = 64,
    SR_MAX_LENGTH = 1 << 30, /* of a ragged field */
    SR_MAX_FIELDS = 1024,
    SR_MAX_DIMENSIONS = 16,
    SR_MAX_FIELD_NAME = 255,
    SR_MAX_TEXT = 4 << 20,
    SR_MAX_ABORT_TEXT = 255,
    SR_LATEST_BUFFERS = 256,
};

/* The bytes of the file that are locked. The first two keep their meaning in every layout version,
 * so that any release can tell whether any other's segment is abandoned. */
enum {
    SR_LOCK_HANDLE = 0,  /* shared, by every open handle */
    SR_LOCK_CREATOR = 1, /* by the owner of the name */
    SR_LOCK_UPDATE_QUEUE = 2,
    SR_LOCK_UPDATE = 3,
    SR_LOCK_NAME = 4, /* by whoever unlinks the file, or renames another over it */
    SR_LOCK_READERS = 64,
    SR_LOCK_WRITERS = SR_LOCK_READERS + SR_MAX_READERS,
    SR_LOCK_PINS = SR_LOCK_WRITERS + SR_MAX_LANES,             /* one for each buffer of a Latest */
    SR_LOCK_LATEST_WRITERS = SR_LOCK_PINS + SR_LATEST_BUFFERS, /* and for each writer it ever had */
};

enum sr_kind {
    SR_RECORDS,
    SR_BYTES,
    SR_OBJECTS,
    SR_CHANNEL,
    SR_LATEST_RECORD,
    SR_LATEST_OBJECT,
    SR_KINDS
};
enum sr_side { SR_REQUEST, SR_REPLY, SR_STATE, SR_PARAMS, SR_SIDES }; /* a ring has the first */
enum { SR_MAX_SIDES = SR_SIDES + 2 * SR_MAX_METHODS }; /* then each method's request and reply */

/* All that the creator chooses. Every offset follows from this and the fields. */
struct sr_plan {
    uint32_t kind, lanes, readers;
    uint32_t rows;             /* the most in one request, or 0 for no leading axis */
    uint32_t methods;          /* beside the plain call */
    uint32_t restartable;      /* the creator replaces a batcher that dies */
    uint32_t fields[SR_SIDES]; /* how many each record has */
    uint32_t method_fields;    /* in all; each says whose it is */
    uint32_t text_bytes;       /* JSON for Python: how the fields nest */
    uint32_t page_bytes;
    uint32_t slots;       /* of a client's lane, or 0 for as many as suit their size */
    uint64_t capacity;    /* of a ring's lane, in records or bytes */
    uint64_t store_bytes; /* where a server's weights travel; allocated on use */
};

_Static_assert(sizeof(struct sr_plan) == offsetof(struct sr_plan, slots) + 4 + 2 * 8,
               "the checksum would read padding, which a copy need not keep");

enum sr_ragged {
    SR_FIXED,
    SR_RAGGED_ARRAY,
    SR_RAGGED_STR,
    SR_RAGGED_BYTES,
    SR_RAGGED_OBJECT, /* a whole request or reply; see channel/overflow.h */
    SR_RAGGED_KINDS
};

/* Of a ragged array, the dtype and shape are one item's. */
struct sr_field {
    char name[SR_MAX_FIELD_NAME + 1];
    uint16_t kind; /* NumPy's letter: b, i, u, f or c */
    uint16_t item_bytes;
    uint32_t dimensions;
    uint64_t shape[SR_MAX_DIMENSIONS];
    uint32_t ragged, max; /* in items, or bytes of text */
    char pad[32];         /* one element */
    uint64_t side;        /* read only in the methods' fields, which lie in its order */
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
    _Atomic uint32_t closing;    /* a channel takes no new request; see closing.h */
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

/* Latencies are counted by the sr_magnitude() of their nanoseconds: eight to each doubling. */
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

/* Which requests of one method may share a batch, from the loosest rule to the strictest. */
enum sr_batching { SR_BATCH_ANY, SR_BATCH_EQUAL_LENGTHS, SR_BATCH_ALONE, SR_BATCHINGS };

struct sr_reader_block {
    SR_LINE struct sr_seat seat;
    _Atomic uint32_t bell;
    SR_LINE _Atomic uint64_t watched[SR_MAX_LANES / 64]; /* the lanes that it scans; see slot.h */
    SR_LINE _Atomic int64_t seen_alive_at; /* a hint, by which long waiters share their probes */
    _Atomic uint64_t max_wait;             /* a hint: the batcher's setting, or 0 if it is tuned */
    SR_LINE _Atomic uint64_t version;      /* of the weights that this batcher runs */
    _Atomic uint64_t handled;              /* the last of header->posted that it has dealt with */
    _Atomic int64_t busy_since;            /* when its present batch began to run, or 0 */
    _Atomic uint64_t counters[SR_COUNTERS];
    _Atomic uint64_t sizes[SR_SIZE_COUNTERS];
    _Atomic uint64_t latencies[SR_LATENCY_COUNTERS];
    _Atomic uint64_t batching[1 + SR_MAX_METHODS]; /* each method's sr_batching, for reports */
};

/* A ring uses the cursors, and a channel the bits beside them, one for each slot; see slot.h. */
struct sr_lane_block {
    SR_LINE struct sr_seat seat;
    SR_LINE _Atomic uint64_t written;
    _Atomic uint64_t asked[SR_SLOT_WORDS];
    _Atomic uint32_t coming; /* a hint: the seat's threads and sharers that will soon ask again */
    _Atomic uint64_t withdrawn[SR_SLOT_WORDS];
    SR_LINE _Atomic uint64_t read;
    _Atomic uint64_t answered[SR_SLOT_WORDS];
    /* The client writes these, and they are read only at a close or in an overload. */
    SR_LINE _Atomic uint32_t in_use; /* see room.h */
    _Atomic uint32_t backlog;        /* see closing.h */
};

/* One buffer of a Latest; see latest.h. Readers write `pins`, and its claimant all the rest. */
struct sr_buffer {
    _Alignas(64) _Atomic uint64_t writer; /* the number of the one that has claimed it, or 0 */
    _Atomic uint64_t stamp;      /* its value's version, or the one it is trying for; 0 for none */
    _Atomic uint64_t published;  /* the last stamp that became current */
    _Atomic uint64_t size;       /* of its value */
    _Atomic uint64_t room;       /* the bytes that have memory behind them */
    _Atomic uint32_t pins;       /* how often it was pinned */
    _Atomic uint32_t pins_ended; /* what that count was when a writer last found no pin */
};

/* What lies in the one lane of a Latest. */
struct sr_latest_table {
    SR_LINE _Atomic uint64_t current; /* the newest version * SR_LATEST_BUFFERS + its buffer */
    SR_LINE struct sr_buffer buffers[SR_LATEST_BUFFERS];
};

/* What precedes each message of a bytes ring. */
struct sr_frame {
    _Atomic uint64_t size;
    uint64_t ticket;
};

enum sr_operation { SR_CALL, SR_SET_PARAMS, SR_GET_STATE, SR_OPERATIONS };

/* How far a request had come when its batcher died. */
enum sr_progress { SR_UNSEEN, SR_GATHERED, SR_RERUN_ALONE };

/* What precedes a request. Once it is asked, only the batcher writes, and only `progress`. */
struct sr_request_head {
    int64_t asked_at; /* it grows with each request of a client, and so gives their order */
    uint32_t rows;
    uint32_t length;      /* of its ragged arrays; or if it has none, of its longest text */
    uint32_t epoch;       /* of the batcher that holds this client's state */
    uint32_t params_rows; /* how many rows of params lie in the lane */
    uint8_t operation, method, progress;
    uint8_t brings_params; /* the batcher is to load the lane's params before it runs this */
    uint32_t patience_us;  /* how long after `asked_at` its caller gives up, or 0 for never */
};

/* What precedes a reply. A batcher's epoch is how often its seat has been taken. */
struct sr_reply_head {
    uint64_t version;
    uint32_t epoch;
    uint32_t error_bytes; /* 0 for a good reply */
    uint32_t state_lost;
    uint32_t passed_over; /* it could not be answered in time; see deadlines.h */
    uint32_t unused[2];
};

/* One byte of these goes with each row, where a channel has state or params. */
enum { SR_ROW_RESET = 1, SR_ROW_DEFAULT_PARAMS = 2 };

#endif
