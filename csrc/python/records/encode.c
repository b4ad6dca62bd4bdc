/* From Python values to columns. */
#include "codec.h"

enum fit { FAILED = -1, FITS, MISFIT };

struct walk {
    Codec *codec;
    const struct node *node;
    struct columns *columns;
    bool batched;
    enum fit (*take)(struct walk *walk, uint32_t field, PyObject *value);
};

/* The first field to show a size sets it for the others. */
static bool agrees(npy_intp *size, npy_intp seen)
{
    if (*size == NO_ROWS)
        *size = seen;
    return *size == seen;
}

static bool has_shape(struct walk *walk, uint32_t field, PyArrayObject *array)
{
    const struct column_type *type = &walk->codec->types[field];
    const npy_intp *shape = PyArray_DIMS(array);
    int leading = walk->batched + type->ragged;
    if (PyArray_NDIM(array) != type->dimensions + leading)
        return false;
    for (int axis = 0; axis < type->dimensions; axis++)
        if (shape[axis + leading] != type->shape[1 + axis])
            return false;
    if (type->ragged && (shape[walk->batched] > walk->codec->record->max_length ||
                         !agrees(&walk->columns->length, shape[walk->batched])))
        return false;
    return !walk->batched || agrees(&walk->columns->rows, shape[0]);
}

static bool has_dtype(const struct column_type *type, PyArrayObject *array)
{
    PyArray_Descr *dtype = PyArray_DESCR(array);
    return dtype == type->dtype || PyArray_EquivTypes(dtype, type->dtype);
}

/* Steals `array`. */
static enum fit hold(struct columns *columns, uint32_t field, PyObject *array)
{
    if (!array)
        return FAILED;
    columns->owners[field] = array;
    columns->data[field] = PyArray_BYTES((PyArrayObject *)array);
    return FITS;
}

/* NumPy's own cast would warn of each overflow to infinity. */
static PyObject *narrow(PyArrayObject *array)
{
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(array), PyArray_DIMS(array), NPY_FLOAT);
    if (result) {
        const double *from = PyArray_DATA(array);
        float *to = PyArray_DATA((PyArrayObject *)result);
        for (npy_intp i = 0, count = PyArray_SIZE(array); i < count; i++)
            to[i] = (float)from[i];
    }
    return result;
}

static enum fit take_array(struct walk *walk, uint32_t field, PyArrayObject *array)
{
    const struct column_type *type = &walk->codec->types[field];
    if (!has_shape(walk, field, array))
        return MISFIT;
    if (has_dtype(type, array))
        return hold(walk->columns, field,
                    PyArray_IS_C_CONTIGUOUS(array) ? Py_NewRef((PyObject *)array)
                                                   : PyArray_NewCopy(array, NPY_CORDER));
    if (type->dtype->type_num == NPY_FLOAT && PyArray_TYPE(array) == NPY_DOUBLE &&
        PyArray_ISCARRAY_RO(array))
        return hold(walk->columns, field, narrow(array));
    return MISFIT;
}

#define STORE(ctype, value)                                                                        \
    do {                                                                                           \
        ctype converted = (ctype)(value);                                                          \
        memcpy(scalar, &converted, sizeof converted);                                              \
    } while (0)

static bool store_integer(PyObject *value, const struct sr_field *field, char *scalar)
{
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    int bits = field->kind == 'b' ? 1 : 8 * field->item_bytes - (field->kind == 'i');
    if (overflow || field->kind == 'f' || field->kind == 'c' || (number < 0 && field->kind != 'i'))
        return false;
    if (bits < 63 && (number >= 1LL << bits || number < -(1LL << bits)))
        return false;
    if (field->item_bytes == 1)
        STORE(uint8_t, number);
    else if (field->item_bytes == 2)
        STORE(uint16_t, number);
    else if (field->item_bytes == 4)
        STORE(uint32_t, number);
    else
        STORE(uint64_t, number);
    return true;
}

static enum fit take_text(struct walk *walk, uint32_t field, PyObject *value)
{
    npy_intp rows;
    PyObject *column =
        text_encode(&walk->codec->record->fields[field], value, walk->batched, &rows);
    if (!column)
        return FAILED;
    walk->columns->owners[field] = column;
    if (column == Py_None || (walk->batched && !agrees(&walk->columns->rows, rows)))
        return MISFIT;
    walk->columns->data[field] = PyBytes_AsString(column);
    return FITS;
}

