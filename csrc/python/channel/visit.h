/* One thread's stay in a client's seat. Other code that runs meanwhile may close the client, or may
 * fork, and the child return into the call; it must then leave the seat alone. */
#ifndef SR_PYTHON_VISIT_H
#define SR_PYTHON_VISIT_H

#include "client.h"

struct visit {
    Client *client; /* or NULL, if it is on behalf of all that share the seat */
    ClientSeat *seat;
    struct sr_client *core;
    unsigned forks;
    struct timeout timeout; /* this is set before the entry */
};

/* Finds the client a seat, if it has none in this process. */
int visit_client(struct visit *visit, Client *client);

/* Raises Closed unless the seat has been taken, and is still open. */
int visit_seat(struct visit *visit, ClientSeat *seat);

void visit_exit(struct visit *visit);

static inline bool is_ours(const struct visit *visit) { return visit->forks == sr_os_forks; }

int visit_raise_closed(const struct visit *visit);

/* To be asked after anything that may have let other code run. */
static inline int visit_check(const struct visit *visit)
{
    bool closed = visit->seat->endpoint.closed || (visit->client && visit->client->closed);
    return closed || !is_ours(visit) ? visit_raise_closed(visit) : 0;
}

/* The same before a request is sent, for which a close that has only begun is a reason to fail. */
static inline int visit_check_open(const struct visit *visit)
{
    bool closing = visit->client->closing || visit->seat->closing;
    return closing ? visit_raise_closed(visit) : visit_check(visit);
}

/* Whether the client has been seated in this process, and the seat has not been freed since. */
static inline bool client_is_seated(const Client *client)
{
    return client->seat && client->sharer.number && is_seated(&client->seat->endpoint);
}

/* Takes the client off its seat. With `failed`, a seat that this closes counts as lost. */
void client_leave_seat(Client *client, bool failed);

int raise_client_closed(void);

#endif
