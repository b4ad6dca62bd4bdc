/* _core.Batcher: gather and scatter, one call each per batch. Two stages let a batch be gathered
 * while another runs. */
#include "../endpoint/endpoint.h"

#include "../endpoint/turns.h"
#include "batch.h"
#include "objects.h"
#include "stage.h"

enum { STAGES = 2 };

typedef struct {
    Endpoint endpoint;
    struct stage stages[STAGES];
    unsigned stage_forks;      /* the process that bound the stages */
    unsigned long long serial; /* of what _next() gave, so that a Batch answers only its own */
} Batcher;

static int take_seat(const struct sr_segment *segment, const long long *settings,
                     struct sr_endpoint **core)
{
    struct sr_batcher_settings chosen = {(uint64_t)settings[1], settings[2], settings[3]};
    return sr_batcher_new(segment, (uint32_t)settings[0], chosen, core);
}

static const struct role ROLE = {"batcher", ERROR_TIMEOUT, take_seat};

static struct sr_batcher *core_of(Batcher *self)
{
    return (struct sr_batcher *)self->endpoint.core;
}

static int enter(Batcher *self)
{
    if (endpoint_enter(&self->endpoint, &ROLE))
        return -1;
    for (int i = 0; self->stage_forks != sr_os_forks && i < STAGES; i++)
        stage_clear(&self->stages[i]);
    self->stage_forks = sr_os_forks;
    return 0;
}

static PyObject *leave(Batcher *self, PyObject *result)
{
    endpoint_exit(&self->endpoint);
    return result;
}

static PyObject *misuse(Batcher *self, const char *what)
{
    PyErr_SetString(errors[ERROR_MISUSE], what);
    return leave(self, NULL);
}

static Codec *codec_of(Batcher *self, uint32_t method, enum sr_side side)
{
    return endpoint_codec(&self->endpoint, sr_request_side(method) + side);
}

static PyObject *bind(Batcher *self, PyObject *args)
{
    unsigned index, method;
    PyObject *list, *positions, *flags;
    if (!PyArg_ParseTuple(args, "IO!OOI", &index, &PyList_Type, &list, &positions, &flags,
                          &method) ||
        enter(self))
        return NULL;
    const char *wrong =
        stage_bind(&self->stages[index % STAGES], core_of(self), method, list, positions, flags);
    return wrong ? misuse(self, wrong) : leave(self, Py_NewRef(Py_None));
}

/* Roughly, for COPYING. */
static uint64_t batch_bytes(const struct sr_batch *batch, const struct sr_record *record)
{
    struct sr_extent extent = {(uint32_t)batch->members.rows, batch->length};
    return sr_payload_offset(record, extent, record->count);
}

/* Here a timeout is an ordinary outcome: no batch yet. */
static int wait_once(struct sr_endpoint *core, uint64_t Py_UNUSED(amount), int64_t deadline)
{
    int status = sr_batcher_wait((struct sr_batcher *)core, deadline);
    if (status != SHM_RING_TIMEOUT)
        return status;
    if (deadline != POLL)
        return SHM_RING_OK;
    return ((struct sr_batcher *)core)->had_calls ? SR_AGAIN : status;
}

static int try_gather(Batcher *self, struct stage *stage, struct timeout *timeout)
{
    struct sr_batcher *b = core_of(self);
    struct sr_batch *batch = &stage->batch;
    if (endpoint_wait(&self->endpoint, wait_once, 0, timeout))
        return -1;
    if (!b->due)
        return 0;
    sr_batcher_choose(b, batch);
    COPYING(batch_bytes(batch, sr_request_record(b->geometry, batch->method)),
            sr_batcher_gather(b, batch, stage->inputs[batch->method].data));
    return 0;
}

static PyObject *gather(Batcher *self, PyObject *args)
{
    unsigned index;
    PyObject *seconds;
    struct timeout timeout;
    if (!PyArg_ParseTuple(args, "IO", &index, &seconds) || parse_timeout(seconds, &timeout) ||
        enter(self))
        return NULL;
    struct stage *stage = &self->stages[index % STAGES];
    if (!stage_is_bound(stage, core_of(self)->geometry) || stage->batch.members.first)
        return misuse(self, "this stage has no buffers, or still holds a batch");
    if (try_gather(self, stage, &timeout))
        return leave(self, NULL);
    return leave(self, Py_BuildValue("KO", (unsigned long long)stage->batch.members.rows,
                                     core_of(self)->needed ? Py_True : Py_False));
}