static HOT enum fit take_scalar(struct walk *walk, uint32_t field, PyObject *value)
{
    const struct column_type *type = &walk->codec->types[field];
    if (type->dimensions || type->ragged || walk->batched)
        return MISFIT;
    char *scalar = walk->columns->data[field] = walk->columns->scalars[field].bytes;
    if (Py_TYPE(value) == type->dtype->typeobj && type->new_scalar)
        sr_copy_item(scalar, ((struct plain_scalar *)value)->value,
                     walk->codec->record->spans[field].size);
    else if (Py_TYPE(value) == type->dtype->typeobj)
        PyArray_ScalarAsCtype(value, scalar);
    else if (type->dtype->type_num == NPY_BOOL && PyBool_Check(value))
        *scalar = value == Py_True;
    else if (PyLong_CheckExact(value) || (!PyFloat_CheckExact(value) && PyLong_Check(value)))
        return store_integer(value, &walk->codec->record->fields[field], scalar) ? FITS : MISFIT;
    else if (PyFloat_Check(value) && type->dtype->type_num == NPY_DOUBLE)
        STORE(double, PyFloat_AsDouble(value));
    else if (PyFloat_Check(value) && type->dtype->type_num == NPY_FLOAT)
        STORE(float, PyFloat_AsDouble(value));
    else
        return MISFIT;
    return FITS;
}

static enum fit take_value(struct walk *walk, uint32_t field, PyObject *value)
{
    if (walk->codec->types[field].text)
        return take_text(walk, field, value);
    if (PyArray_CheckExact(value)) /* a subclass may have a mask */
        return take_array(walk, field, (PyArrayObject *)value);
    return take_scalar(walk, field, value);
}

static enum fit take_target(struct walk *walk, uint32_t field, PyObject *value)
{
    const struct column_type *type = &walk->codec->types[field];
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_Check(value)) {
        walk->columns->data[field] = NULL;
        return !type->dimensions && !walk->batched && is_scalar(value) ? FITS : MISFIT;
    }
    if (!has_shape(walk, field, array) || !has_dtype(type, array) ||
        !PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISWRITEABLE(array))
        return MISFIT;
    return hold(walk->columns, field, Py_NewRef(value));
}

static bool is_branch(const struct node *node, PyObject *value)
{
    if (node->kind == NODE_DICT)
        return (PyDict_CheckExact(value) || PyDict_Check(value)) &&
               PyDict_Size(value) == node->children;
    return (PyTuple_CheckExact(value) || (PyObject *)Py_TYPE(value) == node->type) &&
           PyTuple_Size(value) == node->children;
}

/* The keys usually come in the example's order, and the next is found sooner than any other. */
static PyObject *find(PyObject *dict, PyObject *wanted, Py_ssize_t *position)
{
    PyObject *key, *value;
    return PyDict_Next(dict, position, &key, &value) && key == wanted
               ? value
               : PyDict_GetItemWithError(dict, wanted);
}

static enum fit visit(struct walk *walk, PyObject *value)
{
    const struct node *node = walk->node++;
    if (node->kind == NODE_FIELD)
        return walk->take(walk, node->field, value);
    if (node->kind == NODE_NONE)
        return value == Py_None ? FITS : MISFIT;
    if (!is_branch(node, value))
        return MISFIT;
    enum fit fit = FITS;
    for (Py_ssize_t i = 0, position = 0; i < node->children && fit == FITS; i++) {
        PyObject *child =
            node->keys ? find(value, walk->node->key, &position) : PyTuple_GetItem(value, i);
        if (!child)
            return PyErr_Occurred() ? FAILED : MISFIT;
        Py_INCREF(child);
        fit = visit(walk, child);
        Py_DECREF(child);
    }
    return fit;
}

static enum fit take_apart(struct walk walk, PyObject *value)
{
    walk.node = walk.codec->nodes;
    walk.columns->rows = walk.columns->length = NO_ROWS;
    return visit(&walk, value);
}

/* Spec.conform(value, batched, out) returns a value that fits, or raises. */
static int take_with_help(struct walk walk, PyObject *value)
{
    enum fit fit = take_apart(walk, value);
    if (fit == MISFIT) {
        columns_release(walk.columns);
        Py_INCREF((PyObject *)walk.codec);
        PyObject *better = PyObject_CallFunctionObjArgs(
            walk.codec->conform, value, walk.batched ? Py_True : Py_False,
            walk.take == take_target ? Py_True : Py_False, NULL);
        /* A child that was forked in there may have closed the endpoint, and freed its columns. */
        fit = !better ? FAILED : walk.columns->count ? take_apart(walk, better) : MISFIT;
        Py_XDECREF(better);
        Py_DECREF((PyObject *)walk.codec);
    }
    if (fit == MISFIT)
        PyErr_SetString(errors[ERROR_SPEC], "the value does not fit the example");
    return fit == FITS ? 0 : -1;
}

int codec_encode(Codec *codec, PyObject *value, bool batched, struct columns *columns)
{
    struct walk walk = {codec, NULL, columns, batched, take_value};
    /* A bare scalar is the quickest record of all, and the walk would be much of its time. */
    if (codec->nodes->kind == NODE_FIELD && !codec->types->text && !PyArray_CheckExact(value) &&
        take_scalar(&walk, 0, value) == FITS) {
        columns->rows = columns->length = NO_ROWS;
        return 0;
    }
    return take_with_help(walk, value);
}

int codec_target(Codec *codec, PyObject *out, bool batched, struct columns *columns)
{
    return take_with_help((struct walk){codec, NULL, columns, batched, take_target}, out);
}
