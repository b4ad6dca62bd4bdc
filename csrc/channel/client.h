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
 * free, replies that nobody has collected are moved out (reply.h), and if that frees none either,
 * the request waits in private memory (backlog.h).
 *
 * Threads may share a client if they hold one lock around each of these functions. Filling a
 * request, reading a reply and waiting need none. A client with state or params has one call at a
 * time: it keeps a flag for each row until a request has carried it. */
#ifndef SR_CLIENT_H
#define SR_CLIENT_H

#include "backlog.h"
#include "flags.h"
#include "reply.h"

enum sr_call_state {
    SR_CALL_ENDED, /* or not begun */
    SR_CALL_FILLING,
    SR_CALL_QUEUED, /* its request is in `queued` */
    SR_CALL_SENT,   /* its request, and then its reply, are in `slot` */
    SR_CALL_MOVED,  /* its reply is in `moved` */
};

struct sr_call {
    _Atomic enum sr_call_state state; /* a waiter reads it without the lock */
    struct sr_request_head head;
    char *request;
    uint32_t slot;
    struct sr_queued *queued;
    struct sr_moved moved;
    uint64_t object_bytes; /* the most that a reply which is an object can have, once collected */
    uint32_t readers;      /* who are reading its reply where it lies */
    bool collected;
    bool passed_over; /* the batcher has said that it would be late */

    /* The caller may set these three before it sends the call. */
    struct sr_sharer *sharer;
    void *held;    /* anything that it keeps for the request; the core never reads it */
    bool blocking; /* a thread waits for it, and will probably ask again */

    bool reply_lost; /* the caller sets it, if it collected the reply and could not pass it on */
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
    uint64_t withdrawn[SR_SLOT_WORDS];
    uint64_t overflowed[SR_SLOT_WORDS];    /* its request may have; see overflow.h */
    uint64_t may_ask_again[SR_SLOT_WORDS]; /* its caller may, once it has the reply */
    uint32_t staged, calls;
    bool shows_backlog; /* as in the lane's block */
    int64_t last_asked_at;
    int64_t version;       /* of the last reply, or -1 */
    int64_t death_seen_at; /* of a server's batcher, or 0 */
    struct sr_backlog backlog;
    struct sr_sharers sharers;
    struct sr_flags flags;
    uint8_t staged_slots[SR_MAX_SLOTS];
    struct sr_call *call_in[SR_MAX_SLOTS];
    uint64_t sharer_in[SR_MAX_SLOTS]; /* the number of the one who asked, or 0 */
    struct sr_room room;
    uint8_t flag_memory[];
};

int sr_client_new(const struct sr_segment *segment, struct sr_endpoint **endpoint);

/* The same, with a seat on this batcher if it has one free. */
int sr_client_new_on(const struct sr_segment *segment, uint32_t batcher,
                     struct sr_endpoint **endpoint);

/* Before the first call: starts from these records of params, as if they had been set. */
int sr_client_adopt_params(struct sr_client *c, const char *params, uint32_t rows);

/* Fails if the channel takes no more requests, or if this one needs a state that is unknown. */
int sr_client_check(const struct sr_client *c, const struct sr_request_head *head);

/* With state or params: whether the request in the one slot was given up on, and is still open.
 * SR_SET_PARAMS must wait that out, because it overwrites the params in the lane. */
bool sr_client_is_behind(const struct sr_client *c);

/* `head` gives the operation, method, rows and length, and `size` the bytes of the payload. */
int sr_call_begin(struct sr_client *c, struct sr_call *call, struct sr_request_head head,
                  uint64_t size);
void sr_call_send(struct sr_client *c, struct sr_call *call);

/* Moves waiting requests into free slots, and shows the batcher all that was sent. */
void sr_client_publish(struct sr_client *c);

/* In place of that: tells whoever closes the channel that there is more to be published. */
void sr_client_publish_later(struct sr_client *c);

/* Returns SHM_RING_OK, or SHM_RING_REMOTE_ERROR with the batcher's text, or SHM_RING_MISUSE if the
 * state was lost, or SHM_RING_TIMEOUT if it was passed over. While call->readers is raised, the
 * reply stays where it is. */
int sr_call_collect(struct sr_client *c, struct sr_call *call, const char **reply);

/* Frees the call's slot, or gives it up. An unanswered request is withdrawn, unless `deliver`. */
void sr_call_end(struct sr_client *c, struct sr_call *call, bool deliver);

/* The same for a call whose client has been freed, or is the parent process's. */
void sr_call_forget(struct sr_call *call);

/* These take one sharer, or NULL for all. The first says whether a request is yet to be answered,
 * and has not been withdrawn. The second drops those that wait for a slot and have no call. */
bool sr_client_has_unanswered(const struct sr_client *c, const struct sr_sharer *sharer);
void sr_client_drop_queued(struct sr_client *c, const struct sr_sharer *sharer);

/* A sharer joins with sr_sharers_join(), and leaves with this. */
void sr_client_remove_sharer(struct sr_client *c, struct sr_sharer *sharer);

/* A timeout as a request's head carries it. One of over an hour counts as none. */
static inline uint32_t sr_patience_us(double seconds)
{
    return seconds > 0 && seconds < 3600 ? (uint32_t)(seconds * 1e6) + 1 : 0;
}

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
