/* The steps of a client's call: its arguments, sending, waiting and collecting. */
#ifndef SR_PYTHON_CALL_H
#define SR_PYTHON_CALL_H

#include "visit.h"

/* The request in a call's arguments, given a method that exists. */
PyObject *request_of(Codec *codec, PyObject *args, PyObject *keywords);

enum delivery {
    BLOCKING, /* the thread waits for its reply at once */
    SUBMITTED,
    STAGED,  /* by an event loop: it may not wait, and is published later */
    IN_TURN, /* by a greenlet, which waits for its reply: its scheduler publishes it */
};

/* Ends the request that a client with state or params has in flight, or raises. It is called only
 * once the new one has been found to fit. */
typedef int (*make_way_function)(struct Pending *current);

int call_send(struct visit *visit, struct sr_call *call, struct sr_request_head head,
              PyObject *value, enum delivery delivery, make_way_function make_way);
void call_end(struct visit *visit, struct sr_call *call);

enum awaited {
    REPLY,       /* the call is answered or ended */
    CAUGHT_UP,   /* the client is no longer behind */
    EMPTY_QUEUE, /* no request waits for a slot */
    ALL_REPLIES, /* the visit's client, or without one the seat, has no unanswered request */
};
int call_wait(struct visit *visit, const struct sr_call *call, enum awaited awaited);

/* Publishes, and without waiting says whether the channel has a reason to fail all that is open. */
int call_poll_channel(struct sr_client *c);

/* For the capsule that a scheduler was given: whether its greenlet has to go on waiting. */
bool call_is_still_awaited(const struct sr_client *c, PyObject *capsule);

/* Waits for ALL_REPLIES. A timeout or the channel's end is no error: the calls will meet those. */
int call_wait_for_all(struct visit *visit);

/* The reply of an answered call, and the version that gave it. */
PyObject *call_collect(struct visit *visit, struct sr_call *call, int64_t *version);

#endif
