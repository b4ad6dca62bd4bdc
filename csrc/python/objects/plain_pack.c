/* Packing a plain value. A function returns false for any other value, or with an exception. */
#include "plain.h"

#include "instance.h"

struct writer {
    PyObject *helper, *pieces;
    PyObject *storages; /* a set, in which the helper notes those of the tensors so far */
    size_t size, values, memos;
    PyObject *memo[MOST_MEMOS];
    char head[HEAD_BYTES];
};

static HOT bool emit(struct writer *w, const void *data, size_t size)
{
    if (size > HEAD_BYTES - w->size)
        return false;
    memcpy(w->head + w->size, data, size);
    w->size += size;
    return true;
}

static HOT bool emit_byte(struct writer *w, int byte) { return emit(w, &(char){(char)byte}, 1); }

/* An opcode, and the low bytes of a number. */
static HOT bool emit_number(struct writer *w, enum opcode opcode, uint64_t number, size_t size)
{
    return emit_byte(w, opcode) && emit(w, &number, size);
}

static HOT int find_memo(const struct writer *w, PyObject *value)
{
    for (size_t i = 0; i < w->memos; i++)
        if (w->memo[i] == value)
            return (int)i;
    return -1;
}

static HOT bool memoize(struct writer *w, PyObject *value)
{
    if (w->memos == MOST_MEMOS)
        return false;
    w->memo[w->memos++] = Py_NewRef(value);
    return emit_byte(w, OP_MEMOIZE);
}

/* The first piece is a place for the head. */
static bool add_buffer(struct writer *w, PyObject *buffer)
{
    return (w->pieces || (w->pieces = Py_BuildValue("[O]", Py_None))) &&
           !PyList_Append(w->pieces, buffer);
}

static bool pack_array(struct writer *w, PyArrayObject *array)
{
    PyArray_Descr *dtype = PyArray_DESCR(array);
    bool dense = PyArray_IS_C_CONTIGUOUS(array);
    int axes = PyArray_NDIM(array);
    if (!is_numeric(dtype->type_num) || !PyArray_ISNOTSWAPPED(array) ||
        PyDataType_METADATA(dtype) || PyDataType_HASFIELDS(dtype) ||
        (!dense && PyArray_IS_F_CONTIGUOUS(array)))
        return false;
    if (!emit_number(w, OP_ARRAY, (uint64_t)dtype->type_num, 8) || !emit(w, &(npy_intp){axes}, 8) ||
        (axes && !emit(w, PyArray_DIMS(array), (size_t)axes * sizeof(npy_intp))))
        return false;
    PyObject *flat = dense ? Py_NewRef((PyObject *)array) : PyArray_NewCopy(array, NPY_CORDER);
    size_t size = (size_t)PyArray_NBYTES(array);
    bool done = flat && (size > INLINE_BYTES ? add_buffer(w, flat)
                                             : emit(w, PyArray_DATA((PyArrayObject *)flat), size));
    Py_XDECREF(flat);
    return done;
}

static bool pack_scalar(struct writer *w, PyObject *value)
{
    long double content[2] = {0};
    PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
    bool done = dtype && is_numeric(dtype->type_num) && dtype->typeobj == Py_TYPE(value);
    if (done) {
        PyArray_ScalarAsCtype(value, content);
        done = emit_number(w, OP_SCALAR, (uint64_t)dtype->type_num, 8) &&
               emit(w, content, (size_t)PyDataType_ELSIZE(dtype));
    }
    Py_XDECREF((PyObject *)dtype);
    return done;
}

static bool is_tensor(const struct writer *w, PyObject *value)
{
    return (PyObject *)Py_TYPE(value) ==
           PyDict_GetItem(PyModule_GetDict(w->helper), members[TENSOR]);
}

