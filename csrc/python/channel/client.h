/* _core.Client, and one thread's visit to it.
 *
 * A client is a handle, and makes its calls on a ClientSeat, which it may share; see client_seat.h.
 * The GIL is the lock that the core's client asks for. Any number of threads may be inside a seat
 * without state or params, each between an entry and visit_exit(), and the last to leave a closed
 * one frees it. */
#ifndef SR_PYTHON_CLIENT_H
#define SR_PYTHON_CLIENT_H

#include "client_seat.h"
#include "version.h"

typedef struct {
    PyObject_HEAD
    bool closing; /* it takes no new request */
    bool closed;
    struct Pending *pendings; /* borrowed: those whose calls have not ended */
    PyObject *params;         /* the records that were set, as bytes; or NULL */
    uint32_t params_rows;

    /* What follows starts afresh in each process. */
    ClientSeat *seat; /* NULL until the first use */
    struct sr_sharer sharer;
    struct versions *versions;
} Client;

#endif