static PyObject *describe(Batcher *self, PyObject *arg,
                          PyObject *(*what)(const struct sr_batcher *, const struct sr_batch *))
{
    uint32_t index;
    if (parse_index(arg, STAGES, &index) || enter(self))
        return NULL;
    return leave(self, what(core_of(self), &self->stages[index].batch));
}

static PyObject *gathered(Batcher *self, PyObject *arg) { return describe(self, arg, batch_form); }

static PyObject *lengths(Batcher *self, PyObject *arg)
{
    return describe(self, arg, batch_lengths);
}

/* All of one turn of `for batch in batcher`, so that no thread or signal can come between its
 * steps. */
static PyObject *next(Batcher *self, PyObject *Py_UNUSED(ignored))
{
    static const char PASSED_OVER[] =
        "the batcher went on to the next batch without a reply to this one";
    struct stage *stage = &self->stages[0];
    struct sr_batch *batch = &stage->batch;
    struct timeout timeout = {.seconds = -1};
    if (enter(self))
        return NULL;
    struct sr_batcher *b = core_of(self);
    if (!stage_is_bound(stage, core_of(self)->geometry))
        return leave(self, Py_NewRef(Py_None));
    if (batch->members.first)
        sr_batcher_fail(b, batch, PASSED_OVER, sizeof PASSED_OVER - 1);
    while (!batch->members.first)
        if (try_gather(self, stage, &timeout))
            return leave(self, NULL);
    unsigned long long serial = ++self->serial, rows = batch->members.rows;
    Codec *codec = codec_of(self, batch->method, SR_REQUEST);
    bool plain = !codec->record->arrays && !codec->record->texts && codec->positional < 0;
    PyObject *inputs = plain ? codec_head(codec, (npy_intp)rows, &stage->inputs[batch->method])
                             : batch_form(b, batch);
    return leave(
        self, Py_BuildValue("KKNN", serial, rows, inputs, inputs ? batch_lengths(b, batch) : NULL));
}

static bool is_open(Batcher *self, const struct sr_batch *batch, unsigned long long serial)
{
    return batch->members.first && (!serial || serial == self->serial);
}

static PyObject *scatter_any(Batcher *self, PyObject *const *args, Py_ssize_t count, bool flat)
{
    if (count < 2 || count > 4)
        return PyErr_Format(PyExc_TypeError,
                            "expected a stage, replies, and perhaps a time and a serial");
    PyObject *replies = args[1];
    unsigned long index = PyLong_AsUnsignedLong(args[0]);
    long long copy_time = count > 2 ? PyLong_AsLongLong(args[2]) : 0;
    unsigned long long serial = count > 3 ? PyLong_AsUnsignedLongLong(args[3]) : 0;
    if (PyErr_Occurred() || enter(self))
        return NULL;
    struct sr_batcher *b = core_of(self);
    struct sr_batch *batch = &self->stages[index % STAGES].batch;
    struct columns *columns = &self->endpoint.columns;
    if (!is_open(self, batch, serial))
        return misuse(self, "this batch has been answered");
    Codec *codec = codec_of(self, batch->method, SR_REPLY);
    if (codec->record->is_object) {
        PyObject *column = PySequence_GetItem(replies, 0);
        int failed = !column || objects_scatter(b, batch, column);
        Py_XDECREF(column);
        return leave(self, failed ? NULL : Py_NewRef(Py_None));
    }
    replies = flat ? codec_nest(codec, replies) : Py_NewRef(replies);
    int failed =
        !replies || endpoint_check(&self->endpoint) || codec_encode(codec, replies, true, columns);
    Py_XDECREF(replies);
    if (failed || endpoint_check(&self->endpoint) || batch_check_replies(batch, codec, columns))
        return leave(self, NULL);
    COPYING(batch_bytes(batch, codec->record),
            sr_batcher_scatter(b, batch, columns->data, copy_time));
    return leave(self, Py_NewRef(Py_None));
}

static PyObject *scatter(Batcher *self, PyObject *const *args, Py_ssize_t count)
{
    return scatter_any(self, args, count, false);
}

static PyObject *scatter_fields(Batcher *self, PyObject *const *args, Py_ssize_t count)
{
    return scatter_any(self, args, count, true);
}

static PyObject *fail(Batcher *self, PyObject *args)
{
    unsigned index;
    const char *text;
    Py_ssize_t size;
    unsigned long long serial = 0;
    if (!PyArg_ParseTuple(args, "Iy#|K", &index, &text, &size, &serial) || enter(self))
        return NULL;
    struct sr_batch *batch = &self->stages[index % STAGES].batch;
    if (!is_open(self, batch, serial))
        return misuse(self, "this batch has been answered");
    sr_batcher_fail(core_of(self), batch, text, (size_t)size);
    return leave(self, Py_NewRef(Py_None));
}