static bool pack_tensor(struct writer *w, PyObject *value)
{
    if (!w->storages && !(w->storages = PySet_New(NULL)))
        return false;
    PyObject *array =
        PyObject_CallMethodObjArgs(w->helper, members[TO_ARRAY], value, w->storages, NULL);
    bool done = array && PyArray_CheckExact(array) && pack_array(w, (PyArrayObject *)array) &&
                emit_byte(w, OP_TENSOR);
    Py_XDECREF(array);
    return done;
}

static bool pack(struct writer *w, PyObject *value, int depth);

/* A tensor's conversion is Python code, during which a list or a dict can change. */
static bool pack_held(struct writer *w, PyObject *value, int depth)
{
    Py_INCREF(value);
    bool done = pack(w, value, depth);
    Py_DECREF(value);
    return done;
}

static bool pack_dict(struct writer *w, PyObject *dict, int depth)
{
    PyObject *key, *item;
    Py_ssize_t count = PyDict_Size(dict), left = count, at = 0;
    bool done =
        emit_byte(w, OP_EMPTY_DICT) && memoize(w, dict) && (count < 2 || emit_byte(w, OP_MARK));
    for (; done && PyDict_Next(dict, &at, &key, &item); left--) {
        Py_INCREF(item);
        done = pack_held(w, key, depth) && pack(w, item, depth);
        Py_DECREF(item);
    }
    return done && !left && (!count || emit_byte(w, count < 2 ? OP_SETITEM : OP_SETITEMS));
}

static bool pack_list(struct writer *w, PyObject *list, int depth)
{
    Py_ssize_t count = Py_SIZE(list);
    bool done = count < MOST_VALUES && emit_byte(w, OP_EMPTY_LIST) && memoize(w, list) &&
                (count < 2 || emit_byte(w, OP_MARK));
    for (Py_ssize_t i = 0; done && i < count; i++)
        done = i < Py_SIZE(list) && pack_held(w, PyList_GetItem(list, i), depth);
    return done && (!count || emit_byte(w, count < 2 ? OP_APPEND : OP_APPENDS));
}

static bool pack_tuple(struct writer *w, PyObject *tuple, int depth)
{
    Py_ssize_t count = Py_SIZE(tuple);
    if (!count)
        return emit_byte(w, OP_EMPTY_TUPLE);
    bool done = count <= 3 || emit_byte(w, OP_MARK);
    for (Py_ssize_t i = 0; done && i < count; i++)
        done = pack(w, PyTuple_GetItem(tuple, i), depth);
    /* One that is in the memo by now holds itself. */
    return done && find_memo(w, tuple) < 0 &&
           emit_byte(w, count <= 3 ? OP_TUPLE1 + (int)count - 1 : OP_TUPLE) && memoize(w, tuple);
}

static bool pack_instance(struct writer *w, PyObject *value, int depth)
{
    struct instance instance;
    if (!instance_take_apart(w->helper, value, &instance))
        return false;
    bool done =
        pack(w, instance.module, depth) && pack(w, instance.name, depth) && emit_byte(w, OP_MARK);
    for (Py_ssize_t i = 1; done && i < Py_SIZE(instance.arguments); i++)
        done = pack(w, PyTuple_GetItem(instance.arguments, i), depth);
    /* As with a tuple, one that is in the memo by now holds itself. */
    done = done && find_memo(w, value) < 0 && emit_byte(w, OP_TUPLE) && emit_byte(w, OP_INSTANCE) &&
           memoize(w, value);
    if (done && instance.state != Py_None)
        done = pack(w, instance.state, depth) && emit_byte(w, OP_STATE);
    instance_release(&instance);
    return done;
}

static HOT bool pack_sized(struct writer *w, enum opcode brief, enum opcode full, const char *data,
                           size_t size)
{
    return (size < 256 ? emit_number(w, brief, size, 1) : emit_number(w, full, size, 4)) &&
           emit(w, data, size);
}

static bool pack_text(struct writer *w, PyObject *value)
{
    Py_ssize_t size;
    if (PyUnicode_GetLength(value) > HEAD_BYTES)
        return false;
    const char *text = PyUnicode_AsUTF8AndSize(value, &size);
    if (!text) /* a lone surrogate */
        PyErr_Clear();
    return text && pack_sized(w, OP_SHORT_BINUNICODE, OP_BINUNICODE, text, (size_t)size);
}

