#include "plain.h"

#include "../../ring/spill.h"

static uint64_t size_of(PyObject *piece)
{
    if (PyBytes_CheckExact(piece))
        return (uint64_t)Py_SIZE(piece);
    return (uint64_t)PyArray_NBYTES((PyArrayObject *)piece);
}

static char *data_of(PyObject *piece)
{
    return PyBytes_CheckExact(piece) ? PyBytes_AsString(piece)
                                     : PyArray_BYTES((PyArrayObject *)piece);
}

/* An entry of the table is a size, and then two bits that say what the piece is. */
enum piece_kind { PIECE_ARRAY, PIECE_BYTES, PIECE_TENSOR, PIECE_KINDS = 4 };

static enum piece_kind kind_of(PyObject *piece)
{
    if (PyBytes_CheckExact(piece))
        return PIECE_BYTES;
    if (size_of(piece) < LONG_COPY_BYTES)
        return PIECE_ARRAY;
    while (PyArray_Check(piece) && PyArray_BASE((PyArrayObject *)piece))
        piece = PyArray_BASE((PyArrayObject *)piece);
    PyObject *owner = PyType_GetName(Py_TYPE(piece));
    bool is_tensor = owner && !PyUnicode_CompareWithASCIIString(owner, "UntypedStorage");
    Py_XDECREF(owner);
    return is_tensor ? PIECE_TENSOR : PIECE_ARRAY;
}

/* Puts the table in front of a list of pieces. */
static int add_table(struct parcel *parcel)
{
    Py_ssize_t count = PyList_Size(parcel->pieces);
    PyObject *table = PyBytes_FromStringAndSize(NULL, 1 + 8 * (count + 1));
    if (!table)
        return -1;
    char *at = PyBytes_AsString(table);
    *at++ = (char)PARCEL_TABLE;
    memcpy(at, &(uint64_t){(uint64_t)count}, 8);
    parcel->size = size_of(table);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *piece = PyList_GetItem(parcel->pieces, i);
        memcpy(at += 8, &(uint64_t){size_of(piece) * PIECE_KINDS + kind_of(piece)}, 8);
        parcel->size += size_of(piece);
    }
    int failed = PyList_Insert(parcel->pieces, 0, table);
    Py_DECREF(table);
    return failed;
}

int parcel_measure(struct parcel *parcel)
{
    if (!PyBytes_CheckExact(parcel->pieces))
        return add_table(parcel);
    parcel->size = size_of(parcel->pieces);
    return 0;
}

int parcel_pack_wrapped(PyObject *helper, PyObject *object, PyObject *wrap, struct parcel *parcel)
{
    *parcel = (struct parcel){.pieces = plain_pack(helper, object)};
    if (!parcel->pieces && !PyErr_Occurred() && (parcel->references = PyList_New(0))) {
        object = wrap ? PyObject_CallFunctionObjArgs(wrap, object, NULL) : Py_NewRef(object);
        if (object)
            parcel->pieces = PyObject_CallMethodObjArgs(helper, members[DUMPS], object,
                                                        parcel->references, NULL);
        Py_XDECREF(object);
    }
    return parcel->pieces ? parcel_measure(parcel) : -1;
}

int parcel_pack(PyObject *helper, PyObject *object, struct parcel *parcel)
{
    return parcel_pack_wrapped(helper, object, NULL, parcel);
}

/* A piece that is too large to stay in the cache goes past it, and is not first read there. */
static void copy_piece(struct sr_region *region, char *piece, uint64_t size, bool into_region)
{
    for (uint64_t done = 0, step; done < size; done += step) {
        step = sr_min(size - done, region->unbroken);
        char *shared = sr_region_skip(region, step);
        char *to = into_region ? shared : piece + done, *from = into_region ? piece + done : shared;
        if (size < 4 << 20)
            memcpy(to, from, step);
        else
            copy_bytes_uncached(to, from, step);
    }
}

void parcel_write(const struct parcel *parcel, struct sr_region region, bool may_yield)
{
    if (PyBytes_CheckExact(parcel->pieces))
        sr_region_write(&region, PyBytes_AsString(parcel->pieces), parcel->size);
    else
        for (Py_ssize_t i = 0; i < PyList_Size(parcel->pieces); i++) {
            PyObject *piece = PyList_GetItem(parcel->pieces, i);
            char *data = data_of(piece);
            uint64_t size = sr_min(size_of(piece), region.size);
            COPYING(may_yield ? size : 0, copy_piece(&region, data, size, true));
        }
}

