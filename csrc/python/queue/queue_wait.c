/* What a Queue's methods begin with: finding its attachment, and waiting on it. */
#include "queue.h"

#include "../endpoint/turns.h"

static PyObject *raise_closed(Queue *self)
{
    return PyErr_Format(PyExc_ValueError, "Queue %R is closed", self);
}

/* One whose unpickling could not find the queue tries again in its _attach(), which may raise. */
Attachment *queue_bound_attachment(Queue *self)
{
    if (!self->attachment && !self->closed)
        Py_XDECREF(PyObject_CallMethod((PyObject *)self, "_attach", NULL));
    if (!self->attachment && !PyErr_Occurred())
        raise_closed(self);
    return PyErr_Occurred() ? NULL : self->attachment;
}

Attachment *queue_bind_slowly(Queue *self)
{
    Attachment *attachment = queue_bound_attachment(self);
    return attachment && self->closed ? (Attachment *)raise_closed(self) : attachment;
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
    struct turn turn = {0};
    bool in_turns = waits_in_turns(timeout);
    int status = SR_AGAIN;
    while (status == SR_AGAIN) {
        if (PyErr_CheckSignals() || (event != SR_QUEUE_DONE && !queue_attachment(self)))
            return -1;
        if (event == SR_QUEUE_ITEM && Py_SIZE(attachment_undelivered(attachment)))
            return 0;
        sr_queue_tidy(attachment->core);
        if (in_turns && sr_os_now() < timeout->deadline) {
            if (!sr_queue_wait(&waiter, POLL))
                return 0;
            if (turn_pass(&turn, (PyObject *)attachment, &waiter.endpoint.bell, timeout->deadline))
                return -1;
            continue;
        }
        PyThreadState *thread = timeout->seconds == 0 ? NULL : PyEval_SaveThread();
        status = sr_queue_wait(&waiter, timeout->deadline);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    attachment->backoffs[event] = waiter.endpoint.backoff;
    return status ? raise_late(event) : 0;
}
