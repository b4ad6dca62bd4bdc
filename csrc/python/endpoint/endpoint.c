#include "endpoint.h"

#include "turns.h"

void endpoint_free_seat(Endpoint *self)
{
    if (self->core)
        sr_endpoint_free(self->core);
    self->core = NULL;
    columns_free(&self->columns);
    for (int side = 0; side < SR_SIDES; side++)
        Py_CLEAR(self->codecs[side]);
    Py_CLEAR(self->all_codecs);
    Py_CLEAR(self->pickler);
    Py_CLEAR(self->undelivered);
    Py_CLEAR(self->segment);
}

/* In a forked child the parent's seat, and whatever its threads were doing, are not ours. */
static void forget_parent(Endpoint *self)
{
    if (self->forks == sr_os_forks)
        return;
    self->forks = sr_os_forks;
    self->activity = IDLE;
    self->loan = NULL;
    endpoint_free_seat(self);
}

int endpoint_raise_closed(Endpoint *self)
{
    PyErr_Format(errors[ERROR_CLOSED],
                 self->closed ? "this %s is closed"
                              : "this call on a %s began in the parent process",
                 self->role->name);
    return -1;
}

static int adopt_codecs(Endpoint *self, PyObject *codecs)
{
    uint32_t widest = 0;
    const struct sr_geometry *g = &self->segment->core->geometry;
    for (uint32_t side = 0; side < sr_plan_sides(&g->plan); side++) {
        const struct sr_record *record = &g->records[side];
        PyObject *codec = record->count ? PyTuple_GetItem(codecs, side) : NULL;
        if (record->count &&
            (!codec || !Py_IS_TYPE(codec, codec_type) || ((Codec *)codec)->record != record)) {
            PyErr_SetString(PyExc_TypeError, "_open() must give the segment's own codecs");
            return -1;
        }
        if (side < SR_SIDES)
            self->codecs[side] = (Codec *)Py_XNewRef(codec);
        widest = (uint32_t)sr_max(widest, record->count);
    }
    self->all_codecs = Py_NewRef(codecs);
    return columns_init(&self->columns, widest);
}

/* The Python class's _open() attaches, and returns (segment, codecs, pickler, *settings). */
static int take_seat(Endpoint *self, struct timeout *timeout)
{
    PyObject *segment, *codecs, *pickler;
    long long settings[4] = {0};
    PyObject *opened = PyObject_CallMethod((PyObject *)self, "_open", NULL);
    int failed = !opened || !PyArg_ParseTuple(opened, "O!O!O|LLLL", segment_type, &segment,
                                              &PyTuple_Type, &codecs, &pickler, &settings[0],
                                              &settings[1], &settings[2], &settings[3]);
    if (!failed) {
        self->segment = (Segment *)Py_NewRef(segment);
        self->pickler = pickler == Py_None ? NULL : Py_NewRef(pickler);
        failed = adopt_codecs(self, codecs);
    }
    Py_XDECREF(opened);
    if (failed)
        return -1;
    struct sr_endpoint *core = NULL;
    int status;
    int64_t began = sr_os_now();
    if (timeout && !timeout->deadline)
        timeout->deadline = sr_deadline(timeout->seconds);
    Py_BEGIN_ALLOW_THREADS
    do
        status = self->role->take_seat(self->segment->core, settings, &core);
    while (status == SHM_RING_NO_SEAT &&
           sr_seat_await(began, timeout ? timeout->deadline : SR_NEVER));
    Py_END_ALLOW_THREADS
    self->core = core;
    return endpoint_status(self, status) || endpoint_check(self);
}

