/* Unpacking a plain value, which trusts nothing in the head.
 *
 * A function gives up with no exception at whatever the writer would not have written. */
#include "plain.h"

#include "instance.h"

struct reader {
    struct unpacker *unpacker;
    PyObject *pieces;
    Py_ssize_t buffers;
    const char *at, *end;
    size_t height, marks, memos;
    size_t mark[MOST_DEPTH + 2]; /* heights */
    PyObject *stack[MOST_VALUES], *memo[MOST_MEMOS];
};

static HOT const char *skip(struct reader *r, size_t size)
{
    if (size > (size_t)(r->end - r->at))
        return NULL;
    return (r->at += size) - size;
}

static HOT bool take(struct reader *r, void *into, size_t size)
{
    const char *from = skip(r, size);
    return from && memcpy(into, from, size);
}

/* Borrowed. */
static PyObject *next_buffer(struct reader *r, PyTypeObject *type)
{
    bool left = r->pieces && ++r->buffers < PyList_Size(r->pieces);
    PyObject *buffer = left ? PyList_GetItem(r->pieces, r->buffers) : Py_None;
    return Py_IS_TYPE(buffer, type) ? buffer : NULL;
}

static PyArray_Descr *take_dtype(struct reader *r)
{
    uint64_t type;
    if (!take(r, &type, 8) || type > NPY_HALF)
        return NULL;
    return is_numeric((int)type) ? PyArray_DescrFromType((int)type) : NULL;
}

static PyObject *unpack_scalar(struct reader *r)
{
    long double content[2];
    PyArray_Descr *dtype = take_dtype(r);
    PyObject *scalar = dtype && take(r, content, (size_t)PyDataType_ELSIZE(dtype))
                           ? PyArray_Scalar(content, dtype, NULL)
                           : NULL;
    Py_XDECREF((PyObject *)dtype);
    return scalar;
}

static PyObject *unpack_array(struct reader *r)
{
    npy_intp shape[NPY_MAXDIMS];
    npy_intp axes;
    PyArray_Descr *dtype = take_dtype(r);
    if (!dtype || !take(r, &axes, 8) || (size_t)axes > NPY_MAXDIMS ||
        !take(r, shape, (size_t)axes * sizeof *shape)) {
        Py_XDECREF((PyObject *)dtype);
        return NULL;
    }
    size_t size = (size_t)PyDataType_ELSIZE(dtype);
    for (int axis = 0; axis < axes; axis++)
        size *= (size_t)shape[axis]; /* NumPy refuses a shape that overflows */
    if (size <= INLINE_BYTES) {
        PyObject *array =
            PyArray_NewFromDescr(&PyArray_Type, dtype, (int)axes, shape, NULL, NULL, 0, NULL);
        if (array && !take(r, PyArray_DATA((PyArrayObject *)array), size))
            Py_CLEAR(array);
        return array;
    }
    PyArrayObject *buffer = (PyArrayObject *)next_buffer(r, &PyArray_Type);
    if (!buffer || (size_t)PyArray_NBYTES(buffer) != size) {
        Py_DECREF((PyObject *)dtype);
        return NULL;
    }
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, (int)axes, shape, NULL,
                                           PyArray_DATA(buffer), NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef((PyObject *)buffer)))
        Py_CLEAR(array);
    return array;
}

static HOT PyObject *unpack_sized(struct reader *r, size_t width, bool is_text)
{
    uint32_t size = 0;
    const char *data = take(r, &size, width) ? skip(r, size) : NULL;
    if (!data)
        return NULL;
    return is_text ? PyUnicode_DecodeUTF8(data, size, "surrogatepass")
                   : PyBytes_FromStringAndSize(data, size);
}

static HOT PyObject *unpack_int(struct reader *r, size_t size, bool is_signed)
{
    uint64_t bits = 0;
    if (size - 1 >= 8 || !take(r, &bits, size))
        return NULL;
    size_t spare = is_signed ? 64 - 8 * size : 0;
    return PyLong_FromLongLong((int64_t)(bits << spare) >> spare);
}

static PyObject *unpack_float(struct reader *r)
{
    uint64_t bits;
    double number;
    if (!take(r, &bits, 8))
        return NULL;
    memcpy(&number, &(uint64_t){__builtin_bswap64(bits)}, 8);
    return PyFloat_FromDouble(number);
}

/* Drops the last mark, and returns how many values came after it; or too many, if there is none. */
static size_t since_mark(struct reader *r)
{
    return r->marks ? r->height - r->mark[--r->marks] : SIZE_MAX;
}

static PyObject *pop_tuple(struct reader *r, size_t count)
{
    PyObject *tuple = count <= r->height ? PyTuple_New((Py_ssize_t)count) : NULL;
    while (tuple && count--)
        PyTuple_SetItem(tuple, (Py_ssize_t)count, r->stack[--r->height]);
    return tuple;
}

/* Moves values into the list or dict below them, and pops that too. */
static PyObject *pop_filled(struct reader *r, size_t count, bool is_dict)
{
    if (count >= r->height || (is_dict && count % 2))
        return NULL;
    PyObject **items = r->stack + r->height - count, *whole = items[-1];
    if (!Py_IS_TYPE(whole, is_dict ? &PyDict_Type : &PyList_Type))
        return NULL;
    for (size_t i = 0; i < count; i += 1 + is_dict)
        if (is_dict ? PyDict_SetItem(whole, items[i], items[i + 1])
                    : PyList_Append(whole, items[i]))
            return NULL;
    while (count--)
        Py_DECREF(r->stack[--r->height]);
    return r->stack[--r->height];
}

