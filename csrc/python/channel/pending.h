/* _core.Pending: a submitted call. It keeps its outcome, so no exception can lose that, and it runs
 * no Python code when it is dropped, unless its request has a descriptor to withdraw. */
#ifndef SR_PYTHON_PENDING_H
#define SR_PYTHON_PENDING_H

#include "visit.h"

typedef struct Pending Pending;

struct Pending {
    PyObject_HEAD
    Client *client;           /* until its outcome is known */
    ClientSeat *seat;         /* until its call has ended */
    Pending *next, *previous; /* among the client's, for as long */
    unsigned forks;
    struct sr_call call;
    bool claimed;      /* nothing has raised in result(), so a next request would be a mistake */
    bool closed;       /* its client was closed before the reply came */
    bool is_delivered; /* its call has ended, and its request is still to run */
    PyObject *reply, *error_type, *error_text;
    struct versions *versions;
    int64_t version;
};

extern PyTypeObject *pending_type;

/* For one whose call has just been sent. */
void pending_adopt(Pending *pending, const struct visit *visit);

/* Withdraws its request. */
void pending_give_up(Pending *pending);

/* The same, for the sake of a new request; but it raises if somebody still counts on this one. */
int pending_make_way(Pending *pending);

/* Before a client closes: gives each of its Pendings that has been answered its outcome. */
int pendings_collect(struct visit *visit);

/* As it closes: ends the rest. Their requests still run, if they have reached a slot. */
void pendings_close(Client *client);

#endif
