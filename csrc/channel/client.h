/* The asking end of a channel: any number of calls on one seat.
 *
 *     sr_call_begin(c, &call, head, size);
 *     fill call.request;
 *     sr_call_send(c, &call);             as many as there are
 *     sr_client_publish(c);
 *     if (!sr_call_is_answered(c, &call)) wait;    see waiter.h
 *     sr_call_collect(c, &call, &reply);  then read the reply
 *     sr_call_end(c, &call);              at any point after its beginning
 *
 * A call takes the lowest free slot (slot.h), so a lone caller touches only the first. When none is
 * free, replies that nobody has collected are moved out, and if that frees none either, the request
 * waits in private memory, in order.
 *
 * Threads may share a client if they hold one lock around each of these functions. Filling a
 * request, reading a reply and waiting need none. A client with state or params has one call at a
 * time: it keeps a flag for each row until a request has carried it. */
#ifndef SR_CLIENT_H
#define SR_CLIENT_H

#include "slot.h"

enum sr_call_state {
    SR_CALL_ENDED, /* or not begun */
    SR_CALL_FILLING,
    SR_CALL_QUEUED, /* its request is in `parcel` */
    SR_CALL_SENT,   /* its request, and then its reply, are in `slot` */
    SR_CALL_MOVED,  /* its reply is in `moved` */
};

struct sr_call {
    _Atomic enum sr_call_state state; /* a waiter reads it without the lock */
    struct sr_request_head head;
    char *request;
    uint32_t slot;
    struct sr_parcel *parcel;
    char *moved;
    uint32_t readers; /* who are reading its reply where it lies */
    bool blocking;    /* a thread waits for it, and will probably ask again */
    bool collected;
};

/* A request that waits for a slot. */
struct sr_parcel {
    struct sr_parcel *next, *previous;
    struct sr_call *call; /* or NULL if nobody wants the reply */
    uint64_t size;
    _Alignas(16) char slot[]; /* the start of one */
};

struct sr_client {
    struct sr_endpoint endpoint;
    const struct sr_geometry *geometry;
    struct sr_lane_block *block;
    struct sr_reader_block *reader;
    char *lane;
    struct sr_doorbell batcher;

    /* A bit for each slot. `asked` is `published` with the staged ones flipped. */
    uint64_t asked[SR_SLOT_WORDS], published[SR_SLOT_WORDS];
    uint64_t taken[SR_SLOT_WORDS];
    uint64_t abandoned[SR_SLOT_WORDS]; /* taken, until an answer that nobody wants has come */
    uint64_t blocking[SR_SLOT_WORDS];
    uint32_t allocated, staged, calls;
    int64_t grow_after, last_asked_at;
    struct sr_parcel *first_parcel, *last_parcel;
    uint8_t staged_slots[SR_MAX_SLOTS];
    struct sr_call *call_in[SR_MAX_SLOTS];

    int64_t version;       /* of the last reply, or -1 */
    int64_t death_seen_at; /* of a server's batcher, or 0 */
    uint32_t epoch, params_rows;
    uint8_t flags[]; /* for each row's next request; then, as many again, for the one in flight */
};

int sr_client_new(const struct sr_segment *segment, struct sr_endpoint **endpoint);

/* Fails if the channel is finished, or if the request needs a state that is unknown. */
int sr_client_check(const struct sr_client *c, const struct sr_request_head *head);

/* Whether all that is open was given up on. A blocking call waits that out, so that retries do not
 * pile up; and SR_SET_PARAMS must, because it overwrites the params in the lane. */
bool sr_client_is_behind(const struct sr_client *c);

/* `head` gives the operation, method, rows and length, and `size` the bytes of the payload. */
int sr_call_begin(struct sr_client *c, struct sr_call *call, struct sr_request_head head,
                  uint64_t size);
void sr_call_send(struct sr_client *c, struct sr_call *call);

/* Moves waiting requests into free slots, and shows the batcher all that was sent. */
void sr_client_publish(struct sr_client *c);

/* Returns SHM_RING_OK, or SHM_RING_REMOTE_ERROR with the batcher's text, or SHM_RING_MISUSE if the
 * state was lost. While call->readers is raised, the reply stays where it is. */
int sr_call_collect(struct sr_client *c, struct sr_call *call, const char **reply);

/* Frees the call's slot, or gives it up. A request that still waits is dropped unless `deliver`. */
void sr_call_end(struct sr_client *c, struct sr_call *call, bool deliver);

/* The same for a call whose client has been freed, or is the parent process's. */
void sr_call_forget(struct sr_call *call);

/* A NULL mask means every row. */
int sr_client_reset(struct sr_client *c, const uint8_t *mask, size_t rows);

/* The slots of one word whose requests await their replies. */
static inline uint64_t sr_client_open(const struct sr_client *c, uint32_t word)
{
    /* [collect] pairs with [answer]: the reply is visible, and the request has been read. */
    uint64_t answered = atomic_load_explicit(&c->block->answered[word], memory_order_acquire);
    /* A staged one is open whatever the segment says, or rubbish could get it staged twice. */
    return (answered ^ c->asked[word]) | (c->published[word] ^ c->asked[word]);
}

static inline bool sr_call_is_answered(const struct sr_client *c, const struct sr_call *call)
{
    if (call->state != SR_CALL_SENT)
        return call->state == SR_CALL_MOVED;
    return !(sr_client_open(c, call->slot / 64) & sr_bit(call->slot));
}

#endif
