/* _core.Client: the call, and its two halves for Pending. */
#include "../channel/client.h"
#include "endpoint.h"

typedef struct {
    Endpoint endpoint;
    /* Numbers each request of this object, so that a Pending collects none but its own. */
    unsigned long long serial;
    bool claimed; /* a Pending is still waiting for the request in flight */
} Client;

static int take_seat(const struct sr_segment *segment, const long long *Py_UNUSED(settings),
                     struct sr_endpoint **core)
{
    return sr_client_new(segment, core);
}

static const struct role ROLE = {"client", ERROR_TIMEOUT, take_seat};

static struct sr_client *core_of(Endpoint *self) { return (struct sr_client *)self->core; }

static int wait_once(struct sr_endpoint *core, uint64_t Py_UNUSED(amount), int64_t deadline)
{
    return sr_client_wait((struct sr_client *)core, deadline);
}

static int await_reply(Endpoint *self, struct timeout *timeout)
{
    return sr_client_is_answered(core_of(self)) ? 0 : endpoint_wait(self, wait_once, 0, timeout);
}

static int encode(Endpoint *self, Codec *codec, PyObject *value, uint32_t *rows)
{
    uint32_t most = core_of(self)->geometry->plan.rows;
    if (codec_encode(codec, value, most, &self->columns) || endpoint_check(self))
        return -1;
    if (most && self->columns.rows > most) {
        PyErr_Format(errors[ERROR_SPEC], "expected at most rows=%u rows, got %zd", most,
                     (Py_ssize_t)self->columns.rows);
        return -1;
    }
    *rows = most ? (uint32_t)self->columns.rows : 1;
    return 0;
}

static int send(Client *client, enum sr_operation operation, PyObject *value,
                struct timeout *timeout)
{
    Endpoint *self = &client->endpoint;
    struct sr_client *c = core_of(self);
    uint32_t rows = c->geometry->max_rows;
    if (c->in_flight && client->claimed) {
        PyErr_SetString(errors[ERROR_MISUSE], "this client has a request in flight: take its "
                                              "result() first, or use a second client to overlap");
        return -1;
    }
    Codec *codec = operation == SR_GET_STATE
                       ? NULL
                       : self->codecs[operation == SR_CALL ? SR_REQUEST : SR_PARAMS];
    if ((codec && encode(self, codec, value, &rows)) ||
        endpoint_status(self, sr_client_prepare(c, operation)) || await_reply(self, timeout))
        return -1;
    if (codec)
        COPYING(rows * codec->record->size,
                sr_record_pack(codec->record, c->request, self->columns.data, 0, rows));
    if (endpoint_check(self))
        return -1;
    client->serial++;
    client->claimed = false;
    sr_client_submit(c, operation, rows);
    return 0;
}

static PyObject *receive(Endpoint *self, struct timeout *timeout)
{
    struct sr_client *c = core_of(self);
    if (await_reply(self, timeout) || endpoint_status(self, sr_client_collect(c)))
        return NULL;
    if (c->operation == SR_SET_PARAMS)
        return Py_NewRef(Py_None);
    Codec *codec = self->codecs[c->operation == SR_CALL ? SR_REPLY : SR_STATE];
    if (!c->geometry->plan.rows)
        return codec_decode(codec, c->reply);
    PyObject *result = codec_allocate(codec, c->rows, &self->columns);
    if (result)
        COPYING(c->rows * codec->record->size,
                sr_record_unpack(codec->record, c->reply, self->columns.data, 0, c->rows));
    return result;
}

static PyObject *round_trip(Client *client, enum sr_operation operation, PyObject *value,
                            PyObject *seconds)
{
    Endpoint *self = &client->endpoint;
    struct timeout timeout;
    PyObject *result = NULL;
    if (parse_timeout(seconds, &timeout) || endpoint_enter_within(self, &ROLE, &timeout))
        return NULL;
    if (operation == SR_SET_PARAMS && !self->codecs[SR_PARAMS])
        PyErr_SetString(errors[ERROR_MISUSE], "set_params() needs a server with params=");
    else if (operation == SR_GET_STATE && !self->codecs[SR_STATE])
        PyErr_SetString(errors[ERROR_MISUSE], "get_state() needs a server with state=");
    else if (!send(client, operation, value, &timeout))
        result = receive(self, &timeout);
    endpoint_exit(self);
    return result;
}

