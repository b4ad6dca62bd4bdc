/* _core.Client: the calls that Python makes. */
#include "call.h"
#include "pending.h"

#include "../endpoint/turns.h"

static PyObject *leave(struct visit *visit, PyObject *result)
{
    visit_exit(visit);
    return result;
}

static int enter_with(struct visit *visit, Client *client, PyObject *keywords)
{
    PyObject *seconds =
        keywords && PyDict_Size(keywords) ? PyDict_GetItemString(keywords, "timeout") : NULL;
    return parse_timeout(seconds ? seconds : Py_None, &visit->timeout) ||
           visit_client(visit, client);
}

static PyObject *read_request(struct visit *visit, unsigned method, PyObject *args,
                              PyObject *keywords)
{
    const struct sr_geometry *g = visit->core->geometry;
    if (method > g->plan.methods || !sr_request_record(g, method)->count)
        return PyErr_Format(
            PyExc_TypeError,
            "this server has no plain call, as serve() got no example=: use client.methods");
    PyObject *request =
        request_of(endpoint_codec(&visit->seat->endpoint, sr_request_side(method)), args, keywords);
    if (request && visit_check(visit))
        Py_CLEAR(request);
    return request;
}

/* The seat points to its calls, so none can lie on the stack; see turns.h. Even in a thread with no
 * scheduler, a signal handler or a finalizer may switch to another greenlet. */
static PyObject *round_trip(struct visit *visit, struct sr_request_head head, PyObject *value)
{
    struct sr_call *call = PyMem_Calloc(1, sizeof *call);
    if (!call)
        return PyErr_NoMemory();
    enum delivery delivery = waits_in_turns(&visit->timeout) ? IN_TURN : BLOCKING;
    int64_t version;
    PyObject *reply = call_send(visit, call, head, value, delivery, pending_make_way) ||
                              call_wait(visit, call, REPLY)
                          ? NULL
                          : call_collect(visit, call, &version);
    call_end(visit, call);
    PyMem_Free(call);
    if (reply && head.operation == SR_CALL && versions_set(visit->client->versions, version))
        Py_CLEAR(reply);
    return reply;
}

static struct sr_request_head call_head(unsigned method, double seconds)
{
    return (struct sr_request_head){
        .operation = SR_CALL, .method = (uint8_t)method, .patience_us = sr_patience_us(seconds)};
}

static PyObject *call_method(Client *client, unsigned method, PyObject *args, PyObject *keywords)
{
    struct visit visit;
    if (enter_with(&visit, client, keywords))
        return NULL;
    struct sr_request_head head = call_head(method, visit.timeout.seconds);
    PyObject *request = read_request(&visit, method, args, keywords);
    PyObject *reply = request ? round_trip(&visit, head, request) : NULL;
    Py_XDECREF(request);
    return leave(&visit, reply);
}

static PyObject *call(Client *client, PyObject *args, PyObject *keywords)
{
    return call_method(client, 0, args, keywords);
}

static PyObject *call_by_number(Client *client, PyObject *given)
{
    unsigned method;
    PyObject *args, *keywords;
    if (!PyArg_ParseTuple(given, "IO!O!", &method, &PyTuple_Type, &args, &PyDict_Type, &keywords))
        return NULL;
    return call_method(client, method, args, keywords);
}

static PyObject *control(Client *client, PyObject *args)
{
    int operation;
    PyObject *value, *seconds;
    struct visit visit;
    if (!PyArg_ParseTuple(args, "iOO", &operation, &value, &seconds) ||
        parse_timeout(seconds, &visit.timeout) || visit_client(&visit, client))
        return NULL;
    bool sets = operation == SR_SET_PARAMS;
    if (visit.seat->endpoint.codecs[sets ? SR_PARAMS : SR_STATE])
        return leave(&visit, round_trip(&visit,
                                        (struct sr_request_head){.operation = sets ? SR_SET_PARAMS
                                                                                   : SR_GET_STATE},
                                        value));
    PyErr_SetString(errors[ERROR_MISUSE], sets ? "set_params() needs a server with params="
                                               : "get_state() needs a server with state=");
    return leave(&visit, NULL);
}

static int start_pump(ClientSeat *seat)
{
    seat->pumping = true;
    PyObject *module = PyImport_ImportModule("_thread");
    PyObject *body = module ? PyObject_GetAttrString((PyObject *)seat, "_pump") : NULL;
    PyObject *thread = body ? PyObject_CallMethod(module, "start_new_thread", "O()", body) : NULL;
    if (!thread)
        seat->pumping = false;
    Py_XDECREF(module);
    Py_XDECREF(body);
    Py_XDECREF(thread);
    return thread ? 0 : -1;
}

static int send_pending(struct visit *visit, Pending *pending, struct sr_request_head head,
                        PyObject *request, enum delivery delivery)
{
    if (call_send(visit, &pending->call, head, request, delivery, pending_make_way)) {
        call_end(visit, &pending->call);
        return -1;
    }
    pending_adopt(pending, visit);
    bool needs_pump = delivery == SUBMITTED && visit->core->backlog.first && !visit->seat->pumping;
    if (needs_pump && start_pump(visit->seat)) {
        pending_give_up(pending);
        return -1;
    }
    return 0;
}

