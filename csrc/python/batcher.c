/* _core.Batcher: gather and scatter, one call each per batch. Python gives it the buffers.
 *
 * A stage is one set of buffers with the batch that is in it. Two stages let a batch be gathered
 * while another runs. */
#include "../channel/batcher.h"
#include "endpoint.h"

enum { STAGES = 2 };

struct stage {
    struct sr_batch batch;
    struct columns inputs;
    PyObject *positions, *flags;
};

typedef struct {
    Endpoint endpoint;
    struct stage stages[STAGES];
    unsigned stage_forks; /* the process that bound the stages */
    unsigned long long
        serial; /* numbers what _next() gives, so that a Batch answers only its own */
} Batcher;

static int take_seat(const struct sr_segment *segment, const long long *settings,
                     struct sr_endpoint **core)
{
    return sr_batcher_new(segment, (uint32_t)settings[0], (uint64_t)settings[1], settings[2], core);
}

static const struct role ROLE = {"batcher", ERROR_TIMEOUT, take_seat};

static struct sr_batcher *core_of(Batcher *self)
{
    return (struct sr_batcher *)self->endpoint.core;
}

static void clear_stage(struct stage *stage)
{
    columns_free(&stage->inputs);
    Py_CLEAR(stage->positions);
    Py_CLEAR(stage->flags);
    stage->batch = (struct sr_batch){0};
}

