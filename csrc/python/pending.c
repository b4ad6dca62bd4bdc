/* _core.Pending: a submitted call. It keeps its outcome, so no exception can lose that, and it runs
 * no Python code when it is dropped. */
#include "client.h"

PyTypeObject *pending_type;

static void end_call(Pending *self, bool deliver)
{
    Client *client = self->client;
    if (client && self->forks == sr_os_forks && client->endpoint.core)
        sr_call_end((struct sr_client *)client->endpoint.core, &self->call, deliver);
    else
        sr_call_forget(&self->call);
    if (client && client->current == self)
        client->current = NULL;
}

void pending_give_up(Pending *self)
{
    if (!self->call.readers)
        end_call(self, false);
}

static bool is_settled(const Pending *self) { return self->reply || self->error_type; }

/* Keeps the error that is set, if it is the batcher's answer. */
static int keep_error(Pending *self)
{
    PyObject *type, *error, *traceback;
    if (!self->call.collected || !(PyErr_ExceptionMatches(errors[ERROR_REMOTE]) ||
                                   PyErr_ExceptionMatches(errors[ERROR_MISUSE])))
        return -1;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *text = PyObject_Str(error);
    if (text && !is_settled(self)) {
        self->error_type = Py_NewRef(type);
        self->error_text = Py_NewRef(text);
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    Py_XDECREF(text);
    return text ? 0 : -1;
}

static int given_up(void)
{
    PyErr_SetString(errors[ERROR_MISUSE], "this request was given up on: its client has moved on");
    return -1;
}

/* Several threads may do this at once. The first to finish sets the outcome, and the last ends the
 * call. */
static int collect(Pending *self, struct visit *visit)
{
    if (call_wait(visit, &self->call, REPLY))
        return -1;
    if (self->call.state == SR_CALL_ENDED)
        return is_settled(self) ? 0 : given_up();
    PyObject *reply = call_collect(visit, &self->call, &self->version);
    if (!reply && keep_error(self))
        return -1;
    if (is_settled(self))
        Py_XDECREF(reply);
    else
        self->reply = reply;
    if (!self->call.readers) {
        end_call(self, false);
        Py_CLEAR(self->client);
    }
    return 0;
}

static int settle(Pending *self, PyObject *seconds)
{
    struct visit visit;
    if (is_settled(self))
        return 0;
    if (!self->client || self->forks != sr_os_forks)
        return given_up();
    if (parse_timeout(seconds, &visit.timeout))
        return -1;
    PyObject *client = Py_XNewRef((PyObject *)self->client); /* another thread may have let it go */
    int failed = client && client_enter(&visit, (Client *)client);
    if (client && !failed) {
        failed = collect(self, &visit);
        client_exit(&visit);
    }
    Py_XDECREF(client);
    return failed;
}

static PyObject *result(Pending *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"result", 0, 0, 1, {KEY_TIMEOUT}};
    PyObject *seconds = Py_None;
    if (parse_arguments(&SIGNATURE, args, count, names, &seconds))
        return NULL;
    if (settle(self, seconds)) {
        self->claimed = false;
        return NULL;
    }
    if (!self->reply)
        PyErr_SetObject(self->error_type, self->error_text);
    return !self->reply || versions_set(self->versions, self->version) ? NULL
                                                                       : Py_NewRef(self->reply);
}

static PyObject *done(Pending *self, PyObject *Py_UNUSED(ignored))
{
    if (self->call.state == SR_CALL_ENDED || self->forks != sr_os_forks)
        return Py_NewRef(Py_True);
    PyObject *zero = PyLong_FromLong(0);
    int failed = settle(self, zero);
    Py_DECREF(zero);
    bool late = failed && PyErr_ExceptionMatches(errors[ERROR_TIMEOUT]);
    if (failed && !late && !PyErr_ExceptionMatches(errors[ERROR_CLOSED]) &&
        !PyErr_ExceptionMatches(errors[ERROR_PEER_DIED]))
        return NULL;
    PyErr_Clear();
    return PyBool_FromLong(!late);
}

static PyObject *unclaim(Pending *self, PyObject *Py_UNUSED(ignored))
{
    self->claimed = false;
    return Py_NewRef(Py_None);
}

static PyObject *get_client(Pending *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(self->client ? (PyObject *)self->client : Py_None);
}

static void dealloc(Pending *self)
{
    end_call(self, true);
    versions_drop(self->versions);
    Py_XDECREF((PyObject *)self->client);
    Py_XDECREF(self->reply);
    Py_XDECREF(self->error_type);
    Py_XDECREF(self->error_text);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"result", METHOD(result), FAST_KEYWORDS,
     "result($self, *, timeout=None)\n--\n\nWait for the reply. After a Timeout it may be tried "
     "again."},
    {"done", METHOD(done), METH_NOARGS,
     "done($self)\n--\n\nSay whether result() would return or raise without waiting."},
    {"_unclaim", METHOD(unclaim), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {{"_client", (getter)get_client, NULL, NULL, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {0}};

PyType_Spec pending_spec = {
    "shm_ring._core.Pending", sizeof(Pending), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
