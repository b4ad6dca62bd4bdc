/* What lies in a queue's file, byte for byte. Any change here needs a new SR_QUEUE_VERSION.
 *
 *     header | lanes | seats | chunk | chunk | ...
 *
 * The file is a memfd, so it is outside the limit of /dev/shm, and goes with its last holder. It is
 * sparse, it only grows, and no range of it is given out twice. */
#ifndef SR_QUEUE_LAYOUT_H
#define SR_QUEUE_LAYOUT_H

#include "../segment/layout.h"

#define SR_QUEUE_MAGIC UINT64_C(0x65756575715f7273) /* "sr_queue" */
#define SR_QUEUE_VERSION 2
#define SR_QUEUE_NAME_PREFIX "shm_ring.queue."

/* Written once, before anybody else can open the file. */
struct sr_queue_identity {
    uint64_t magic;
    uint32_t version, segment_version; /* the seats are laid out as a segment's */
    uint64_t id;
    uint64_t maxsize; /* 0 for none */
};

/* What a waiter can wait for. Each has one doorbell, which all of its waiters share. */
enum sr_queue_event { SR_QUEUE_ITEM, SR_QUEUE_ROOM, SR_QUEUE_DONE, SR_QUEUE_EVENTS };

struct sr_queue_bell {
    SR_LINE _Atomic uint32_t sleep; /* sleepers make it nonzero, and wakers clear it */
    _Atomic uint32_t futex;
};

/* All three words only grow. */
struct sr_queue_lane {
    /* Its oldest chunk, or 0. The holder sets it once, and after that getters move it on. */
    _Alignas(64) _Atomic uint64_t first;
    /* Its last ticket, unless `tail` names this lane. Any putter may raise it. */
    _Atomic uint64_t last;
    /* A chunk that its holder has linked, most often the last: a successor's search starts here. */
    _Atomic uint64_t recent;
};

enum { SR_LANE_BITS = 12 };
_Static_assert(SR_MAX_LANES == 1 << SR_LANE_BITS, "`tail` has room for a lane");

struct sr_queue_header {
    struct sr_queue_identity identity;
    _Atomic uint32_t abandoned;    /* its last holder has given its chunks back */
    _Atomic uint32_t probes;       /* whose turn it is to be probed, among the seats */
    _Atomic uint64_t end;          /* of what has been given out of the file */
    SR_LINE _Atomic uint64_t tail; /* the items ever put, then the lane that has the last */
    SR_LINE _Atomic uint64_t head; /* the items ever taken */
    _Atomic uint64_t copying;      /* a hint: the large item that some getter is copying */
    SR_LINE _Atomic uint64_t done; /* the calls of task_done */
    _Atomic uint64_t settled;      /* a value of `done` that left nothing unfinished */
    struct sr_queue_bell bells[SR_QUEUE_EVENTS];
    struct sr_header segment; /* for the seats and the waiting */
    struct sr_queue_lane lanes[SR_MAX_LANES];
    struct sr_lane_block seats[SR_MAX_LANES];
};

/* The low bits of a chunk's `write`. */
enum sr_chunk_state { SR_CHUNK_IDLE, SR_CHUNK_BUSY, SR_CHUNK_SEALED, SR_CHUNK_STATES = 15 };

/* A ring of frames. Its cursors count bytes from its start, and never wrap. */
struct sr_chunk {
    uint64_t bytes;         /* with this header; written before the chunk is linked */
    _Atomic uint64_t next;  /* the holder writes it once, and then nothing more in this chunk */
    _Atomic uint64_t final; /* the lane's last ticket at that time; published by `next` */
    _Atomic uint32_t warm;  /* a hint: it is part of a stream, so keep its memory when it drains */
    SR_LINE _Atomic uint64_t write; /* the holder's cursor, and the state; anybody may seal */
    SR_LINE _Atomic uint64_t read;  /* any getter moves it past a frame that was taken */
    SR_LINE char data[];
};

/* What precedes each item, which is padded to a multiple of this. */
struct sr_queue_frame {
    _Atomic uint64_t size, ticket;
};

#endif