static int enter(Batcher *self)
{
    if (endpoint_enter(&self->endpoint, &ROLE))
        return -1;
    for (int i = 0; self->stage_forks != sr_os_forks && i < STAGES; i++)
        clear_stage(&self->stages[i]);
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

static bool is_buffer(PyObject *value, int type, uint64_t rows)
{
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_TYPE(array) == type && PyArray_ISCARRAY(array) &&
           (uint64_t)PyArray_SIZE(array) >= rows;
}

static PyObject *bind(Batcher *self, PyObject *args)
{
    unsigned index;
    PyObject *inputs, *positions, *flags;
    if (!PyArg_ParseTuple(args, "IOO!O!", &index, &inputs, &PyArray_Type, &positions, &PyArray_Type,
                          &flags) ||
        enter(self))
        return NULL;
    struct stage *stage = &self->stages[index % STAGES];
    Codec *codec = self->endpoint.codecs[SR_REQUEST];
    uint64_t rows = core_of(self)->max_batch;
    if (stage->batch.columns)
        return misuse(self, "this stage has its buffers");
    if (columns_init(&stage->inputs, codec->record->count) ||
        codec_target(codec, inputs, true, &stage->inputs)) {
        clear_stage(stage);
        return leave(self, NULL);
    }
    if ((uint64_t)stage->inputs.rows < rows || !is_buffer(positions, NPY_INT64, rows) ||
        !is_buffer(flags, NPY_UINT8, rows)) {
        clear_stage(stage);
        return misuse(self, "a stage's buffers need room for max_batch rows");
    }
    stage->positions = Py_NewRef(positions);
    stage->flags = Py_NewRef(flags);
    stage->batch = (struct sr_batch){.columns = stage->inputs.data,
                                     .positions = PyArray_DATA((PyArrayObject *)positions),
                                     .flags = PyArray_DATA((PyArrayObject *)flags)};
    return leave(self, Py_NewRef(Py_None));
}

/* Here a timeout is an ordinary outcome: no batch yet. */
static int wait_once(struct sr_endpoint *core, uint64_t Py_UNUSED(amount), int64_t deadline)
{
    int status = sr_batcher_wait((struct sr_batcher *)core, deadline);
    return status == SHM_RING_TIMEOUT ? SHM_RING_OK : status;
}

static int try_gather(Batcher *self, struct sr_batch *batch, struct timeout *timeout)
{
    struct sr_batcher *b = core_of(self);
    if (endpoint_wait(&self->endpoint, wait_once, 0, timeout))
        return -1;
    if (b->due)
        COPYING(b->calls.rows * b->geometry->records[SR_REQUEST].size, sr_batcher_gather(b, batch));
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
    struct sr_batch *batch = &self->stages[index % STAGES].batch;
    if (!batch->columns || batch->members.first)
        return misuse(self, "this stage has no buffers, or still holds a batch");
    if (try_gather(self, batch, &timeout))
        return leave(self, NULL);
    return leave(self, Py_BuildValue("KO", (unsigned long long)batch->members.rows,
                                     core_of(self)->needed ? Py_True : Py_False));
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
    if (!batch->columns)
        return leave(self, Py_NewRef(Py_None));
    if (batch->members.first)
        sr_batcher_fail(core_of(self), batch, PASSED_OVER, sizeof PASSED_OVER - 1);
    while (!batch->members.first)
        if (try_gather(self, batch, &timeout))
            return leave(self, NULL);
    unsigned long long serial = ++self->serial, rows = batch->members.rows;
    PyObject *head = codec_head(self->endpoint.codecs[SR_REQUEST], (npy_intp)rows, &stage->inputs);
    return leave(self, Py_BuildValue("KKN", serial, rows, head));
}

static bool is_open(Batcher *self, const struct sr_batch *batch, unsigned long long serial)
{
    return batch->members.first && (!serial || serial == self->serial);
}

static PyObject *scatter(Batcher *self, PyObject *args)
{
    unsigned index;
    PyObject *replies;
    long long copy_time = 0;
    unsigned long long serial = 0;
    if (!PyArg_ParseTuple(args, "IO|LK", &index, &replies, &copy_time, &serial) || enter(self))
        return NULL;
    struct sr_batcher *b = core_of(self);
    struct sr_batch *batch = &self->stages[index % STAGES].batch;
    struct columns *columns = &self->endpoint.columns;
    Codec *codec = self->endpoint.codecs[SR_REPLY];
    if (!is_open(self, batch, serial))
        return misuse(self, "this batch has been answered");
    if (codec_encode(codec, replies, true, columns) || endpoint_check(&self->endpoint))
        return leave(self, NULL);
    if ((uint64_t)columns->rows != batch->members.rows)
        return leave(
            self, PyErr_Format(errors[ERROR_SPEC], "expected %llu rows of replies, got %zd",
                               (unsigned long long)batch->members.rows, (Py_ssize_t)columns->rows));
    COPYING(batch->members.rows * codec->record->size,
            sr_batcher_scatter(b, batch, columns->data, copy_time));
    return leave(self, Py_NewRef(Py_None));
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

static PyObject *next_control(Batcher *self, PyObject *Py_UNUSED(ignored))
{
    if (enter(self))
        return NULL;
    struct sr_batcher *b = core_of(self);
    struct sr_caller *caller = b->controls.first;
    struct columns *columns = &self->endpoint.columns;
    Codec *codec = self->endpoint.codecs[SR_PARAMS];
    if (!caller)
        return leave(self, Py_NewRef(Py_None));
    bool with_params = caller->operation == SR_SET_PARAMS;
    PyObject *params =
        with_params ? codec_allocate(codec, caller->rows, columns) : Py_NewRef(Py_None);
    if (params && with_params)
        sr_record_unpack(codec->record, caller->lane + b->geometry->request_at, columns->data, 0,
                         caller->rows);
    return leave(self, Py_BuildValue("Ly#N", (long long)sr_batcher_position(b, caller),
                                     caller->lane, (Py_ssize_t)caller->rows, params));
}

static PyObject *answer_control(Batcher *self, PyObject *state)
{
    if (enter(self))
        return NULL;
    struct sr_batcher *b = core_of(self);
    struct columns *columns = &self->endpoint.columns;
    const struct sr_caller *caller = b->controls.first;
    if (!caller)
        return misuse(self, "no control request is waiting");
    if (caller->operation == SR_GET_STATE) {
        if (codec_encode(self->endpoint.codecs[SR_STATE], state, true, columns) ||
            endpoint_check(&self->endpoint))
            return leave(self, NULL);
        if (columns->rows != caller->rows)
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

static PyObject *seat(Endpoint *self, PyObject *Py_UNUSED(ignored))
{
    return endpoint_seat(self, &ROLE);
}

static void dealloc(Batcher *self)
{
    for (int i = 0; i < STAGES; i++)
        clear_stage(&self->stages[i]);
    endpoint_free_seat(&self->endpoint);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"_bind", METHOD(bind), METH_VARARGS, NULL},
    {"_gather", METHOD(gather), METH_VARARGS, NULL},
    {"_next", METHOD(next), METH_NOARGS, NULL},
    {"_scatter", METHOD(scatter), METH_VARARGS, NULL},
    {"_fail", METHOD(fail), METH_VARARGS, NULL},
    {"_split", METHOD(split), METH_O, NULL},
    {"_next_control", METHOD(next_control), METH_NOARGS, NULL},
    {"_answer_control", METHOD(answer_control), METH_O, NULL},
    {"_adopt", METHOD(adopt), METH_VARARGS, NULL},
    {"_seat", METHOD(seat), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_dealloc, dealloc}, {0}};

PyType_Spec batcher_spec = {"shm_ring._core.Batcher", sizeof(Batcher), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
