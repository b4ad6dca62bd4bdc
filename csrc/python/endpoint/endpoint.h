/* _core.Endpoint: the life of a seat in Python. It is taken at first use, taken anew in a forked
 * child, and guarded against a second thread. Every method of a subtype goes
 *
 *     if (endpoint_enter(self, &ROLE)) return NULL;
 *     ...
 *     endpoint_exit(self);
 *
 * The GIL protects all the flags here. A client lets several threads in; see client.h. */
#ifndef SR_PYTHON_ENDPOINT_H
#define SR_PYTHON_ENDPOINT_H

#include "../records/codec.h"

typedef struct Endpoint Endpoint;

struct role {
    const char *name;
    enum error late; /* what a timeout raises */
    /* Called without the GIL. `settings` are the integers that the Python class's _open() gave. */
    int (*take_seat)(const struct sr_segment *segment, const long long *settings,
                     struct sr_endpoint **core);
};

struct Endpoint {
    PyObject_HEAD
    struct sr_endpoint *core; /* NULL while it has no seat */
    const struct role *role;
    unsigned
        forks; /* sr_os_forks when it was last entered; no other process may use what follows */
    enum { IDLE, CALLING, LENDING } activity;
    bool closed;
    Segment *segment;
    Codec *codecs[SR_SIDES];
    PyObject *all_codecs; /* a tuple, which goes on with the methods' */
    PyObject *pickler;    /* dumps or loads, on a ring of objects */
    /* A consumer's: a spilled object that it took, and could neither hand over nor put back. */
    PyObject *undelivered;
    struct columns columns;
    PyObject *loan; /* borrowed; the one that is LENDING */
};

int endpoint_enter_slowly(Endpoint *self, const struct role *role, struct timeout *timeout);
void endpoint_free_seat(Endpoint *self);
int endpoint_raise_closed(Endpoint *self);

/* Leaves the seat, and frees it unless a call is inside. */
void endpoint_close(Endpoint *self, bool failed);

/* Borrowed; NULL for a side without fields. */
static inline Codec *endpoint_codec(const Endpoint *self, uint32_t side)
{
    return side < SR_SIDES ? self->codecs[side] : (Codec *)PyTuple_GetItem(self->all_codecs, side);
}

/* A wait for a seat counts against the timeout, which may be NULL. */
static inline int endpoint_enter_within(Endpoint *self, const struct role *role,
                                        struct timeout *timeout)
{
    if (!self->core || self->activity != IDLE || self->forks != sr_os_forks)
        return endpoint_enter_slowly(self, role, timeout);
    self->activity = CALLING;
    return 0;
}

static inline int endpoint_enter(Endpoint *self, const struct role *role)
{
    return endpoint_enter_within(self, role, NULL);
}

/* A close() from elsewhere, during the call, leaves the seat to be freed here. */
static inline void endpoint_exit(Endpoint *self)
{
    columns_release(&self->columns);
    self->activity = IDLE;
    if (self->closed)
        endpoint_free_seat(self);
}

/* Code that runs inside a call (a signal handler, say) can fork, and the child can return into the
 * call, perhaps after using or closing the endpoint there. It must then leave the seat alone. */
static inline bool endpoint_is_ours(const Endpoint *self)
{
    return self->forks == sr_os_forks && self->activity != IDLE;
}

/* To be asked before a commit, and after anything that may have let other code run. */
static inline int endpoint_check(Endpoint *self)
{
    return self->closed || !endpoint_is_ours(self) ? endpoint_raise_closed(self) : 0;
}

/* Raises what a status of the core stands for, and returns -1; or returns 0 for SHM_RING_OK. */
static inline int endpoint_status(Endpoint *self, int status)
{
    if (status)
        raise_status(status, self->role->late);
    return status ? -1 : 0;
}

/* Repeats one of the core's waits without the GIL, answering signals in between. Where
 * greenlets take turns the deadline is POLL, and SR_AGAIN asks for the next poll to come soon. */
typedef int (*wait_step)(struct sr_endpoint *core, uint64_t amount, int64_t deadline);
int endpoint_wait(Endpoint *self, wait_step step, uint64_t amount, struct timeout *timeout);

/* For a __next__ that failed: only the end of the stream or a close() stops an iteration. What was
 * raised once a message had `arrived`, by unpickling it, must not. */
void endpoint_end_iteration(const Endpoint *self, bool arrived);

/* The body of each subtype's __enter__. */
PyObject *endpoint_seat(Endpoint *self, const struct role *role);

/* What reserve() and borrow() return: a context manager during which the endpoint is LENDING. */
typedef struct Loan Loan;

struct loan_terms {
    const struct role *role;
    PyObject *(*lend)(Loan *loan);           /* waits, and returns the views */
    int (*end_loan)(Loan *loan, bool clean); /* `clean` unless the block raised */
};

struct Loan {
    PyObject_HEAD
    Endpoint *endpoint;
    const struct loan_terms *terms;
    struct timeout timeout;
    uint64_t size, units;
    bool latest, cancelled;
};

Loan *loan_new(Endpoint *endpoint, const struct loan_terms *terms, PyObject *timeout);

#endif