static PyObject *call(Client *client, PyObject *args, PyObject *keywords)
{
    static const struct signature SIGNATURE = {"client", 1, 1, 2, {KEY_REQUEST, KEY_TIMEOUT}};
    Py_ssize_t given = PyTuple_Size(args), position = 0;
    PyObject *first = given ? PyTuple_GetItem(args, 0) : NULL, *name, *value;
    PyObject *values[] = {first, Py_None};
    while (keywords && PyDict_Next(keywords, &position, &name, &value))
        if (parse_keyword(&SIGNATURE, name, value, given ? 1 : 0, values))
            return NULL;
    if (given != 1 && parse_arguments(&SIGNATURE, &first, given, NULL, values))
        return NULL;
    return round_trip(client, SR_CALL, values[0], values[1]);
}

static PyObject *control(Client *client, PyObject *args)
{
    int operation;
    PyObject *value, *seconds;
    if (!PyArg_ParseTuple(args, "iOO", &operation, &value, &seconds))
        return NULL;
    return round_trip(client, operation == SR_SET_PARAMS ? SR_SET_PARAMS : SR_GET_STATE, value,
                      seconds);
}

static PyObject *submit(Client *client, PyObject *args)
{
    PyObject *request, *seconds;
    struct timeout timeout;
    if (!PyArg_ParseTuple(args, "OO", &request, &seconds) || parse_timeout(seconds, &timeout) ||
        endpoint_enter_within(&client->endpoint, &ROLE, &timeout))
        return NULL;
    int failed = send(client, SR_CALL, request, &timeout);
    client->claimed |= !failed;
    endpoint_exit(&client->endpoint);
    return failed ? NULL : PyLong_FromUnsignedLongLong(client->serial);
}

static bool is_in_flight(Client *client, unsigned long long serial)
{
    Endpoint *self = &client->endpoint;
    return serial == client->serial && self->core && self->forks == sr_os_forks &&
           core_of(self)->in_flight;
}

static PyObject *awaits(Client *client, PyObject *arg)
{
    unsigned long long serial = PyLong_AsUnsignedLongLong(arg);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_in_flight(client, serial));
}

static PyObject *result(Client *client, PyObject *args)
{
    Endpoint *self = &client->endpoint;
    unsigned long long serial;
    PyObject *seconds, *reply = NULL;
    struct timeout timeout;
    if (!PyArg_ParseTuple(args, "KO", &serial, &seconds) || parse_timeout(seconds, &timeout) ||
        endpoint_enter_within(self, &ROLE, &timeout))
        return NULL;
    if (is_in_flight(client, serial))
        reply = receive(self, &timeout);
    else
        PyErr_SetString(errors[ERROR_MISUSE],
                        "this request was given up on: its client has moved on");
    endpoint_exit(self);
    return reply;
}

static PyObject *unclaim(Client *client, PyObject *serial)
{
    if (PyLong_AsUnsignedLongLong(serial) == client->serial)
        client->claimed = false;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *reset(Endpoint *self, PyObject *args)
{
    const char *mask;
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(args, "z#", &mask, &rows) || endpoint_enter(self, &ROLE))
        return NULL;
    int failed =
        endpoint_status(self, sr_client_reset(core_of(self), (const uint8_t *)mask, (size_t)rows));
    endpoint_exit(self);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *get_version(Endpoint *self, void *Py_UNUSED(closure))
{
    if (!self->core || self->forks != sr_os_forks || core_of(self)->version < 0)
        return Py_NewRef(Py_None);
    return PyLong_FromLongLong(core_of(self)->version);
}

static PyObject *seat(Endpoint *self, PyObject *Py_UNUSED(ignored))
{
    return endpoint_seat(self, &ROLE);
}

static PyMethodDef methods[] = {
    {"_control", METHOD(control), METH_VARARGS, NULL},
    {"_submit", METHOD(submit), METH_VARARGS, NULL},
    {"_result", METHOD(result), METH_VARARGS, NULL},
    {"_unclaim", METHOD(unclaim), METH_O, NULL},
    {"_reset", METHOD(reset), METH_VARARGS, NULL},
    {"_seat", METHOD(seat), METH_NOARGS, NULL},
    {"_awaits", METHOD(awaits), METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"version", (getter)get_version, NULL,
     "The version of the weights that gave the last reply, or None before the first.", NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_call, call}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {0}};

PyType_Spec client_spec = {"shm_ring._core.Client", sizeof(Client), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