static bool pack_bytes(struct writer *w, PyObject *value)
{
    size_t size = (size_t)Py_SIZE(value);
    return size >= HEAD_BYTES - w->size
               ? emit_byte(w, OP_BUFFER) && add_buffer(w, value)
               : pack_sized(w, OP_SHORT_BINBYTES, OP_BINBYTES, PyBytes_AsString(value), size);
}

static bool pack_int(struct writer *w, PyObject *value)
{
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    uint64_t bits = (uint64_t)number;
    if (overflow)
        return false;
    if (bits < 1 << 16)
        return bits < 256 ? emit_number(w, OP_BININT1, bits, 1)
                          : emit_number(w, OP_BININT2, bits, 2);
    if (number == (int32_t)number)
        return emit_number(w, OP_BININT, bits, 4);
    size_t size = (size_t)(8 - __builtin_clrsbll(number) / 8);
    return emit_number(w, OP_LONG1, size, 1) && emit(w, &bits, size);
}

static bool pack(struct writer *w, PyObject *value, int depth)
{
    if (++w->values > MOST_VALUES || depth++ > MOST_DEPTH)
        return false;
    if (PyLong_CheckExact(value))
        return pack_int(w, value);
    if (PyFloat_CheckExact(value)) {
        uint64_t bits;
        memcpy(&bits, &(double){PyFloat_AsDouble(value)}, 8);
        return emit_number(w, OP_BINFLOAT, __builtin_bswap64(bits), 8);
    }
    if (value == Py_None || PyBool_Check(value))
        return emit_byte(w, value == Py_None   ? OP_NONE
                            : value == Py_True ? OP_NEWTRUE
                                               : OP_NEWFALSE);
    int memo = find_memo(w, value);
    if (memo >= 0)
        return emit_number(w, OP_BINGET, (uint64_t)memo, 1);
    if (PyTuple_CheckExact(value))
        return pack_tuple(w, value, depth);
    if (PyList_CheckExact(value))
        return pack_list(w, value, depth);
    if (PyDict_CheckExact(value))
        return pack_dict(w, value, depth);
    bool done;
    if (PyUnicode_CheckExact(value))
        done = pack_text(w, value);
    else if (PyBytes_CheckExact(value))
        done = pack_bytes(w, value);
    else if (PyArray_CheckExact(value))
        done = pack_array(w, (PyArrayObject *)value);
    else if (PyArray_IsScalar(value, Generic))
        done = pack_scalar(w, value);
    else if (is_tensor(w, value))
        done = pack_tensor(w, value);
    else
        return pack_instance(w, value, depth);
    return done && memoize(w, value);
}

/* Writes what precedes the first value, and returns where that starts. */
static char *add_preamble(char *values, uint64_t size)
{
    if (size >= 4) {
        memcpy(values -= 8, &size, 8);
        *--values = (char)OP_FRAME;
    }
    *--values = 5;
    *--values = (char)OP_PROTO;
    return values;
}

PyObject *plain_pack(PyObject *helper, PyObject *value)
{
    enum { PREAMBLE = 11 };
    struct writer w;
    w.helper = helper;
    w.pieces = w.storages = NULL;
    w.size = PREAMBLE;
    w.values = w.memos = 0;
    PyObject *head = NULL;
    if (pack(&w, value, 0) && emit_byte(&w, OP_STOP)) {
        char *start = add_preamble(w.head + PREAMBLE, w.size - PREAMBLE);
        head = PyBytes_FromStringAndSize(start, w.head + w.size - start);
    }
    while (w.memos)
        Py_DECREF(w.memo[--w.memos]);
    Py_XDECREF(w.storages);
    if (head && w.pieces && !PyList_SetItem(w.pieces, 0, head))
        return w.pieces;
    Py_XDECREF(w.pieces);
    return head;
}