static PyObject *submit(Client *client, PyObject *const *given, Py_ssize_t count)
{
    if (count < 4 || !PyType_Check(given[0]) ||
        !PyType_IsSubtype((PyTypeObject *)given[0], pending_type) || !PyTuple_Check(given[2]) ||
        !PyDict_Check(given[3]))
        return PyErr_Format(PyExc_TypeError,
                            "expected a Pending class, a method, a tuple and a dict");
    PyTypeObject *type = (PyTypeObject *)given[0];
    PyObject *args = given[2], *keywords = given[3];
    bool staged = count > 4 && given[4] == Py_True;
    struct visit visit = {0};
    uint32_t method;
    struct timeout patience;
    if (parse_index(given[1], 1 + SR_MAX_METHODS, &method) ||
        parse_timeout(count > 5 ? given[5] : Py_None, &patience))
        return NULL;
    Pending *pending = (Pending *)PyType_GenericAlloc(type, 0);
    if (!pending ||
        (staged ? visit_client(&visit, client) : enter_with(&visit, client, keywords))) {
        Py_XDECREF((PyObject *)pending);
        return NULL;
    }
    PyObject *request = read_request(&visit, method, args, keywords);
    struct sr_request_head head = call_head(method, patience.seconds);
    if (!request || send_pending(&visit, pending, head, request, staged ? STAGED : SUBMITTED))
        Py_CLEAR(pending);
    Py_XDECREF(request);
    return leave(&visit, (PyObject *)pending);
}

static PyObject *reset(Client *client, PyObject *args)
{
    const char *mask;
    Py_ssize_t rows;
    struct visit visit = {.timeout.seconds = -1};
    if (!PyArg_ParseTuple(args, "z#", &mask, &rows) || visit_client(&visit, client))
        return NULL;
    int status = sr_flags_reset(&visit.core->flags, (const uint8_t *)mask, (size_t)rows);
    return leave(&visit, status ? raise_status(status, ERROR_TIMEOUT) : Py_NewRef(Py_None));
}

static PyObject *seat(Client *client, PyObject *args)
{
    PyObject *seconds = Py_None;
    struct visit visit;
    if (!PyArg_ParseTuple(args, "|O", &seconds) || parse_timeout(seconds, &visit.timeout) ||
        visit_client(&visit, client))
        return NULL;
    return leave(&visit, Py_NewRef((PyObject *)client));
}

/* The first half of a close. It can be interrupted, and the second cannot. */
static PyObject *drain(Client *client, PyObject *seconds)
{
    struct visit visit;
    if (parse_timeout(seconds, &visit.timeout))
        return NULL;
    client->closing = true;
    if (!client_is_seated(client) || client->seat->endpoint.closed)
        return Py_NewRef(Py_None);
    if (visit_client(&visit, client))
        return NULL;
    bool failed = call_wait_for_all(&visit) || (is_ours(&visit) && pendings_collect(&visit));
    return leave(&visit, failed ? NULL : Py_NewRef(Py_None));
}

static PyObject *close_client(Client *client, PyObject *failed)
{
    client->closing = client->closed = true;
    if (client_is_seated(client))
        sr_client_drop_queued(seat_core(client->seat), &client->sharer);
    pendings_close(client);
    if (client_is_seated(client)) {
        struct sr_doorbell own = client->seat->endpoint.core->bell;
        client->seat->closes++;
        sr_doorbell_ring(&own); /* for its threads and tasks that still wait */
    }
    client_leave_seat(client, failed == Py_True);
    return Py_NewRef(Py_None);
}

static PyObject *get_version(Client *client, void *Py_UNUSED(closure))
{
    return client_is_seated(client) ? versions_get(client->versions) : Py_NewRef(Py_None);
}

static PyObject *get_params(Client *client, void *Py_UNUSED(closure))
{
    return client->params ? Py_BuildValue("IO", client->params_rows, client->params)
                          : Py_NewRef(Py_None);
}

static PyObject *start_with_params(Client *client, PyObject *args)
{
    PyObject *params;
    if (!PyArg_ParseTuple(args, "IS", &client->params_rows, &params))
        return NULL;
    Py_XDECREF(client->params);
    client->params = Py_NewRef(params);
    return Py_NewRef(Py_None);
}

static void dealloc(Client *client)
{
    client_leave_seat(client, false);
    versions_drop(client->versions);
    Py_XDECREF(client->params);
    free_object((PyObject *)client);
}

static PyMethodDef methods[] = {
    {"_call", METHOD(call_by_number), METH_VARARGS, NULL},
    {"_control", METHOD(control), METH_VARARGS, NULL},
    {"_submit", METHOD(submit), METH_FASTCALL, NULL},
    {"_reset", METHOD(reset), METH_VARARGS, NULL},
    {"_seat", METHOD(seat), METH_VARARGS, NULL},
    {"_drain", METHOD(drain), METH_O, NULL},
    {"_leave", METHOD(close_client), METH_O, NULL},
    {"_start_with_params", METHOD(start_with_params), METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"version", (getter)get_version, NULL,
     "The version of the weights that gave this thread or task its last reply, or None.", NULL},
    {"_params", (getter)get_params, NULL, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew}, {Py_tp_call, call},
                              {Py_tp_methods, methods},       {Py_tp_getset, properties},
                              {Py_tp_dealloc, dealloc},       {0}};

PyType_Spec client_spec = {"shm_ring._core.Client", sizeof(Client), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
