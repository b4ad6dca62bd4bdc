/* _core.Client: the calls that Python makes. */
#include "client.h"

#include "../channel/flags.h"

static PyObject *leave(struct visit *visit, PyObject *result)
{
    client_exit(visit);
    return result;
}

static int enter_with(struct visit *visit, Client *client, PyObject *keywords)
{
    PyObject *seconds =
        keywords && PyDict_Size(keywords) ? PyDict_GetItemString(keywords, "timeout") : NULL;
    return parse_timeout(seconds ? seconds : Py_None, &visit->timeout) ||
           client_enter(visit, client);
}

static PyObject *read_request(struct visit *visit, unsigned method, PyObject *args,
                              PyObject *keywords)
{
    const struct sr_geometry *g = visit->core->geometry;
    if (method > g->plan.methods || !sr_request_record(g, method)->count)
        return PyErr_Format(
            PyExc_TypeError,
            "this server has no plain call, as serve() got no example=: use client.methods");
    PyObject *request = request_of(
        endpoint_codec(&visit->client->endpoint, sr_request_side(method)), args, keywords);
    if (request && client_check(visit))
        Py_CLEAR(request);
    return request;
}

static PyObject *round_trip(struct visit *visit, struct sr_request_head head, PyObject *value)
{
    struct sr_call call = {0};
    int64_t version;
    PyObject *reply =
        call_send(visit, &call, head, value, BLOCKING) || call_wait(visit, &call, REPLY)
            ? NULL
            : call_collect(visit, &call, &version);
    call_end(visit, &call);
    if (reply && head.operation == SR_CALL && versions_set(visit->client->versions, version))
        Py_CLEAR(reply);
    return reply;
}

static PyObject *call_method(Client *client, unsigned method, PyObject *args, PyObject *keywords)
{
    struct visit visit;
    if (enter_with(&visit, client, keywords))
        return NULL;
    struct sr_request_head head = {.operation = SR_CALL, .method = (uint8_t)method};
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
        parse_timeout(seconds, &visit.timeout) || client_enter(&visit, client))
        return NULL;
    bool sets = operation == SR_SET_PARAMS;
    if (client->endpoint.codecs[sets ? SR_PARAMS : SR_STATE])
        return leave(&visit, round_trip(&visit,
                                        (struct sr_request_head){.operation = sets ? SR_SET_PARAMS
                                                                                   : SR_GET_STATE},
                                        value));
    PyErr_SetString(errors[ERROR_MISUSE], sets ? "set_params() needs a server with params="
                                               : "get_state() needs a server with state=");
    return leave(&visit, NULL);
}

/* After a failed wait: a batcher that has gone can have a successor, while the channel lasts. */
static bool may_get_a_batcher(const struct visit *visit)
{
    bool gone = PyErr_ExceptionMatches(errors[ERROR_CLOSED]) ||
                PyErr_ExceptionMatches(errors[ERROR_PEER_DIED]);
    PyErr_Clear();
    return gone && !client_check(visit) && !sr_channel_check(visit->core->endpoint.segment, true);
}

/* The body of a thread that sends the requests which wait for a slot, and ends with the last. If
 * the channel fails, their results say so. */
static PyObject *pump(Client *client, PyObject *Py_UNUSED(ignored))
{
    struct visit visit = {.timeout.seconds = -1};
    if (!client_enter(&visit, client)) {
        while (call_wait(&visit, NULL, SLOTS) && may_get_a_batcher(&visit)) {
            Py_BEGIN_ALLOW_THREADS
            sr_os_nap(50 * SR_MS);
            Py_END_ALLOW_THREADS
        }
        client->pumping = false;
        client_exit(&visit);
    }
    PyErr_Clear();
    return Py_NewRef(Py_None);
}

static int start_pump(Client *client)
{
    client->pumping = true;
    PyObject *module = PyImport_ImportModule("_thread");
    PyObject *body = module ? PyObject_GetAttrString((PyObject *)client, "_pump") : NULL;
    PyObject *thread = body ? PyObject_CallMethod(module, "start_new_thread", "O()", body) : NULL;
    if (!thread)
        client->pumping = false;
    Py_XDECREF(module);
    Py_XDECREF(body);
    Py_XDECREF(thread);
    return thread ? 0 : -1;
}

