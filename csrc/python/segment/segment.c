/* _core.Segment: a mapping and its name. Its other methods are in report.c and weights.c. */
#include "segment.h"

static PyObject *wrap(int status, struct sr_segment *core)
{
    if (status == SHM_RING_MISUSE)
        return PyErr_Format(PyExc_ValueError, "%s", sr_error_text());
    if (status)
        return raise_status(status, ERROR_TIMEOUT);
    Segment *self = (Segment *)PyType_GenericAlloc(segment_type, 0);
    if (self)
        self->core = core;
    else
        sr_segment_free(core);
    return (PyObject *)self;
}

/* A field crosses from Python as (name, kind, item bytes, shape, ragged, max, pad). */
static int parse_field(PyObject *item, struct sr_field *field)
{
    const char *name, *pad = "";
    Py_ssize_t pad_bytes = 0;
    int kind;
    PyObject *shape;
    if (!PyArg_ParseTuple(item, "sCHO!|IIy#", &name, &kind, &field->item_bytes, &PyTuple_Type,
                          &shape, &field->ragged, &field->max, &pad, &pad_bytes))
        return -1;
    snprintf(field->name, sizeof field->name, "%s", name);
    memcpy(field->pad, pad, sr_min((uint64_t)pad_bytes, sizeof field->pad));
    field->kind = (uint16_t)kind;
    field->dimensions = (uint32_t)PyTuple_Size(shape);
    for (uint32_t axis = 0; axis < sr_min(field->dimensions, SR_MAX_DIMENSIONS); axis++)
        field->shape[axis] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(shape, axis));
    return PyErr_Occurred() ? -1 : 0;
}

/* How many fields each side has, which also says how many methods there are. */
static int parse_counts(PyObject *counts, struct sr_plan *plan)
{
    Py_ssize_t sides = PyTuple_Size(counts);
    plan->methods = (uint32_t)(sr_max((uint64_t)sides, SR_SIDES) - SR_SIDES) / 2;
    for (Py_ssize_t side = 0; side < sides; side++) {
        uint32_t count;
        if (parse_index(PyTuple_GetItem(counts, side), UINT16_MAX, &count))
            return -1;
        *(side < SR_SIDES ? &plan->fields[side] : &plan->method_fields) += count;
    }
    return 0;
}

static void mark_sides(PyObject *counts, struct sr_field *field, const struct sr_field *end)
{
    for (Py_ssize_t side = 0; side < PyTuple_Size(counts); side++)
        for (long left = PyLong_AsLong(PyTuple_GetItem(counts, side)); left > 0 && field < end;
             left--)
            field++->side = (uint64_t)side;
}

static PyObject *create(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name, *text;
    struct sr_plan plan = {0};
    PyObject *counts, *list;
    Py_ssize_t text_bytes;
    unsigned long long capacity, store_bytes;
    if (!PyArg_ParseTuple(args, "sIIIIKKO!O!y#|II", &name, &plan.kind, &plan.lanes, &plan.readers,
                          &plan.rows, &capacity, &store_bytes, &PyTuple_Type, &counts, &PyList_Type,
                          &list, &text, &text_bytes, &plan.restartable, &plan.slots) ||
        parse_counts(counts, &plan))
        return NULL;
    plan.capacity = capacity;
    plan.store_bytes = store_bytes;
    plan.text_bytes = (uint32_t)sr_min((uint64_t)text_bytes, UINT32_MAX);
    Py_ssize_t count = PyList_Size(list);
    if (count != sr_plan_fields(&plan))
        return PyErr_Format(PyExc_ValueError, "the fields do not match their counts");
    struct sr_field *fields = PyMem_Calloc((size_t)count + 1, sizeof *fields);
    if (!fields)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (parse_field(PyList_GetItem(list, i), &fields[i])) {
            PyMem_Free(fields);
            return NULL;
        }
    mark_sides(counts, fields, fields + count);
    struct sr_segment *core = NULL;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = sr_segment_create(name, &plan, fields, text, &core);
    Py_END_ALLOW_THREADS
    PyMem_Free(fields);
    return wrap(status, core);
}

static PyObject *attach(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    struct sr_segment *core = NULL;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    int status = sr_segment_attach(name, &core);
    return wrap(status, core);
}

static PyObject *sweep(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    int remove, status;
    bool abandoned;
    if (!PyArg_ParseTuple(args, "sp", &name, &remove))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = sr_name_sweep(name, remove, &abandoned);
    Py_END_ALLOW_THREADS
    return status ? wrap(status, NULL) : PyBool_FromLong(abandoned);
}

PyMethodDef segment_functions[] = {
    {"create", create, METH_VARARGS, NULL},
    {"attach", attach, METH_VARARGS, NULL},
    {"sweep", sweep, METH_VARARGS, NULL},
    {0},
};

