#include "objects.h"

#include "../../channel/overflow.h"

/* Borrowed. */
static PyObject *helper(void)
{
    static PyObject *module;
    if (!module)
        module = PyImport_ImportModule("shm_ring._objects.data");
    return module;
}

int object_pack(PyObject *object, struct parcel *parcel)
{
    *parcel = (struct parcel){0};
    if (!helper())
        return -1;
    PyObject *for_call = PyDict_GetItem(PyModule_GetDict(helper()), members[FOR_CALL]);
    return parcel_pack_wrapped(helper(), object, for_call, parcel);
}

void object_write(const struct parcel *parcel, char *payload)
{
    memcpy(payload, &parcel->size, SR_OBJECT_HEAD);
    parcel_write(parcel, sr_region_whole(payload + SR_OBJECT_HEAD, parcel->size), true);
}

void object_free(struct parcel *parcel, bool sent)
{
    if (parcel->pieces || parcel->references)
        parcel_free(helper(), parcel, sent);
}

void object_release_request(struct sr_call *call, bool is_delivered)
{
    struct parcel parcel = {.references = call->held};
    call->held = NULL;
    object_free(&parcel, is_delivered);
}

static void blame_reply(void)
{
    PyObject *type, *cause, *traceback;
    PyErr_Fetch(&type, &cause, &traceback);
    PyErr_NormalizeException(&type, &cause, &traceback);
    if (traceback)
        PyException_SetTraceback(cause, traceback);
    PyObject *error = PyObject_CallFunction(
        errors[ERROR_REMOTE], "N",
        PyUnicode_FromFormat("the reply cannot be unpickled in this process: %R", cause));
    if (error) {
        PyException_SetCause(error, Py_NewRef(cause));
        PyErr_SetObject(errors[ERROR_REMOTE], error);
    }
    Py_XDECREF(error);
    Py_XDECREF(type);
    Py_XDECREF(cause);
    Py_XDECREF(traceback);
}

PyObject *object_read_reply(const char *payload, uint64_t most_bytes)
{
    uint64_t size = sr_min(sr_object_size(payload), most_bytes);
    struct unpacker unpacker = {.helper = helper()};
    struct sr_region region = sr_region_whole((char *)payload + SR_OBJECT_HEAD, size);
    PyObject *pieces = unpacker.helper ? parcel_read(region, NULL, true) : NULL;
    if (!pieces)
        return NULL;
    PyObject *reply = parcel_unpack(&unpacker, pieces);
    bool interrupted = !reply && unpacker_was_interrupted(&unpacker);
    unpacker_finish(&unpacker, interrupted);
    Py_DECREF(pieces);
    if (!reply && !interrupted)
        blame_reply();
    return reply;
}

/* A request that cannot be read stands as the text of that error, and so fails alone. */
static PyObject *read_request(const struct sr_batcher *b, const struct sr_request *request)
{
    char *payload = request->slot + b->geometry->request_at, *base;
    uint64_t size = sr_object_size(payload);
    if (sr_object_fits(sr_request_record(b->geometry, request->head.method), size))
        return parcel_read(sr_region_whole(payload + SR_OBJECT_HEAD, size), NULL, true);
    if (sr_overflow_map_to_read(sr_batcher_area(b, request, SR_REQUEST), size, &base))
        return PyUnicode_FromString(sr_error_text());
    PyObject *pieces = parcel_read(sr_region_whole(base, size), NULL, true);
    sr_os_unmap(base, size);
    if (pieces || !PyErr_ExceptionMatches(PyExc_MemoryError))
        return pieces;
    PyErr_Clear();
    return PyUnicode_FromString("the batcher has no memory for this request");
}

int objects_read_requests(const struct sr_batcher *b, const struct sr_batch *batch, PyObject *list)
{
    for (struct sr_request *request = batch->members.first; request; request = request->next) {
        PyObject *pieces = read_request(b, request);
        int failed = !pieces || PyList_Append(list, pieces);
        Py_XDECREF(pieces);
        if (failed)
            return -1;
    }
    return 0;
}

/* Returns a status of the core. */
static int write_reply(const struct sr_batcher *b, const struct sr_request *request,
                       const struct parcel *parcel)
{
    char *payload = request->slot + b->geometry->reply_at, *base;
    if (sr_object_fits(&b->geometry->records[sr_reply_side(&request->head)], parcel->size)) {
        object_write(parcel, payload);
        return SHM_RING_OK;
    }
    int status;
    COPYING(parcel->size, status = sr_overflow_map_to_write(sr_batcher_area(b, request, SR_REPLY),
                                                            parcel->size, &base));
    if (status)
        return status;
    memcpy(payload, &parcel->size, SR_OBJECT_HEAD);
    parcel_write(parcel, sr_region_whole(base, parcel->size), true);
    sr_os_unmap(base, parcel->size);
    return SHM_RING_OK;
}

int objects_scatter(struct sr_batcher *b, struct sr_batch *batch, PyObject *replies)
{
    if (!PyList_Check(replies) || PyList_Size(replies) != batch->members.count) {
        PyErr_SetString(errors[ERROR_SPEC], "expected a list with a reply for each request");
        return -1;
    }
    struct sr_request *previous = NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(replies); i++) {
        struct sr_request *request = previous ? previous->next : batch->members.first;
        PyObject *reply = PyList_GetItem(replies, i);
        struct parcel parcel = {0};
        unsigned long long size;
        const char *error = NULL;
        if (PyUnicode_Check(reply)) {
            if (!(error = PyUnicode_AsUTF8AndSize(reply, NULL)))
                return -1;
        } else {
            if (!PyArg_ParseTuple(reply, "OK", &parcel.pieces, &size))
                return -1;
            parcel.size = size;
            error = write_reply(b, request, &parcel) ? sr_error_text() : NULL;
        }
        if (error)
            sr_batcher_fail_one(b, batch, previous, error);
        else
            previous = request;
    }
    sr_batcher_scatter(b, batch, NULL, 0);
    return 0;
}

static PyObject *pack_object(PyObject *Py_UNUSED(module), PyObject *object)
{
    struct parcel parcel;
    PyObject *packed = object_pack(object, &parcel)
                           ? NULL
                           : Py_BuildValue("OK", parcel.pieces, (unsigned long long)parcel.size);
    object_free(&parcel, packed);
    return packed;
}

/* What it claims by reference stays in the helper's `received`, for the caller to keep or drop. */
static PyObject *unpack_object(PyObject *Py_UNUSED(module), PyObject *pieces)
{
    if (!PyBytes_CheckExact(pieces) && !PyList_CheckExact(pieces))
        return PyErr_Format(PyExc_TypeError, "expected the pieces of an object");
    struct unpacker unpacker = {.helper = helper()};
    PyObject *object = unpacker.helper ? parcel_unpack(&unpacker, pieces) : NULL;
    Py_XDECREF(unpacker.handlers);
    return object;
}

PyMethodDef object_functions[] = {
    {"unpack_object", unpack_object, METH_O, NULL},
    {"pack_object", pack_object, METH_O, NULL},
    {0},
};