static int send_pending(struct visit *visit, Pending *pending, unsigned method, PyObject *request,
                        enum delivery delivery)
{
    Client *client = visit->client;
    struct sr_request_head head = {.operation = SR_CALL, .method = (uint8_t)method};
    if (call_send(visit, &pending->call, head, request, delivery) ||
        (delivery == SUBMITTED && visit->core->first_parcel && !client->pumping &&
         start_pump(client))) {
        call_end(visit, &pending->call);
        return -1;
    }
    pending->client = (Client *)Py_NewRef((PyObject *)client);
    pending->forks = visit->forks;
    pending->claimed = true;
    pending->versions = versions_keep(client->versions);
    if (visit->core->geometry->flagged)
        client->current = pending;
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
    if (parse_index(given[1], 1 + SR_MAX_METHODS, &method))
        return NULL;
    Pending *pending = (Pending *)PyType_GenericAlloc(type, 0);
    if (!pending ||
        (staged ? client_enter(&visit, client) : enter_with(&visit, client, keywords))) {
        Py_XDECREF((PyObject *)pending);
        return NULL;
    }
    PyObject *request = read_request(&visit, method, args, keywords);
    if (!request || send_pending(&visit, pending, method, request, staged ? STAGED : SUBMITTED))
        Py_CLEAR(pending);
    Py_XDECREF(request);
    return leave(&visit, (PyObject *)pending);
}

/* Publishes, and without waiting says whether the channel has a reason to fail all that is open. */
static int poll_channel(struct sr_client *c)
{
    struct sr_waiter waiter;
    sr_waiter_begin(&waiter, c, NULL);
    int status = sr_waiter_aim(&waiter);
    if (!status)
        status = sr_waiter_wait(&waiter, 0);
    sr_waiter_end(&waiter);
    sr_client_publish(c);
    return status == SHM_RING_TIMEOUT ? SHM_RING_OK : status;
}

/* An event loop's turn: the keys of a dict whose values are Pendings that need wait no more. */
static PyObject *turn(Client *client, PyObject *waiting)
{
    struct visit visit = {0};
    PyObject *ready = PyList_New(0), *key, *pending;
    if (!ready || client_enter(&visit, client)) {
        Py_XDECREF(ready);
        return NULL;
    }
    int status = poll_channel(visit.core);
    for (Py_ssize_t at = 0; ready && PyDict_Next(waiting, &at, &key, &pending);) {
        const struct sr_call *open = &((Pending *)pending)->call;
        bool waits = !status && PyObject_TypeCheck(pending, pending_type) &&
                     ((Pending *)pending)->forks == visit.forks && open->state != SR_CALL_ENDED &&
                     !sr_call_is_answered(visit.core, open);
        if (!waits && PyList_Append(ready, key))
            Py_CLEAR(ready);
    }
    return leave(&visit, ready);
}

/* For a call that ended in an exception. If that came just after its reply, the reply is lost too.
 */
static PyObject *give_up(Client *client, PyObject *arg)
{
    Pending *pending = (Pending *)arg;
    struct sr_client *c = (struct sr_client *)client->endpoint.core;
    if (!PyObject_TypeCheck(arg, pending_type))
        return PyErr_Format(PyExc_TypeError, "expected a Pending");
    pending_give_up(pending);
    if (pending->reply && is_seated(&client->endpoint) &&
        sr_has_flags(c->geometry, &pending->call.head))
        sr_flags_take_back(c, &pending->call.head, true);
    return Py_NewRef(Py_None);
}

static PyObject *reset(Client *client, PyObject *args)
{
    const char *mask;
    Py_ssize_t rows;
    struct visit visit = {.timeout.seconds = -1};
    if (!PyArg_ParseTuple(args, "z#", &mask, &rows) || client_enter(&visit, client))
        return NULL;
    int status = sr_client_reset(visit.core, (const uint8_t *)mask, (size_t)rows);
    return leave(&visit, status ? raise_status(status, ERROR_TIMEOUT) : Py_NewRef(Py_None));
}

static PyObject *get_version(Client *client, void *Py_UNUSED(closure))
{
    return is_seated(&client->endpoint) && client->versions ? versions_get(client->versions)
                                                            : Py_NewRef(Py_None);
}

static PyObject *seat(Client *client, PyObject *Py_UNUSED(ignored))
{
    struct visit visit = {.timeout.seconds = -1};
    return client_enter(&visit, client) ? NULL : leave(&visit, Py_NewRef((PyObject *)client));
}

static void dealloc(Client *client)
{
    versions_drop(client->versions);
    endpoint_free_seat(&client->endpoint);
    free_object((PyObject *)client);
}

static PyMethodDef methods[] = {
    {"_call", METHOD(call_by_number), METH_VARARGS, NULL},
    {"_control", METHOD(control), METH_VARARGS, NULL},
    {"_submit", METHOD(submit), METH_FASTCALL, NULL},
    {"_pump", METHOD(pump), METH_NOARGS, NULL},
    {"_turn", METHOD(turn), METH_O, NULL},
    {"_give_up", METHOD(give_up), METH_O, NULL},
    {"_reset", METHOD(reset), METH_VARARGS, NULL},
    {"_seat", METHOD(seat), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"version", (getter)get_version, NULL,
     "The version of the weights that gave this thread or task its last reply, or None.", NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_call, call},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {Py_tp_dealloc, dealloc},
                              {0}};

PyType_Spec client_spec = {"shm_ring._core.Client", sizeof(Client), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