int endpoint_enter_slowly(Endpoint *self, const struct role *role, struct timeout *timeout)
{
    self->role = role;
    forget_parent(self);
    if (self->closed)
        return endpoint_raise_closed(self);
    if (self->activity != IDLE) {
        PyErr_Format(
            errors[ERROR_MISUSE],
            self->activity == LENDING
                ? "this %s has lent a slot: leave the reserve() or borrow() block first"
                : "another thread, or a call that a signal interrupted, is inside this %s: "
                  "give each thread its own",
            role->name);
        return -1;
    }
    self->activity = CALLING;
    if (!take_seat(self, timeout))
        return 0;
    endpoint_free_seat(self);
    self->activity = IDLE;
    return -1;
}

int endpoint_wait(Endpoint *self, wait_step step, uint64_t amount, struct timeout *timeout)
{
    if (!timeout->deadline)
        timeout->deadline = sr_deadline(timeout->seconds);
    struct turn turn = {0};
    for (bool in_turns = waits_in_turns(timeout); in_turns && sr_os_now() < timeout->deadline;) {
        if (PyErr_CheckSignals() || endpoint_check(self))
            return -1;
        int status = step(self->core, amount, POLL);
        if (status != SHM_RING_TIMEOUT && status != SR_AGAIN)
            return endpoint_status(self, status);
        int64_t until = status == SR_AGAIN ? sr_os_now() + 200 * SR_US : timeout->deadline;
        if (turn_pass(&turn, (PyObject *)self->segment, &self->core->bell, until))
            return -1;
    }
    for (;;) {
        /* Before the first step too: in list(consumer), nothing else looks between short waits. */
        if (PyErr_CheckSignals() || endpoint_check(self))
            return -1;
        /* A poll cannot block, and retaking the GIL beside a busy thread costs milliseconds. */
        PyThreadState *thread = timeout->seconds == 0 ? NULL : PyEval_SaveThread();
        int status = step(self->core, amount, timeout->deadline);
        if (thread)
            PyEval_RestoreThread(thread);
        if (status != SR_AGAIN)
            return endpoint_check(self) || endpoint_status(self, status) ? -1 : 0;
    }
}

void endpoint_end_iteration(const Endpoint *self, bool arrived)
{
    if (PyErr_ExceptionMatches(PyExc_StopIteration))
        PyErr_SetString(PyExc_RuntimeError, "StopIteration was raised while receiving a message");
    else if ((!arrived || self->closed) && PyErr_ExceptionMatches(errors[ERROR_CLOSED]))
        PyErr_Clear();
}

PyObject *endpoint_seat(Endpoint *self, const struct role *role)
{
    if (endpoint_enter(self, role))
        return NULL;
    endpoint_exit(self);
    return Py_NewRef((PyObject *)self);
}

void endpoint_close(Endpoint *self, bool failed)
{
    forget_parent(self);
    if (self->core && !self->closed) {
        struct sr_doorbell own = self->core->bell;
        sr_endpoint_leave(self->core, failed);
        sr_doorbell_ring(&own); /* for a thread or task that waits on it */
    }
    self->closed = true;
    if (self->activity == IDLE)
        endpoint_free_seat(self);
}

static PyObject *leave(Endpoint *self, PyObject *failed)
{
    endpoint_close(self, failed == Py_True);
    return Py_NewRef(Py_None);
}

/* For the watcher: the segment, and the address and value of a word that the next ring changes. */
static PyObject *announce(Endpoint *self, PyObject *Py_UNUSED(ignored))
{
    if (!self->core || self->closed || self->forks != sr_os_forks)
        return Py_NewRef(Py_None);
    struct sr_doorbell *bell = &self->core->bell;
    bell->shared = true;
    uint32_t seen = sr_doorbell_announce(bell);
    return Py_BuildValue("OKI", self->segment, (unsigned long long)(uintptr_t)bell->futex, seen);
}

static void dealloc(Endpoint *self)
{
    endpoint_free_seat(self);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"_leave", METHOD(leave), METH_O, NULL},
                                {"_announce", METHOD(announce), METH_NOARGS, NULL},
                                {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec endpoint_spec = {"shm_ring._core.Endpoint", sizeof(Endpoint), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
