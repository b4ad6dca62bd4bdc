#include "stage.h"

static bool is_buffer(PyObject *value, uint64_t rows, uint64_t row_bytes)
{
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_Check(value) && PyArray_ISCARRAY(array) &&
           !PyDataType_REFCHK(PyArray_DESCR(array)) &&
           (!row_bytes ||
            (uint64_t)(PyArray_SIZE(array) * PyArray_ITEMSIZE(array)) / row_bytes >= rows);
}

static bool hold_inputs(const struct sr_record *record, PyObject *list, uint64_t rows,
                        struct columns *inputs)
{
    for (uint32_t i = 0; i < record->count; i++) {
        PyObject *array = PyList_GetItem(list, i);
        if (sr_field_is_text(&record->fields[i]))
            continue;
        if (!is_buffer(array, rows,
                       record->spans[i].size + record->spans[i].item * record->max_length))
            return false;
        inputs->owners[i] = Py_NewRef(array);
        inputs->data[i] = PyArray_BYTES((PyArrayObject *)array);
    }
    return true;
}

const char *stage_bind(struct stage *stage, const struct sr_batcher *b, uint32_t method,
                       PyObject *list, PyObject *positions, PyObject *flags)
{
    uint64_t rows = b->settings.max_batch;
    const struct sr_record *record =
        method <= b->geometry->plan.methods ? sr_request_record(b->geometry, method) : NULL;
    if (!record || !record->count || PyList_Size(list) != record->count)
        return "the channel has no such method, or it has other fields";
    struct columns *inputs = &stage->inputs[method];
    if (inputs->count)
        return "this stage has its buffers";
    if (columns_init(inputs, record->count) || !hold_inputs(record, list, rows, inputs) ||
        !is_buffer(positions, rows, sizeof(int64_t)) || !is_buffer(flags, rows, 1)) {
        columns_free(inputs);
        return "a stage's buffers need room for max_batch rows";
    }
    if (!method) {
        stage->positions = Py_NewRef(positions);
        stage->flags = Py_NewRef(flags);
        stage->batch.positions = PyArray_DATA((PyArrayObject *)positions);
        stage->batch.flags = PyArray_DATA((PyArrayObject *)flags);
    }
    return NULL;
}

bool stage_is_bound(const struct stage *stage, const struct sr_geometry *g)
{
    for (uint32_t method = 0; method <= g->plan.methods; method++)
        if (stage->inputs[method].count != sr_request_record(g, method)->count)
            return false;
    return true;
}

void stage_clear(struct stage *stage)
{
    for (int method = 0; method <= SR_MAX_METHODS; method++)
        columns_free(&stage->inputs[method]);
    Py_CLEAR(stage->positions);
    Py_CLEAR(stage->flags);
    stage->batch = (struct sr_batch){0};
}
