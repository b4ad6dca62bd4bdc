/* _core.ClientSeat: a seat of a channel, and which of a process's clients use it.
 *
 * A client with state or params has a seat to itself. The others take turns: each goes to the next
 * batcher, and shares the process's one seat there. A seat is closed when its last client has gone
 * and it has nothing left to send. */
#ifndef SR_PYTHON_CLIENT_SEAT_H
#define SR_PYTHON_CLIENT_SEAT_H

#include "../endpoint/endpoint.h"

#include "../../channel/waiter.h"

typedef struct ClientSeat ClientSeat;

struct ClientSeat {
    Endpoint endpoint;
    unsigned visitors;
    unsigned long seater;    /* the thread that is taking the seat */
    struct Pending *current; /* borrowed: with state or params, the one request in flight */
    bool pumping;
    bool closing;         /* the process is ending, so it takes no new request */
    unsigned long closes; /* how many of its clients have been closed */

    Segment *home; /* NULL until it is listed */
    unsigned listed_forks;
    unsigned clients;
    uint32_t turn;
    int batcher; /* on which it would like to be, or -1 for any */
    ClientSeat *next, *previous;
};

extern PyTypeObject *client_seat_type;

static inline bool is_seated(const Endpoint *self)
{
    return self->core && self->forks == sr_os_forks;
}

static inline struct sr_client *seat_core(const ClientSeat *seat)
{
    return (struct sr_client *)seat->endpoint.core;
}

/* The seat for a new client: one that the process has, or else `spare`. The result is borrowed. */
ClientSeat *seat_choose(ClientSeat *spare, Segment *segment);

/* Once the seat has been taken: the process's later clients go on from its batcher. */
void seat_note_taken(ClientSeat *seat);

/* Another seat of the same channel that has been taken and may be shared, or NULL. Borrowed. */
ClientSeat *seat_sibling(const ClientSeat *seat);

/* The process's next open seat on the segment, or with NULL its first. Borrowed. */
ClientSeat *seat_next_on(const Segment *segment, const ClientSeat *after);

/* Closes the seat if no client uses it, and no request waits in it. */
void seat_close_if_unused(ClientSeat *seat, bool failed);

void seat_unlist(ClientSeat *seat);

#endif
