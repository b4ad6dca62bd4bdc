#include "batch.h"

#include "objects.h"

static int append_texts(const struct sr_record *record, const char *payload,
                        struct sr_extent extent, PyObject *lists)
{
    const char *cursor = payload + sr_payload_offset(record, extent, record->count);
    for (uint32_t i = 0, column = 0; i < record->count; i++) {
        if (!sr_field_is_text(&record->fields[i]))
            continue;
        PyObject *list = PyTuple_GetItem(lists, column++);
        for (uint32_t row = 0; row < extent.rows; row++) {
            PyObject *text = text_decode(&record->fields[i], &cursor);
            int failed = !text || PyList_Append(list, text);
            Py_XDECREF(text);
            if (failed)
                return -1;
        }
    }
    return 0;
}

PyObject *batch_form(const struct sr_batcher *b, const struct sr_batch *batch)
{
    const struct sr_record *record = sr_request_record(b->geometry, batch->method);
    PyObject *lists = PyTuple_New(record->texts);
    for (uint32_t column = 0; lists && column < record->texts; column++) {
        PyObject *list = PyList_New(0);
        if (!list || PyTuple_SetItem(lists, column, list))
            Py_CLEAR(lists);
    }
    if (lists && record->is_object && objects_read_requests(b, batch, PyTuple_GetItem(lists, 0)))
        Py_CLEAR(lists);
    bool has_texts = record->texts && !record->is_object;
    for (struct sr_request *r = batch->members.first; r && lists && has_texts; r = r->next)
        if (append_texts(record, r->slot + b->geometry->request_at, sr_request_extent(r), lists))
            Py_CLEAR(lists);
    return Py_BuildValue("IIN", batch->method, record->arrays ? batch->length : 0, lists);
}

PyObject *batch_lengths(const struct sr_batcher *b, const struct sr_batch *batch)
{
    npy_intp rows = (npy_intp)batch->members.rows;
    if (!sr_request_record(b->geometry, batch->method)->arrays)
        return Py_NewRef(Py_None);
    PyObject *array = PyArray_SimpleNew(1, &rows, NPY_INT64);
    int64_t *length = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
    for (struct sr_request *request = batch->members.first; array && request;
         request = request->next)
        for (uint32_t row = 0; row < request->head.rows; row++)
            *length++ = request->head.length;
    return array;
}

PyObject *control_form(const struct sr_batcher *b, Codec *params_codec)
{
    struct sr_control control = sr_batcher_control(b);
    PyObject *flags = PyBytes_FromStringAndSize((const char *)control.flags, control.rows);
    if (!flags)
        return NULL;
    if (!control.flags)
        memset(PyBytes_AsString(flags), 0, control.rows);
    PyObject *params = control.operation == SR_SET_PARAMS
                           ? codec_decode_payload(params_codec, control.params,
                                                  (struct sr_extent){.rows = control.rows}, true)
                           : Py_NewRef(Py_None);
    return Py_BuildValue("LNN", (long long)control.position, flags, params);
}

int batch_check_replies(const struct sr_batch *batch, const Codec *codec,
                        const struct columns *columns)
{
    if ((uint64_t)columns->rows != batch->members.rows)
        PyErr_Format(errors[ERROR_SPEC], "expected %llu rows of replies, got %zd",
                     (unsigned long long)batch->members.rows, (Py_ssize_t)columns->rows);
    else if (codec->record->arrays && columns->length != batch->length)
        PyErr_Format(errors[ERROR_SPEC],
                     "expected ragged replies of the batch's padded length %u, got %zd",
                     batch->length, (Py_ssize_t)columns->length);
    else
        return 0;
    return -1;
}
