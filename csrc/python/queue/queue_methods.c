/* _core.Queue: its life and its counts. It waits in queue_wait.c, and items move in queue_items.c.
 */
#include "queue.h"

/* Returns False if the attachment has let go of its queue. */
static PyObject *bind(Queue *self, PyObject *argument)
{
    Attachment *attachment = (Attachment *)argument;
    if (!Py_IS_TYPE(argument, attachment_type))
        return PyErr_Format(PyExc_TypeError, "expected an Attachment");
    if (!self->attachment && !self->closed && attachment->core->segment.fd >= 0) {
        self->attachment = (Attachment *)Py_NewRef(argument);
        attachment->users++;
    }
    return PyBool_FromLong(self->attachment || self->closed);
}

static PyObject *get_attachment(Queue *self, PyObject *Py_UNUSED(ignored))
{
    return Py_XNewRef((PyObject *)queue_attachment(self));
}

static PyObject *announce(Queue *self, PyObject *Py_UNUSED(ignored))
{
    return self->attachment ? attachment_announce(self->attachment, SR_QUEUE_ITEM)
                            : Py_NewRef(Py_None);
}

static PyObject *close_queue(Queue *self, PyObject *Py_UNUSED(ignored))
{
    bool was_open = self->attachment && !self->closed;
    self->closed = true;
    if (was_open)
        attachment_drop_user(self->attachment);
    return Py_NewRef(Py_None);
}

static void dealloc(Queue *self)
{
    Py_DECREF(close_queue(self, NULL));
    Py_XDECREF((PyObject *)self->attachment);
    free_object((PyObject *)self);
}

/* Returns the size, or -1 with an exception. */
static int64_t count_items(Queue *self)
{
    Attachment *attachment = queue_bound_attachment(self);
    if (!attachment)
        return -1;
    struct sr_queue *q = attachment->core;
    uint64_t size = sr_queue_size(q) + (uint64_t)Py_SIZE(attachment_undelivered(attachment));
    if (!size)
        sr_queue_tidy(q);
    return (int64_t)sr_min(size, q->maxsize ? q->maxsize : INT64_MAX);
}

static PyObject *qsize(Queue *self, PyObject *Py_UNUSED(ignored))
{
    int64_t size = count_items(self);
    return size < 0 ? NULL : PyLong_FromLongLong(size);
}

static PyObject *empty(Queue *self, PyObject *Py_UNUSED(ignored))
{
    int64_t size = count_items(self);
    return size < 0 ? NULL : PyBool_FromLong(!size && sr_queue_is_empty(self->attachment->core));
}

static PyObject *full(Queue *self, PyObject *Py_UNUSED(ignored))
{
    const struct sr_queue *q = queue_bound_attachment(self) ? self->attachment->core : NULL;
    return q ? PyBool_FromLong(q->maxsize && sr_queue_size(q) >= q->maxsize) : NULL;
}

static PyObject *task_done(Queue *self, PyObject *Py_UNUSED(ignored))
{
    if (!queue_bound_attachment(self))
        return NULL;
    return sr_queue_task_done(self->attachment->core)
               ? Py_NewRef(Py_None)
               : PyErr_Format(PyExc_ValueError, "task_done() called too many times");
}

static PyObject *join(Queue *self, PyObject *seconds)
{
    struct timeout timeout;
    if (parse_blocking(Py_True, seconds, &timeout) || !queue_bound_attachment(self) ||
        queue_await(self, SR_QUEUE_DONE, &timeout))
        return NULL;
    return Py_NewRef(Py_None);
}

/* These two go through a subclass's own put and get, as multiprocessing's do. They are in C so that
 * no signal handler can run between taking an item and returning it. */
static PyObject *put_nowait(PyObject *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *names)
{
    static const struct signature SIGNATURE = {"put_nowait", 1, 1, 1, {KEY_OBJ}};
    PyObject *item = NULL;
    if (parse_arguments(&SIGNATURE, args, count, names, &item))
        return NULL;
    return PyObject_CallMethodObjArgs(self, members[PUT], item, Py_False, NULL);
}

static PyObject *get_nowait(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return PyObject_CallMethodObjArgs(self, members[GET], Py_False, NULL);
}

static PyMethodDef methods[] = {
    {"put", METHOD(queue_put), FAST_KEYWORDS,
     "put($self, obj, block=True, timeout=None)\n--\n\nCopy an object into the queue."},
    {"put_nowait", METHOD(put_nowait), FAST_KEYWORDS,
     "put_nowait($self, obj)\n--\n\nThe same as put(obj, False)."},
    {"put_many", METHOD(queue_put_many), FAST_KEYWORDS,
     "put_many($self, items, *, timeout=None)\n--\n\nPut each item. Return how many went in."},
    {"get", METHOD(queue_get), FAST_KEYWORDS,
     "get($self, block=True, timeout=None)\n--\n\nRemove and return the oldest item."},
    {"get_nowait", get_nowait, METH_NOARGS, "get_nowait($self)\n--\n\nThe same as get(False)."},
    {"get_many", METHOD(queue_get_many), FAST_KEYWORDS,
     "get_many($self, count, *, timeout=None)\n--\n\nWait for one item, then take up to count."},
    {"qsize", METHOD(qsize), METH_NOARGS, "qsize($self)\n--\n\nReturn the number of items."},
    {"empty", METHOD(empty), METH_NOARGS, "empty($self)\n--\n\nSay whether a get would wait."},
    {"full", METHOD(full), METH_NOARGS, "full($self)\n--\n\nSay whether a put would wait."},
    {"close", METHOD(close_queue), METH_NOARGS,
     "close($self)\n--\n\nEnd this object's puts and gets. Other holders carry on."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"_put_wrapped", METHOD(queue_put_wrapped), METH_FASTCALL, NULL},
    {"_take_packed", METHOD(queue_take_packed), METH_FASTCALL, NULL},
    {"_unpack", METHOD(queue_unpack), METH_O, NULL},
    {"_task_done", METHOD(task_done), METH_NOARGS, NULL},
    {"_join", METHOD(join), METH_O, NULL},
    {"_bind", METHOD(bind), METH_O, NULL},
    {"_announce", METHOD(announce), METH_NOARGS, NULL},
    {"_attachment", METHOD(get_attachment), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec queue_spec = {"shm_ring._core.Queue", sizeof(Queue), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