static void dealloc(Segment *self)
{
    sr_segment_free(self->core);
    free_object((PyObject *)self);
}

static PyObject *descriptor(Segment *self, PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromLong(self->core->fd);
}

static PyObject *creator_lives(Segment *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(sr_os_is_locked(self->core->fd, SR_LOCK_CREATOR));
}

static PyObject *is_open(Segment *self, PyObject *Py_UNUSED(ignored))
{
    const struct sr_segment *core = self->core;
    return PyBool_FromLong(!sr_segment_finished(core) && !atomic_load(&core->header->closing) &&
                           sr_os_is_locked(core->fd, SR_LOCK_CREATOR));
}

static PyObject *has_name(Segment *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(sr_name_leads_to(self->core->name, self->core->fd));
}

static PyObject *note_name(Segment *self, PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    snprintf(self->core->name, sizeof self->core->name, "%s", name);
    return Py_NewRef(Py_None);
}

static PyObject *take_name(Segment *self, PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    int status = sr_name_replace(self->core->name, self->core->fd, name);
    return status ? wrap(status, NULL) : note_name(self, args);
}

static int batchers_gone(const struct sr_segment *core)
{
    int status = sr_channel_check(core, true);
    for (uint32_t i = 0; !status && i < core->geometry.plan.readers; i++)
        status = sr_reader_check(core, i, true);
    return status;
}

static bool owner_may_speak(const struct sr_segment *core, int status)
{
    return status == SHM_RING_PEER_DIED && core->geometry.plan.store_bytes &&
           !sr_segment_finished(core) && sr_os_is_locked(core->fd, SR_LOCK_CREATOR);
}

static PyObject *check_batchers(Segment *self, PyObject *args)
{
    PyObject *seconds = Py_None;
    struct timeout timeout;
    if (!PyArg_ParseTuple(args, "|O", &seconds) || parse_timeout(seconds, &timeout))
        return NULL;
    int64_t until = (int64_t)sr_min(sr_deadline(timeout.seconds), sr_os_now() + SR_OWNER_TIME);
    int status;
    while (owner_may_speak(self->core, status = batchers_gone(self->core)) && sr_os_now() < until) {
        Py_BEGIN_ALLOW_THREADS
        sr_os_nap(2 * SR_MS);
        Py_END_ALLOW_THREADS
    }
    return status ? raise_status(status, ERROR_TIMEOUT) : Py_NewRef(Py_None);
}

static PyObject *abort_stream(Segment *self, PyObject *text)
{
    PyObject *bytes = PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace");
    if (!bytes)
        return NULL;
    sr_stream_abort(self->core, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
    Py_DECREF(bytes);
    return Py_NewRef(Py_None);
}

static PyObject *finish(Segment *self, PyObject *Py_UNUSED(ignored))
{
    sr_stream_finish(self->core);
    return Py_NewRef(Py_None);
}

static PyObject *unlink_name(Segment *self, PyObject *Py_UNUSED(ignored))
{
    sr_segment_unlink(self->core);
    return Py_NewRef(Py_None);
}

static PyObject *unlink_if_orphaned(Segment *self, PyObject *Py_UNUSED(ignored))
{
    sr_name_unlink_if_orphaned(self->core->name, self->core->fd);
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"describe", METHOD(segment_describe), METH_NOARGS, NULL},
    {"fields", METHOD(segment_fields), METH_O, NULL},
    {"lane", METHOD(segment_lane), METH_O, NULL},
    {"reader", METHOD(segment_reader), METH_O, NULL},
    {"counters", METHOD(segment_counters), METH_O, NULL},
    {"status", METHOD(segment_status), METH_NOARGS, NULL},
    {"fileno", METHOD(descriptor), METH_NOARGS, NULL},
    {"creator_lives", METHOD(creator_lives), METH_NOARGS, NULL},
    {"is_open", METHOD(is_open), METH_NOARGS, NULL},
    {"has_name", METHOD(has_name), METH_NOARGS, NULL},
    {"take_name", METHOD(take_name), METH_VARARGS, NULL},
    {"note_name", METHOD(note_name), METH_VARARGS, NULL},
    {"check_batchers", METHOD(check_batchers), METH_VARARGS, NULL},
    {"abort", METHOD(abort_stream), METH_O, NULL},
    {"finish", METHOD(finish), METH_NOARGS, NULL},
    {"unlink", METHOD(unlink_name), METH_NOARGS, NULL},
    {"unlink_if_orphaned", METHOD(unlink_if_orphaned), METH_NOARGS, NULL},
    {"weight_store", METHOD(segment_weight_store), METH_VARARGS, NULL},
    {"post", METHOD(segment_post), METH_NOARGS, NULL},
    {"try_lock", METHOD(segment_try_lock), METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec segment_spec = {"shm_ring._core.Segment", sizeof(Segment), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