static PyObject *split(Batcher *self, PyObject *arg)
{
    uint32_t index;
    if (parse_index(arg, STAGES, &index) || enter(self))
        return NULL;
    return leave(self,
                 PyBool_FromLong(sr_batcher_split(core_of(self), &self->stages[index].batch)));
}

static PyObject *inherit(Batcher *self, PyObject *Py_UNUSED(ignored))
{
    return enter(self) ? NULL : leave(self, PyBool_FromLong(sr_batcher_inherit(core_of(self))));
}

static PyObject *restart_clock(Batcher *self, PyObject *Py_UNUSED(ignored))
{
    if (enter(self))
        return NULL;
    sr_batcher_restart_clock(core_of(self));
    return leave(self, Py_NewRef(Py_None));
}

static PyObject *next_control(Batcher *self, PyObject *Py_UNUSED(ignored))
{
    if (enter(self))
        return NULL;
    struct sr_batcher *b = core_of(self);
    return leave(self, b->controls.first ? control_form(b, self->endpoint.codecs[SR_PARAMS])
                                         : Py_NewRef(Py_None));
}

static PyObject *answer_control(Batcher *self, PyObject *state)
{
    if (enter(self))
        return NULL;
    struct sr_batcher *b = core_of(self);
    struct columns *columns = &self->endpoint.columns;
    if (!b->controls.first)
        return misuse(self, "no control request is waiting");
    struct sr_control control = sr_batcher_control(b);
    if (control.operation == SR_GET_STATE) {
        if (codec_encode(self->endpoint.codecs[SR_STATE], state, true, columns) ||
            endpoint_check(&self->endpoint))
            return leave(self, NULL);
        if (columns->rows != control.rows)
            return misuse(self, "the state has the wrong number of rows");
    }
    sr_batcher_answer_control(b, columns->data);
    return leave(self, Py_NewRef(Py_None));
}

static PyObject *adopt(Batcher *self, PyObject *args)
{
    unsigned long long posted, version = 0;
    if (!PyArg_ParseTuple(args, "K|K", &posted, &version) || enter(self))
        return NULL;
    sr_batcher_adopt(core_of(self), posted, PyTuple_Size(args) > 1 ? version : posted);
    return leave(self, Py_NewRef(Py_None));
}

static PyObject *set_batching(Batcher *self, PyObject *args)
{
    unsigned method, batching;
    if (!PyArg_ParseTuple(args, "II", &method, &batching) || enter(self))
        return NULL;
    if (method > core_of(self)->geometry->plan.methods || batching >= SR_BATCHINGS)
        return misuse(self, "there is no such method, or no such rule for its batches");
    sr_batcher_set_batching(core_of(self), method, batching);
    return leave(self, Py_NewRef(Py_None));
}

static PyObject *seat(Endpoint *self, PyObject *Py_UNUSED(ignored))
{
    return endpoint_seat(self, &ROLE);
}

static void dealloc(Batcher *self)
{
    for (int i = 0; i < STAGES; i++)
        stage_clear(&self->stages[i]);
    endpoint_free_seat(&self->endpoint);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"_bind_fields", METHOD(bind), METH_VARARGS, NULL},
    {"_gather", METHOD(gather), METH_VARARGS, NULL},
    {"_gathered", METHOD(gathered), METH_O, NULL},
    {"_lengths", METHOD(lengths), METH_O, NULL},
    {"_next", METHOD(next), METH_NOARGS, NULL},
    {"_scatter", METHOD(scatter), METH_FASTCALL, NULL},
    {"_scatter_fields", METHOD(scatter_fields), METH_FASTCALL, NULL},
    {"_inherit", METHOD(inherit), METH_NOARGS, NULL},
    {"_restart_clock", METHOD(restart_clock), METH_NOARGS, NULL},
    {"_fail", METHOD(fail), METH_VARARGS, NULL},
    {"_split", METHOD(split), METH_O, NULL},
    {"_next_control", METHOD(next_control), METH_NOARGS, NULL},
    {"_answer_control", METHOD(answer_control), METH_O, NULL},
    {"_adopt", METHOD(adopt), METH_VARARGS, NULL},
    {"_set_batching", METHOD(set_batching), METH_VARARGS, NULL},
    {"_seat", METHOD(seat), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_dealloc, dealloc}, {0}};

PyType_Spec batcher_spec = {"shm_ring._core.Batcher", sizeof(Batcher), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
