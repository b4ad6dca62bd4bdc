#include "pending.h"

#include "call.h"
#include "objects.h"

PyTypeObject *pending_type;

void pending_adopt(Pending *self, const struct visit *visit)
{
    Client *client = visit->client;
    self->client = (Client *)Py_NewRef((PyObject *)client);
    self->seat = (ClientSeat *)Py_NewRef((PyObject *)visit->seat);
    self->forks = visit->forks;
    self->claimed = true;
    self->versions = versions_keep(client->versions);
    if ((self->next = client->pendings))
        self->next->previous = self;
    client->pendings = self;
    if (visit->core->geometry->stateful)
        visit->seat->current = self;
}

static void end_call(Pending *self, bool deliver)
{
    ClientSeat *seat = self->seat;
    if (!seat)
        return;
    self->is_delivered = deliver;
    if (self->forks == sr_os_forks && is_seated(&seat->endpoint))
        sr_call_end(seat_core(seat), &self->call, deliver);
    else
        sr_call_forget(&self->call);
    if (seat->current == self)
        seat->current = NULL;
    *(self->previous ? &self->previous->next : &self->client->pendings) = self->next;
    if (self->next)
        self->next->previous = self->previous;
    Py_CLEAR(self->seat);
}

void pending_give_up(Pending *self)
{
    if (!self->call.readers)
        end_call(self, false);
}

int pending_make_way(Pending *self)
{
    if (self->claimed) {
        PyErr_SetString(errors[ERROR_MISUSE],
                        "this client has state or params, and a request in flight: take its "
                        "result() first, or use a second client to overlap");
        return -1;
    }
    pending_give_up(self);
    return 0;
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

static int given_up(const Pending *self)
{
    if (self->closed)
        return raise_client_closed();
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
        return is_settled(self) ? 0 : given_up(self);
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

/* Collecting runs other code, so it works from a list of its own. */
int pendings_collect(struct visit *visit)
{
    PyObject *answered = PyList_New(0);
    for (Pending *pending = visit->client->pendings; answered && pending; pending = pending->next)
        if (pending->seat == visit->seat && sr_call_is_answered(visit->core, &pending->call) &&
            PyList_Append(answered, (PyObject *)pending))
            Py_CLEAR(answered);
    int failed = !answered;
    for (Py_ssize_t i = 0; !failed && is_ours(visit) && i < PyList_Size(answered); i++) {
        Pending *pending = (Pending *)PyList_GetItem(answered, i);
        failed = collect(pending, visit);
        if (failed && pending->call.passed_over) { /* that is its caller's error alone */
            PyErr_Clear();
            failed = 0;
        }
    }
    Py_XDECREF(answered);
    return failed ? -1 : 0;
}

/* The newest come first, so none that waits for a slot gets one that is freed here. One whose reply
 * another thread is reading is left to that thread. */
void pendings_close(Client *client)
{
    for (Pending *pending = client->pendings, *next; pending; pending = next) {
        next = pending->next;
        pending->closed = true;
        if (!pending->call.readers)
            end_call(pending, pending->call.state != SR_CALL_QUEUED);
    }
}

static int settle(Pending *self, PyObject *seconds)
{
    struct visit visit;
    if (is_settled(self))
        return 0;
    if (!self->seat || self->forks != sr_os_forks)
        return given_up(self);
    if (parse_timeout(seconds, &visit.timeout))
        return -1;
    PyObject *client = Py_XNewRef((PyObject *)self->client); /* another thread may have let it go */
    int failed = client && visit_client(&visit, (Client *)client);
    if (client && !failed) {
        failed = collect(self, &visit);
        visit_exit(&visit);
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

/* For an acall that ended in an exception. If that came just after its reply, the reply is lost. */
static PyObject *give_up(Pending *self, PyObject *seat)
{
    pending_give_up(self);
    if (self->reply && PyObject_TypeCheck(seat, client_seat_type) && is_seated((Endpoint *)seat)) {
        struct sr_client *c = seat_core((ClientSeat *)seat);
        if (sr_has_flags(c->geometry, &self->call.head))
            sr_flags_take_back(&c->flags, &self->call.head, true);
    }
    return Py_NewRef(Py_None);
}

static PyObject *get_seat(Pending *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(self->seat ? (PyObject *)self->seat : Py_None);
}

static PyObject *get_queued_at(Pending *self, void *Py_UNUSED(closure))
{
    bool in_line = self->call.state == SR_CALL_QUEUED && self->forks == sr_os_forks &&
                   is_seated(&self->seat->endpoint) && !self->call.queued->early;
    return PyLong_FromLongLong(in_line ? self->call.head.asked_at : 0);
}

static PyObject *get_passed_over(Pending *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(self->call.passed_over);
}

static void dealloc(Pending *self)
{
    end_call(self, true);
    object_release_request(&self->call, self->is_delivered || self->forks != sr_os_forks);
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
    {"_give_up", METHOD(give_up), METH_O, NULL},
    {"_unclaim", METHOD(unclaim), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"_seat", (getter)get_seat, NULL, NULL, NULL},
    {"_passed_over", (getter)get_passed_over, NULL, NULL, NULL},
    {"_queued_at", (getter)get_queued_at, NULL, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {0}};

PyType_Spec pending_spec = {
    "shm_ring._core.Pending", sizeof(Pending), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
