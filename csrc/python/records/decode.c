/* From records and columns to Python values. */
#include "codec.h"

#include "../../segment/record.h"

#include <numpy/arrayscalars.h>

struct build {
    Codec *codec;
    const struct node *node;
    PyObject *(*make)(struct build *build, uint32_t field);
    const char *record;
    struct columns *columns;
    npy_intp rows;
    bool writable;
    struct sr_extent extent;
    PyObject *fields;
};

PyObject *node_tuple(const struct node *node, PyObject *items)
{
    if (!node->type || !items)
        return items;
    /* tuple.__new__(type, items), which no subclass's constructor can disturb. */
    PyObject *args = Py_BuildValue("(N)", items);
    newfunc make = (newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    PyObject *named = args ? make((PyTypeObject *)node->type, args, NULL) : NULL;
    Py_XDECREF(args);
    return named;
}

static PyObject *visit(struct build *build)
{
    const struct node *node = build->node++;
    if (node->kind == NODE_FIELD)
        return build->make(build, node->field);
    if (node->kind == NODE_NONE)
        return Py_NewRef(Py_None);
    PyObject *branch = node->kind == NODE_TUPLE ? PyTuple_New(node->children)
                       : build->writable        ? PyObject_CallNoArgs(build->codec->slot_type)
                                                : PyDict_New();
    for (Py_ssize_t i = 0; branch && i < node->children; i++) {
        PyObject *key = build->node->key, *child = visit(build);
        if (!child || (key ? PyDict_SetItem(branch, key, child)
                           : PyTuple_SetItem(branch, i, Py_NewRef(child))))
            Py_CLEAR(branch);
        Py_XDECREF(child);
    }
    return node_tuple(node, branch);
}

static PyObject *put_together(struct build build)
{
    build.node = build.codec->nodes;
    return visit(&build);
}

static PyArray_Descr *dtype_of(const struct column_type *type)
{
    return (PyArray_Descr *)Py_NewRef((PyObject *)type->dtype);
}

static PyObject *copy_scalar(const struct column_type *type, const char *data, uint64_t size)
{
    if (type->dtype->type_num == NPY_BOOL)
        return Py_NewRef(PyArrayScalar_FromLong(*data));
    if (!type->new_scalar)
        return PyArray_Scalar((void *)data, type->dtype, NULL);
    PyObject *scalar = type->new_scalar(type->dtype->typeobj, 0);
    if (scalar)
        sr_copy_item(((struct plain_scalar *)scalar)->value, data, size);
    return scalar;
}

static HOT PyObject *copy_field(Codec *codec, const char *record, uint32_t field)
{
    struct column_type *type = &codec->types[field];
    struct sr_span span = codec->record->spans[field];
    const char *data = record + span.offset;
    if (!type->dimensions)
        return copy_scalar(type, data, span.size);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype_of(type), type->dimensions,
                                           type->shape + 1, NULL, NULL, 0, NULL);
    if (array)
        COPYING(span.size, memcpy(PyArray_DATA((PyArrayObject *)array), data, span.size));
    return array;
}

static PyObject *make_copy(struct build *build, uint32_t field)
{
    return copy_field(build->codec, build->record, field);
}

PyObject *codec_decode(Codec *codec, const char *record)
{
    if (codec->nodes->kind == NODE_FIELD)
        return copy_field(codec, record, 0);
    return put_together((struct build){codec, .make = make_copy, .record = record});
}

static PyObject *make_part(struct build *build, uint32_t field)
{
    const struct sr_record *record = build->codec->record;
    const struct column_type *type = &build->codec->types[field];
    struct sr_extent extent = build->extent;
    if (!type->ragged && build->rows == NO_ROWS)
        return make_copy(build, field);
    npy_intp shape[2 + SR_MAX_DIMENSIONS];
    int leading = 0;
    if (build->rows != NO_ROWS)
        shape[leading++] = build->rows;
    if (type->ragged)
        shape[leading++] = extent.length;
    memcpy(shape + leading, type->shape + 1, (size_t)type->dimensions * sizeof *shape);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype_of(type),
                                           leading + type->dimensions, shape, NULL, NULL, 0, NULL);
    struct sr_span span = record->spans[field];
    uint64_t size = type->ragged ? extent.length * span.item : span.size;
    const char *from =
        build->record + (type->ragged ? sr_payload_offset(record, extent, field) : span.offset);
    if (array && size)
        COPYING(extent.rows * size,
                sr_copy_items(PyArray_DATA((PyArrayObject *)array), size, from,
                              type->ragged ? size : record->size, size, extent.rows));
    return array;
}

