/* What a Segment says about itself, as named tuples. None of it needs a seat. */
#include "segment.h"

#include "../../latest/latest.h"

enum report { INFO, FIELD, RECORD, SEAT, LANE, COUNTERS, STATUS, REPORTS };
enum { MOST_NAMES = 16 };

static const struct {
    const char *type, *names[MOST_NAMES];
} SHAPES[REPORTS] = {
    [INFO] = {"shm_ring._core.Info",
              {"id", "creator_pid", "kind", "lanes", "readers", "rows", "capacity", "lane_units",
               "lane_bytes", "store_bytes", "total_bytes", "text", "slots", "methods",
               "restartable"}},
    [FIELD] = {"shm_ring._core.Field",
               {"name", "kind", "item_bytes", "shape", "offset", "ragged", "max", "pad"}},
    [RECORD] = {"shm_ring._core.Record", {"fields", "size"}},
    [SEAT] = {"shm_ring._core.Seat", {"state", "taken", "lost", "pid"}},
    [LANE] = {"shm_ring._core.Lane", {"seat", "written", "read"}},
    [COUNTERS] = {"shm_ring._core.Counters",
                  {"totals", "sizes", "latencies", "batching", "busy_since"}},
    [STATUS] = {"shm_ring._core.Status",
                {"finished", "lanes_used", "posted", "version", "handled", "abort_text"}},
};

static PyTypeObject *types[REPORTS];

bool add_report_types(PyObject *module)
{
    for (int i = 0; i < REPORTS; i++) {
        PyStructSequence_Field fields[MOST_NAMES + 1] = {0};
        PyStructSequence_Desc shape = {.name = SHAPES[i].type, .fields = fields};
        for (int n = 0; n < MOST_NAMES && SHAPES[i].names[n]; shape.n_in_sequence = ++n)
            fields[n].name = SHAPES[i].names[n];
        if (!(types[i] = PyStructSequence_NewType(&shape)) || PyModule_AddType(module, types[i]))
            return false;
    }
    return true;
}

static PyObject *report(enum report kind, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *plain = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *named =
        plain ? PyObject_CallFunctionObjArgs((PyObject *)types[kind], plain, NULL) : NULL;
    Py_XDECREF(plain);
    return named;
}

static PyObject *build_field(const struct sr_field *field, struct sr_span span)
{
    PyObject *shape = PyTuple_New(field->dimensions);
    for (uint32_t axis = 0; shape && axis < field->dimensions; axis++) {
        PyObject *length = PyLong_FromUnsignedLongLong(field->shape[axis]);
        if (!length || PyTuple_SetItem(shape, axis, length))
            Py_CLEAR(shape);
    }
    return report(FIELD, "yCHNKIIy#", field->name, field->kind, field->item_bytes, shape,
                  (ull)span.offset, field->ragged, field->max, field->pad,
                  (Py_ssize_t)field->item_bytes);
}

PyObject *segment_describe(Segment *self, PyObject *Py_UNUSED(ignored))
{
    const struct sr_segment *core = self->core;
    const struct sr_geometry *g = &core->geometry;
    return report(INFO, "KIIIIIKKKKKy#IIN", (ull)core->id, core->creator_pid, g->plan.kind,
                  g->plan.lanes, g->plan.readers, g->plan.rows, (ull)g->plan.capacity,
                  (ull)sr_max(g->limit, g->slots), (ull)g->lane_bytes,
                  (ull)(g->total - g->store_at), (ull)g->total, sr_segment_text(core),
                  (Py_ssize_t)g->plan.text_bytes, g->slots, g->plan.methods,
                  PyBool_FromLong(g->plan.restartable));
}

PyObject *segment_fields(Segment *self, PyObject *arg)
{
    uint32_t side;
    if (parse_index(arg, sr_plan_sides(&self->core->geometry.plan), &side))
        return NULL;
    const struct sr_record *record = &self->core->geometry.records[side];
    PyObject *list = PyList_New(record->count);
    for (uint32_t i = 0; list && i < record->count; i++) {
        PyObject *field = build_field(&record->fields[i], record->spans[i]);
        if (!field || PyList_SetItem(list, i, field))
            Py_CLEAR(list);
    }
    return report(RECORD, "NK", list, (ull)record->size);
}

static PyObject *build_seat(Segment *self, struct sr_place place)
{
    struct sr_seat_view view = sr_seat_probe(self->core, place);
    return report(SEAT, "iIII", (int)view.state, view.taken, view.lost,
                  atomic_load(&sr_seat_at(self->core, place)->pid));
}

PyObject *segment_lane(Segment *self, PyObject *arg)
{
    struct sr_place place = {0};
    if (parse_index(arg, self->core->geometry.plan.lanes, &place.index))
        return NULL;
    struct sr_lane_block *block = sr_segment_block(self->core, place.index);
    ull read = atomic_load(&block->read), written = atomic_load(&block->written);
    if (self->core->geometry.plan.kind == SR_CHANNEL)
        written += sr_open_slots(block);
    return report(LANE, "NKK", build_seat(self, place), written, read);
}

PyObject *segment_reader(Segment *self, PyObject *arg)
{
    struct sr_place place = {.reader = true};
    if (parse_index(arg, self->core->geometry.plan.readers, &place.index))
        return NULL;
    return build_seat(self, place);
}

static PyObject *build_counters(_Atomic uint64_t *counters, Py_ssize_t count)
{
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *value = PyLong_FromUnsignedLongLong(atomic_load(&counters[i]));
        if (!value || PyList_SetItem(list, i, value))
            Py_CLEAR(list);
    }
    return list;
}

PyObject *segment_counters(Segment *self, PyObject *arg)
{
    uint32_t index;
    if (parse_index(arg, self->core->geometry.plan.readers, &index))
        return NULL;
    struct sr_reader_block *block = sr_segment_reader(self->core, index);
    PyObject *totals = build_counters(block->counters, SR_COUNTERS);
    PyObject *sizes = totals ? build_counters(block->sizes, SR_SIZE_COUNTERS) : NULL;
    PyObject *latencies = sizes ? build_counters(block->latencies, SR_LATENCY_COUNTERS) : NULL;
    Py_ssize_t methods = 1 + self->core->geometry.plan.methods;
    return report(COUNTERS, "NNNNL", totals, sizes, latencies,
                  latencies ? build_counters(block->batching, methods) : NULL,
                  (long long)atomic_load(&block->busy_since));
}

PyObject *segment_status(Segment *self, PyObject *Py_UNUSED(ignored))
{
    const struct sr_segment *core = self->core;
    uint64_t live = UINT64_MAX, handled = UINT64_MAX;
    char text[SR_MAX_ABORT_TEXT + 1];
    for (uint32_t i = 0; i < core->geometry.plan.readers; i++) {
        /* In the opposite order to [adopt], so that the version is as new as the post. */
        handled = sr_min(handled, atomic_load(&sr_segment_reader(core, i)->handled));
        live = sr_min(live, atomic_load(&sr_segment_reader(core, i)->version));
    }
    if (sr_is_latest(core->geometry.plan.kind))
        live = sr_version_in(atomic_load(&sr_latest_table_of(core)->current));
    PyObject *abort_text = sr_stream_abort_text(core, text)
                               ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace")
                               : Py_NewRef(Py_None);
    return report(STATUS, "NIKKKN", PyBool_FromLong(sr_segment_finished(core)),
                  sr_segment_lanes_used(core), (ull)atomic_load(&core->header->posted), (ull)live,
                  (ull)handled, abort_text);
}
