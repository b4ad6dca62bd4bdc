/* _core.Client and _core.Pending, and what their files share.
 *
 * The GIL is the lock that the core's client asks for. Any number of threads may be inside a client
 * without state or params, each between client_enter() and client_exit(), and the last to leave a
 * closed one frees its seat. */
#ifndef SR_PYTHON_CLIENT_H
#define SR_PYTHON_CLIENT_H

#include "endpoint.h"

#include "../channel/waiter.h"

typedef struct Pending Pending;

typedef struct {
    Endpoint endpoint;
    unsigned users;
    unsigned long seater; /* the thread that is taking the seat */
    /* What follows belongs to the seat, and starts afresh with each. */
    struct versions *versions;
    Pending *current; /* borrowed: with state or params, the one request in flight */
    bool pumping;
} Client;

struct Pending {
    PyObject_HEAD
    Client *client; /* until its outcome is known */
    unsigned forks;
    struct sr_call call;
    bool claimed; /* nothing has raised in result(), so a next request would be a mistake */
    PyObject *reply, *error_type, *error_text;
    struct versions *versions;
    int64_t version;
};

extern PyTypeObject *pending_type;

/* One thread's stay in a client. Other code that runs meanwhile may fork, and the child return into
 * the call; it must then leave the seat alone. */
struct visit {
    Client *client;
    struct sr_client *core;
    unsigned forks;
    struct timeout timeout;
};

static inline bool is_seated(const Endpoint *self)
{
    return self->core && self->forks == sr_os_forks;
}

/* visit.c; visit->timeout is set before this. */
int client_enter(struct visit *visit, Client *client);
void client_exit(struct visit *visit);
int client_check(const struct visit *visit); /* as endpoint_check() */

static inline bool is_ours(const struct visit *visit) { return visit->forks == sr_os_forks; }

/* call.c: the steps of a call. */
enum delivery {
    BLOCKING, /* the thread waits for its reply at once */
    SUBMITTED,
    STAGED, /* by an event loop: it may not wait, and is published later */
};
int call_send(struct visit *visit, struct sr_call *call, struct sr_request_head head,
              PyObject *value, enum delivery delivery);
void call_end(struct visit *visit, struct sr_call *call);

/* Waits until the call is answered or ended, the client is no longer behind, or no request waits
 * for a slot. */
enum awaited { REPLY, ABANDONED, SLOTS };
int call_wait(struct visit *visit, const struct sr_call *call, enum awaited awaited);

/* The reply of an answered call, and the version that gave it. */
PyObject *call_collect(struct visit *visit, struct sr_call *call, int64_t *version);

/* The request in a call's arguments, given a method that exists. */
PyObject *request_of(Codec *codec, PyObject *args, PyObject *keywords);

/* pending.c */
void pending_give_up(Pending *pending);

/* version.c: `client.version`, which each thread and task has its own of. */
bool versions_init(void);
struct versions *versions_new(void);
struct versions *versions_keep(struct versions *versions);
void versions_drop(struct versions *versions);
int versions_set(struct versions *versions, int64_t version);
PyObject *versions_get(struct versions *versions);

#endif