int parcel_spill(const struct parcel *parcel, const struct sr_segment *segment, uint32_t lane)
{
    char *base;
    int status;
    COPYING(parcel->size, status = sr_spill_map_to_write(segment, lane, parcel->size, &base));
    if (!status) {
        parcel_write(parcel, sr_region_whole(base, parcel->size), true);
        sr_os_unmap(base, parcel->size);
    }
    return status;
}

/* Calls a member with an argument and the exception that is set. If it raises, its exception takes
 * over. */
static PyObject *call_aside(PyObject *helper, enum member member, PyObject *argument)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *result = PyObject_CallMethodObjArgs(helper, members[member], argument, error, NULL);
    if (result) {
        PyErr_Restore(type, error, traceback);
    } else {
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
    return result;
}

void parcel_free(PyObject *helper, struct parcel *parcel, bool sent)
{
    if (!sent && parcel->references && PyList_Size(parcel->references))
        Py_XDECREF(call_aside(helper, WITHDRAW, parcel->references));
    Py_CLEAR(parcel->pieces);
    Py_CLEAR(parcel->references);
}

static bool has_table(struct sr_region region)
{
    return region.size >= 9 && (uint8_t)*region.start == PARCEL_TABLE;
}

/* Moves to the table's first entry, and returns how many there are: none if that is rubbish. */
static uint64_t open_table(struct sr_region *region)
{
    uint64_t count;
    sr_region_skip(region, 1);
    sr_region_read(region, &count, 8);
    return count <= region->size / 8 ? count : 0;
}

PyObject *parcel_tensor_sizes(struct sr_region region)
{
    if (region.size < LONG_COPY_BYTES || !has_table(region))
        return NULL;
    bool paused = PyGC_Disable(); /* see parcel_read() */
    PyObject *sizes = PyList_New(0);
    for (uint64_t count = open_table(&region), left = region.size, entry; sizes && count--;) {
        sr_region_read(&region, &entry, 8);
        if (entry % PIECE_KINDS != PIECE_TENSOR || entry / PIECE_KINDS > left)
            continue;
        left -= entry / PIECE_KINDS;
        PyObject *size = PyLong_FromUnsignedLongLong(entry / PIECE_KINDS);
        if (!size || PyList_Append(sizes, size))
            Py_CLEAR(sizes);
        Py_XDECREF(size);
    }
    if (sizes && !Py_SIZE(sizes))
        Py_CLEAR(sizes);
    if (paused)
        PyGC_Enable();
    return sizes;
}

static PyObject *new_piece(uint64_t size, enum piece_kind kind, PyObject *tensors, Py_ssize_t *used)
{
    npy_intp length = (npy_intp)size;
    if (kind == PIECE_TENSOR && tensors && *used < Py_SIZE(tensors)) {
        PyObject *piece = PyList_GetItem(tensors, (*used)++);
        if (size_of(piece) == size)
            return Py_NewRef(piece);
    }
    return kind == PIECE_BYTES ? PyBytes_FromStringAndSize(NULL, length)
                               : PyArray_SimpleNew(1, &length, NPY_UINT8);
}

static PyObject *fill_piece(PyObject *piece, struct sr_region *region, bool may_yield)
{
    if (piece) {
        char *into = data_of(piece);
        uint64_t size = size_of(piece);
        COPYING(may_yield ? size : 0, copy_piece(region, into, size, false));
    }
    return piece;
}

/* A table that is rubbish gives an empty list, which cannot be unpacked. */
static PyObject *read_pieces(struct sr_region region, PyObject *tensors, bool may_yield)
{
    uint64_t count = open_table(&region), entry;
    struct sr_region table = region;
    for (uint64_t i = 0; i < count; i++)
        sr_region_read(&region, &entry, 8);
    PyObject *pieces = PyList_New(0);
    for (Py_ssize_t used = 0; pieces && count--;) {
        sr_region_read(&table, &entry, 8);
        if (entry / PIECE_KINDS > region.size) {
            Py_DECREF(pieces);
            return PyList_New(0);
        }
        PyObject *piece = new_piece(entry / PIECE_KINDS, entry % PIECE_KINDS, tensors, &used);
        if (!fill_piece(piece, &region, may_yield) || PyList_Append(pieces, piece))
            Py_CLEAR(pieces);
        Py_XDECREF(piece);
    }
    return pieces;
}

