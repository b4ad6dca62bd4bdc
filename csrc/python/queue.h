/* The module shm_ring._core.queues.
 *
 * A Holding is all that one process has of one queue, and each Queue object there uses it. The GIL
 * is its lock: from reserve to commit, and from peek to take, a thread keeps the GIL and runs no
 * Python code. So no other thread, signal handler or fork ever finds it in the middle of either. */
#ifndef SR_PYTHON_QUEUE_H
#define SR_PYTHON_QUEUE_H

#include "parcel.h" /* first, as Python.h must be */

#include "../queue/queue.h"

typedef struct {
    PyObject_HEAD
    struct sr_queue *core;
    PyObject *helper;
    PyObject *weak_references;
    Py_ssize_t users; /* open Queue objects, and gets that hold an item; the last lets go */
    /* Items that were taken and not handed over, as an exception came between. The last is the
     * next. Each is its pieces, or once it has been unpacked a tuple of its object. */
    PyObject *undelivered;
    unsigned forks; /* sr_os_forks, in the process that took those */
    struct sr_backoff backoffs[SR_QUEUE_EVENTS];
    struct sr_endpoint pacer;
} Holding;

typedef struct {
    PyObject_HEAD
    Holding *holding; /* NULL until it is bound */
    bool closed;
} Queue;

extern PyTypeObject *holding_type;
extern PyType_Spec holding_spec, queue_spec;
bool add_queues(PyObject *module);

static inline PyObject *holding_undelivered(Holding *self)
{
    if (self->forks != sr_os_forks) {
        self->forks = sr_os_forks;
        PyList_SetSlice(self->undelivered, 0, Py_SIZE(self->undelivered), NULL);
    }
    return self->undelivered;
}

/* Before it lets go: puts `undelivered` back into the queue, even if that is full. */
void holding_put_back(Holding *self);

static inline void holding_drop_user(Holding *self)
{
    if (self->users == 1)
        holding_put_back(self);
    if (!--self->users)
        sr_queue_let_go(self->core);
}

/* The holding of an open queue, or NULL with an exception. Ask again after any Python code. */
Holding *queue_bind_slowly(Queue *self);

static inline Holding *queue_holding(Queue *self)
{
    return self->holding && !self->closed ? self->holding : queue_bind_slowly(self);
}

/* An event loop waits on one thing for each object: on a Queue for an item, on its Holding for
 * room. */
PyObject *holding_announce(Holding *self, enum sr_queue_event event);

/* As multiprocessing reads them. */
int parse_blocking(PyObject *block, PyObject *seconds, struct timeout *timeout);

/* Returns 0 when it is worth looking again, or raises Empty, Full or Timeout. */
int queue_await(Queue *self, enum sr_queue_event event, struct timeout *timeout);

PyObject *queue_put(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *queue_put_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *queue_get(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *queue_get_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);

#endif
