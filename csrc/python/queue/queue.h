/* _core.Queue and _core.Attachment.
 *
 * An Attachment is all that one process has of one queue, and each Queue object there uses it. The
 * GIL is its lock: from reserve to commit, and from peek to take, a thread keeps the GIL and runs
 * no Python code. So no other thread, signal handler or fork ever finds it in the middle of either.
 */
#ifndef SR_PYTHON_QUEUE_H
#define SR_PYTHON_QUEUE_H

#include "../objects/parcel.h" /* first, as Python.h must be */

#include "../../queue/queue.h"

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
} Attachment;

typedef struct {
    PyObject_HEAD
    Attachment *attachment; /* NULL until it is bound */
    bool closed;
} Queue;

extern PyTypeObject *attachment_type;
extern PyType_Spec attachment_spec, queue_spec;
bool add_queues(PyObject *module);

static inline PyObject *attachment_undelivered(Attachment *self)
{
    if (self->forks != sr_os_forks) {
        self->forks = sr_os_forks;
        PyList_SetSlice(self->undelivered, 0, Py_SIZE(self->undelivered), NULL);
    }
    return self->undelivered;
}

/* Removes and returns the next of the undelivered items, or NULL if there is none. */
static HOT PyObject *pop_undelivered(Attachment *self)
{
    PyObject *undelivered = attachment_undelivered(self);
    Py_ssize_t count = Py_SIZE(undelivered);
    if (!count)
        return NULL;
    PyObject *item = Py_NewRef(PyList_GetItem(undelivered, count - 1));
    PyList_SetSlice(undelivered, count - 1, count, NULL);
    return item;
}

/* Before it lets go: puts `undelivered` back into the queue, even if that is full. */
void attachment_put_back(Attachment *self);

static inline void attachment_drop_user(Attachment *self)
{
    if (self->users == 1)
        attachment_put_back(self);
    if (!--self->users)
        sr_queue_let_go(self->core);
}

/* Its attachment, even if it has been closed since it was bound; or NULL with an exception. */
Attachment *queue_bound_attachment(Queue *self);

/* The attachment of an open queue, or NULL with an exception. Ask again after any Python code. */
Attachment *queue_bind_slowly(Queue *self);

static inline Attachment *queue_attachment(Queue *self)
{
    return self->attachment && !self->closed ? self->attachment : queue_bind_slowly(self);
}

/* An event loop waits on one thing for each object: on a Queue for an item, on its Attachment for
 * room. */
PyObject *attachment_announce(Attachment *self, enum sr_queue_event event);

/* As multiprocessing reads them. */
int parse_blocking(PyObject *block, PyObject *seconds, struct timeout *timeout);

/* Returns 0 when it is worth looking again, or raises Empty, Full or Timeout. */
int queue_await(Queue *self, enum sr_queue_event event, struct timeout *timeout);

PyObject *queue_put(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *queue_put_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *queue_get(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *queue_get_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names);

PyObject *queue_put_wrapped(Queue *self, PyObject *const *args, Py_ssize_t count);
PyObject *queue_take_packed(Queue *self, PyObject *const *args, Py_ssize_t count);
PyObject *queue_unpack(Queue *self, PyObject *pieces);

#endif