PyObject *parcel_read(struct sr_region region, PyObject *tensors, bool may_yield)
{
    if (!has_table(region))
        return fill_piece(PyBytes_FromStringAndSize(NULL, (Py_ssize_t)region.size), &region,
                          may_yield);
    /* A new list can start a collection, whose finalizers are Python code. */
    bool paused = !may_yield && PyGC_Disable();
    PyObject *pieces = read_pieces(region, tensors, may_yield);
    if (paused)
        PyGC_Enable();
    return pieces;
}

PyObject *parcel_receive(struct unpacker *unpacker, struct sr_region region)
{
    if (region.size < LONG_COPY_BYTES)
        return parcel_read(region, NULL, true);
    PyObject *sizes = parcel_tensor_sizes(region);
    PyObject *tensors = sizes ? unpacker_call(unpacker, ALLOCATE, sizes) : NULL;
    PyObject *pieces = PyErr_Occurred() ? NULL : parcel_read(region, tensors, true);
    Py_XDECREF(sizes);
    Py_XDECREF(tensors);
    return pieces;
}

PyObject *parcel_unpack(struct unpacker *unpacker, PyObject *pieces)
{
    bool alone = PyBytes_CheckExact(pieces);
    PyObject *head = alone ? pieces : PyList_Size(pieces) ? PyList_GetItem(pieces, 0) : Py_None;
    if (!PyBytes_CheckExact(head))
        return raise_status(sr_fail_segment(EBADMSG, "a message is damaged: it holds no object"),
                            ERROR_EMPTY);
    PyObject *object = plain_unpack(unpacker, head, alone ? NULL : pieces);
    return object || PyErr_Occurred() ? object : unpacker_call(unpacker, LOADS, pieces);
}

bool unpacker_was_interrupted(struct unpacker *unpacker)
{
    if (unpacker->is_interrupted)
        return true;
    if (!unpacker->handlers) /* no Python code has run */
        return false;
    PyObject *verdict = call_aside(unpacker->helper, IS_FROM_HANDLER, unpacker->handlers);
    bool interrupted = verdict != Py_False;
    Py_XDECREF(verdict);
    return interrupted;
}

void unpacker_finish(struct unpacker *unpacker, bool will_repeat)
{
    if (!unpacker->handlers)
        return;
    Py_CLEAR(unpacker->handlers);
    PyObject *names = PyModule_GetDict(unpacker->helper);
    PyObject *received = PyDict_GetItem(names, members[RECEIVED]);
    if (!received || PyDict_Size(received) <= 0)
        return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_native_id());
    PyObject *own = thread ? PyDict_GetItem(received, thread) : NULL;
    if (own && will_repeat)
        PyDict_Update(PyDict_GetItem(names, members[KEPT]), own);
    if (own)
        PyDict_DelItem(received, thread);
    Py_XDECREF(thread);
    PyErr_Restore(type, error, traceback);
}

PyObject *parcel_list(PyObject *values)
{
    if (PyUnicode_Check(values) || PyBytes_Check(values) || PyByteArray_Check(values) ||
        PyMemoryView_Check(values) || PyDict_Check(values))
        return PyErr_Format(errors[ERROR_SPEC],
                            "put_many takes a list of messages, not one message");
    return PySequence_Tuple(values);
}

static void note_progress(Py_ssize_t sent)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallMethod(error, "add_note", "N",
                                   PyUnicode_FromFormat("the first %zd went in", sent)));
    PyErr_Restore(type, error, traceback);
}

PyObject *parcel_count_sent(int failed, Py_ssize_t sent, const struct timeout *timeout)
{
    if (failed && !(timeout->deadline && PyErr_ExceptionMatches(errors[ERROR_FULL]))) {
        if (sent)
            note_progress(sent);
        return NULL;
    }
    PyErr_Clear();
    return PyLong_FromSsize_t(sent);
}
