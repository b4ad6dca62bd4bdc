/* What Python asks of a ClientSeat, on behalf of all the clients that share it. */
#include "call.h"
#include "pending.h"

#include "../../channel/closing.h"
#include "../endpoint/turns.h"

static PyObject *leave(struct visit *visit, PyObject *result)
{
    visit_exit(visit);
    return result;
}

/* After a failed wait: a batcher that has gone can have a successor, while the channel lasts. */
static bool may_get_a_batcher(const struct visit *visit)
{
    bool gone = PyErr_ExceptionMatches(errors[ERROR_CLOSED]) ||
                PyErr_ExceptionMatches(errors[ERROR_PEER_DIED]);
    PyErr_Clear();
    return gone && !visit_check(visit) && !sr_channel_check(visit->core->endpoint.segment, true);
}

/* The body of a thread that sends the requests which wait for a slot, and ends with the last. If
 * the channel fails, their results say so. */
static PyObject *pump(ClientSeat *seat, PyObject *Py_UNUSED(ignored))
{
    struct visit visit = {.timeout.seconds = -1};
    if (!visit_seat(&visit, seat)) {
        while (call_wait(&visit, NULL, EMPTY_QUEUE) && may_get_a_batcher(&visit))
            if (pause_for(50 * SR_MS))
                break;
        sr_client_drop_queued(visit.core, NULL);
        seat->pumping = false;
        visit_exit(&visit);
    }
    PyErr_Clear();
    return Py_NewRef(Py_None);
}

static PyObject *poll_seat(ClientSeat *seat, PyObject *Py_UNUSED(ignored))
{
    struct visit visit = {0};
    if (visit_seat(&visit, seat))
        return NULL;
    if (endpoint_status(&seat->endpoint, call_poll_channel(visit.core)))
        return leave(&visit, NULL);
    const struct sr_queued *first = sr_backlog_first_fresh(&visit.core->backlog);
    while (first && first->early)
        first = first->next;
    int64_t asked_at = first ? ((const struct sr_request_head *)first->slot)->asked_at : SR_NEVER;
    return leave(&visit, Py_BuildValue("Lk", (long long)asked_at, seat->closes));
}

static bool must_wait(const ClientSeat *seat, PyObject *object)
{
    if (PyCapsule_CheckExact(object))
        return is_seated(&seat->endpoint) && call_is_still_awaited(seat_core(seat), object);
    const Pending *pending = (Pending *)object;
    return PyObject_TypeCheck(object, pending_type) && pending->seat == seat &&
           is_seated(&seat->endpoint) && !sr_call_is_answered(seat_core(seat), &pending->call);
}

static PyObject *ready(ClientSeat *seat, PyObject *waiting)
{
    PyObject *keys = PyList_New(0), *key, *pending;
    for (Py_ssize_t at = 0; keys && PyDict_Next(waiting, &at, &key, &pending);)
        if (!must_wait(seat, pending) && PyList_Append(keys, key))
            Py_CLEAR(keys);
    return keys;
}

static PyObject *drain(ClientSeat *seat, PyObject *seconds)
{
    struct visit visit;
    if (parse_timeout(seconds, &visit.timeout))
        return NULL;
    seat->closing = true;
    if (!is_seated(&seat->endpoint) || seat->endpoint.closed)
        return Py_NewRef(Py_None);
    if (visit_seat(&visit, seat))
        return NULL;
    return leave(&visit, call_wait_for_all(&visit) ? NULL : Py_NewRef(Py_None));
}

static PyObject *get_batcher(ClientSeat *seat, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(seat->batcher);
}

static void dealloc(ClientSeat *seat)
{
    seat_unlist(seat);
    endpoint_free_seat(&seat->endpoint);
    free_object((PyObject *)seat);
}

static PyMethodDef methods[] = {
    {"_pump", METHOD(pump), METH_NOARGS, NULL},
    {"_poll", METHOD(poll_seat), METH_NOARGS, NULL},
    {"_ready", METHOD(ready), METH_O, NULL},
    {"_drain", METHOD(drain), METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {{"_batcher", (getter)get_batcher, NULL, NULL, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_methods, methods}, {Py_tp_getset, properties}, {Py_tp_dealloc, dealloc}, {0}};

PyType_Spec client_seat_spec = {"shm_ring._core.ClientSeat", sizeof(ClientSeat), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

/* The closing thread may be the one whose event loop would have sent what its seats still hold. */
static PyObject *drain_channel(PyObject *Py_UNUSED(module), PyObject *args)
{
    Segment *segment;
    if (!PyArg_ParseTuple(args, "O!", segment_type, &segment))
        return NULL;
    sr_channel_begin_closing(segment->core);
    for (ClientSeat *seat = NULL; (seat = seat_next_on(segment, seat));)
        if (is_seated(&seat->endpoint))
            sr_client_publish(seat_core(seat));
    return PyBool_FromLong(sr_channel_is_drained(segment->core));
}

static PyObject *free_channel_memory(PyObject *Py_UNUSED(module), PyObject *args)
{
    Segment *segment;
    if (!PyArg_ParseTuple(args, "O!", segment_type, &segment))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    sr_channel_free_memory(segment->core);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

PyMethodDef closing_functions[] = {
    {"drain_channel", drain_channel, METH_VARARGS, NULL},
    {"free_channel_memory", free_channel_memory, METH_VARARGS, NULL},
    {0},
};