static PyObject *pop_tensor(struct reader *r)
{
    if (!r->height)
        return NULL;
    PyObject *array = r->stack[--r->height];
    PyObject *tensor = unpacker_call_pure(r->unpacker, TO_TENSOR, array);
    Py_DECREF(array);
    return tensor;
}

static PyObject *pop_instance(struct reader *r)
{
    if (r->height < 3)
        return NULL;
    PyObject **parts = r->stack + r->height - 3;
    if (!PyUnicode_CheckExact(parts[0]) || !PyUnicode_CheckExact(parts[1]) ||
        !PyTuple_CheckExact(parts[2]))
        return NULL;
    PyObject *object = instance_new(r->unpacker, parts[0], parts[1], parts[2]);
    for (int i = 0; i < 3; i++)
        Py_DECREF(r->stack[--r->height]);
    return object;
}

static PyObject *pop_with_state(struct reader *r)
{
    if (r->height < 2 ||
        instance_set_state(r->unpacker, r->stack[r->height - 2], r->stack[r->height - 1]))
        return NULL;
    Py_DECREF(r->stack[--r->height]);
    return r->stack[--r->height];
}

/* The value that an opcode leaves on top of the stack. */
static HOT PyObject *evaluate(struct reader *r, uint8_t opcode)
{
    uint8_t number;
    switch (opcode) {
    case OP_NONE:
        return Py_NewRef(Py_None);
    case OP_NEWTRUE:
    case OP_NEWFALSE:
        return PyBool_FromLong(opcode == OP_NEWTRUE);
    case OP_BININT1:
        return unpack_int(r, 1, false);
    case OP_BININT2:
        return unpack_int(r, 2, false);
    case OP_BININT:
        return unpack_int(r, 4, true);
    case OP_LONG1:
        return take(r, &number, 1) ? unpack_int(r, number, true) : NULL;
    case OP_BINFLOAT:
        return unpack_float(r);
    case OP_SHORT_BINUNICODE:
    case OP_SHORT_BINBYTES:
        return unpack_sized(r, 1, opcode == OP_SHORT_BINUNICODE);
    case OP_BINUNICODE:
    case OP_BINBYTES:
        return unpack_sized(r, 4, opcode == OP_BINUNICODE);
    case OP_EMPTY_TUPLE:
        return PyTuple_New(0);
    case OP_TUPLE1:
    case OP_TUPLE2:
    case OP_TUPLE3:
        return pop_tuple(r, (size_t)opcode - OP_TUPLE1 + 1);
    case OP_TUPLE:
        return pop_tuple(r, since_mark(r));
    case OP_EMPTY_LIST:
        return PyList_New(0);
    case OP_APPEND:
    case OP_APPENDS:
        return pop_filled(r, opcode == OP_APPEND ? 1 : since_mark(r), false);
    case OP_EMPTY_DICT:
        return PyDict_New();
    case OP_SETITEM:
    case OP_SETITEMS:
        return pop_filled(r, opcode == OP_SETITEM ? 2 : since_mark(r), true);
    case OP_BINGET:
        return take(r, &number, 1) && number < r->memos ? Py_NewRef(r->memo[number]) : NULL;
    case OP_SCALAR:
        return unpack_scalar(r);
    case OP_ARRAY:
        return unpack_array(r);
    case OP_TENSOR:
        return pop_tensor(r);
    case OP_INSTANCE:
        return pop_instance(r);
    case OP_STATE:
        return pop_with_state(r);
    case OP_BUFFER:
        return Py_XNewRef(next_buffer(r, &PyBytes_Type));
    default:
        return NULL;
    }
}

static HOT bool run(struct reader *r, uint8_t opcode)
{
    switch (opcode) {
    case OP_PROTO:
        return skip(r, 1);
    case OP_FRAME:
        return skip(r, 8);
    case OP_MARK:
        if (r->marks == sizeof r->mark / sizeof *r->mark)
            return false;
        r->mark[r->marks++] = r->height;
        return true;
    case OP_MEMOIZE:
        if (!r->height || r->memos == MOST_MEMOS)
            return false;
        r->memo[r->memos++] = Py_NewRef(r->stack[r->height - 1]);
        return true;
    }
    PyObject *value = evaluate(r, opcode);
    if (value && r->height == MOST_VALUES)
        Py_CLEAR(value);
    return value && (r->stack[r->height++] = value);
}

PyObject *plain_unpack(struct unpacker *unpacker, PyObject *head, PyObject *pieces)
{
    if (Py_SIZE(head) > HEAD_BYTES)
        return NULL;
    struct reader r;
    r.unpacker = unpacker;
    r.pieces = pieces;
    r.at = PyBytes_AsString(head);
    r.end = r.at + Py_SIZE(head);
    r.height = r.marks = r.memos = (size_t)(r.buffers = 0);
    uint8_t opcode = 0;
    while (take(&r, &opcode, 1) && opcode != OP_STOP && run(&r, opcode)) {
    }
    PyObject *value = opcode == OP_STOP && r.height == 1 ? r.stack[--r.height] : NULL;
    while (r.height)
        Py_DECREF(r.stack[--r.height]);
    while (r.memos)
        Py_DECREF(r.memo[--r.memos]);
    return value;
}