PyObject *codec_decode_payload(Codec *codec, const char *payload, struct sr_extent extent,
                               bool batched)
{
    return put_together((struct build){codec, .make = make_part, .record = payload,
                                       .extent = extent,
                                       .rows = batched ? (npy_intp)extent.rows : NO_ROWS});
}

static PyObject *make_given(struct build *build, uint32_t field)
{
    return PySequence_GetItem(build->fields, field);
}

PyObject *codec_nest(Codec *codec, PyObject *fields)
{
    if (PySequence_Size(fields) != codec->record->count)
        return PyErr_Occurred()
                   ? NULL
                   : PyErr_Format(errors[ERROR_SPEC], "expected %u fields", codec->record->count);
    return put_together((struct build){codec, .make = make_given, .fields = fields});
}

static PyObject *make_rows(struct build *build, uint32_t field)
{
    struct column_type type = build->codec->types[field];
    type.shape[0] = build->rows;
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype_of(&type), type.dimensions + 1,
                                           type.shape, NULL, NULL, 0, NULL);
    if (array)
        build->columns->data[field] = PyArray_BYTES((PyArrayObject *)array);
    return array;
}

PyObject *codec_allocate(Codec *codec, npy_intp rows, struct columns *columns)
{
    return put_together((struct build){codec, .make = make_rows, .columns = columns, .rows = rows});
}

static PyObject *make_head(struct build *build, uint32_t field)
{
    struct column_type type = build->codec->types[field];
    PyObject *owner = build->columns->owners[field];
    type.shape[0] = build->rows;
    PyObject *view =
        PyArray_NewFromDescr(&PyArray_Type, dtype_of(&type), type.dimensions + 1, type.shape, NULL,
                             build->columns->data[field], NPY_ARRAY_WRITEABLE, NULL);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(owner)))
        Py_CLEAR(view);
    return view;
}

PyObject *codec_head(Codec *codec, npy_intp rows, const struct columns *columns)
{
    return put_together((struct build){codec, .make = make_head,
                                       .columns = (struct columns *)columns, .rows = rows});
}

static PyObject *make_view(struct build *build, uint32_t field)
{
    struct column_type *type = &build->codec->types[field];
    return segment_view(build->codec->segment, dtype_of(type), type->dimensions, type->shape + 1,
                        build->record + build->codec->record->spans[field].offset, build->writable);
}

PyObject *codec_lend(Codec *codec, const char *record, bool writable)
{
    return put_together(
        (struct build){codec, .make = make_view, .record = record, .writable = writable});
}

static PyObject *refill(struct build *build, const struct node *node, PyObject *old)
{
    if (node->kind == NODE_FIELD)
        return is_scalar(old) ? make_copy(build, node->field) : Py_NewRef(old);
    PyObject *branch = node->keys ? Py_NewRef(old) : PyTuple_New(node->children);
    const struct node *below = node + 1;
    for (Py_ssize_t i = 0; branch && i < node->children; i++, below = node_skip(below)) {
        PyObject *key = below->key;
        PyObject *child = key ? PyObject_GetItem(old, key) : PySequence_GetItem(old, i);
        PyObject *fresh = child ? refill(build, below, child) : NULL;
        if (!fresh || (key ? fresh != child && PyObject_SetItem(branch, key, fresh)
                           : PyTuple_SetItem(branch, i, Py_NewRef(fresh))))
            Py_CLEAR(branch);
        Py_XDECREF(child);
        Py_XDECREF(fresh);
    }
    return node_tuple(node, branch);
}

PyObject *codec_fill(Codec *codec, PyObject *out, const struct columns *columns, const char *record)
{
    COPYING(codec->record->size, sr_record_unpack(codec->record, record, columns->data, 0, 1));
    for (uint32_t i = 0; i < codec->record->count; i++)
        if (!columns->data[i])
            return refill(&(struct build){codec, .record = record}, codec->nodes, out);
    return Py_NewRef(out);
}
