/* _core.Queue: its life, its waiting and its counts. Items move in queue_items.c. */
#include "queue.h"

static PyObject *raise_closed(Queue *self)
{
    return PyErr_Format(PyExc_ValueError, "Queue %R is closed", self);
}

/* One whose unpickling could not find the queue tries again in its _attach(), which may raise. */
static Attachment *bound_attachment(Queue *self)
{
    if (!self->attachment && !self->closed)
        Py_XDECREF(PyObject_CallMethod((PyObject *)self, "_attach", NULL));
    if (!self->attachment && !PyErr_Occurred())
        raise_closed(self);
    return PyErr_Occurred() ? NULL : self->attachment;
}

Attachment *queue_bind_slowly(Queue *self)
{
    Attachment *attachment = bound_attachment(self);
    return attachment && self->closed ? (Attachment *)raise_closed(self) : attachment;
}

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

int parse_blocking(PyObject *block, PyObject *seconds, struct timeout *timeout)
{
    int blocks = block == Py_True ? 1 : PyObject_IsTrue(block);
    *timeout = (struct timeout){.seconds = blocks ? -1 : 0};
    if (blocks <= 0 || seconds == Py_None)
        return blocks < 0 ? -1 : 0;
    double number = PyFloat_AsDouble(seconds);
    timeout->seconds = number > 0 ? number : 0;
    if (number == -1 && PyErr_Occurred())
        return -1;
    return number == number ? 0 : parse_seconds(seconds, timeout); /* which refuses a NaN */
}

static int raise_late(enum sr_queue_event event)
{
    static const struct {
        enum error error;
        const char *text;
    } LATE[] = {[SR_QUEUE_ITEM] = {ERROR_EMPTY, "the queue is empty"},
                [SR_QUEUE_ROOM] = {ERROR_FULL, "the queue is full"},
                [SR_QUEUE_DONE] = {ERROR_TIMEOUT, "the queue still has unfinished tasks"}};
    PyErr_SetString(errors[LATE[event].error], LATE[event].text);
    return -1;
}

int queue_await(Queue *self, enum sr_queue_event event, struct timeout *timeout)
{
    Attachment *attachment = self->attachment;
    struct sr_queue_waiter waiter = sr_queue_waiter(attachment->core, event);
    waiter.endpoint.backoff = attachment->backoffs[event];
    if (!timeout->deadline)
        timeout->deadline = sr_deadline(timeout->seconds);
    int status = SR_AGAIN;
    while (status == SR_AGAIN) {
        if (PyErr_CheckSignals() || (event != SR_QUEUE_DONE && !queue_attachment(self)))
            return -1;
        if (event == SR_QUEUE_ITEM && Py_SIZE(attachment_undelivered(attachment)))
            return 0;
        sr_queue_tidy(attachment->core);
        PyThreadState *thread = timeout->seconds == 0 ? NULL : PyEval_SaveThread();
        status = sr_queue_wait(&waiter, timeout->deadline);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    attachment->backoffs[event] = waiter.endpoint.backoff;
    return status ? raise_late(event) : 0;
}

/* Returns the size, or -1 with an exception. */
static int64_t count_items(Queue *self)
{
    Attachment *attachment = bound_attachment(self);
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
    const struct sr_queue *q = bound_attachment(self) ? self->attachment->core : NULL;
    return q ? PyBool_FromLong(q->maxsize && sr_queue_size(q) >= q->maxsize) : NULL;
}

static PyObject *task_done(Queue *self, PyObject *Py_UNUSED(ignored))
{
    if (!bound_attachment(self))
        return NULL;
    return sr_queue_task_done(self->attachment->core)
               ? Py_NewRef(Py_None)
               : PyErr_Format(PyExc_ValueError, "task_done() called too many times");
}

static PyObject *join(Queue *self, PyObject *seconds)
{
    struct timeout timeout;
    if (parse_blocking(Py_True, seconds, &timeout) || !bound_attachment(self) ||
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
