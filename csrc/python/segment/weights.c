/* The methods of a Segment by which a server's weights travel. */
#include "segment.h"

PyObject *segment_weight_store(Segment *self, PyObject *args)
{
    const struct sr_geometry *g = &self->core->geometry;
    ull offset, size, room = g->total - g->store_at;
    int allocate, result = SHM_RING_OK;
    if (!PyArg_ParseTuple(args, "KKp", &offset, &size, &allocate))
        return NULL;
    if (offset > room || size > room - offset)
        return raise_status(sr_damaged(self->core->name, "its weight store is too short"),
                            ERROR_TIMEOUT);
    if (allocate) {
        Py_BEGIN_ALLOW_THREADS
        result = sr_segment_allocate(self->core, g->store_at + offset, size);
        Py_END_ALLOW_THREADS
    }
    if (result)
        return raise_status(result, ERROR_TIMEOUT);
    return segment_bytes(self, sr_segment_at(self->core, g->store_at + offset), size, true);
}

PyObject *segment_post(Segment *self, PyObject *Py_UNUSED(ignored))
{
    /* [post] */
    uint64_t version = atomic_fetch_add(&self->core->header->posted, 1) + 1;
    sr_doorbell_ring_readers(self->core);
    return PyLong_FromUnsignedLongLong(version);
}

static void drop_lock(PyObject *capsule)
{
    struct sr_lock *lock = PyCapsule_GetPointer(capsule, NULL);
    sr_os_unlock(lock);
    PyMem_Free(lock);
}

PyObject *segment_try_lock(Segment *self, PyObject *arg)
{
    uint32_t byte;
    if (parse_index(arg, SR_LOCK_READERS, &byte))
        return NULL;
    struct sr_lock *lock = PyMem_Calloc(1, sizeof *lock);
    PyObject *capsule = lock ? PyCapsule_New(lock, NULL, drop_lock) : PyErr_NoMemory();
    if (!capsule) {
        PyMem_Free(lock);
        return NULL;
    }
    int error = sr_os_lock(self->core->fd, byte, lock);
    if (!error)
        return capsule;
    Py_DECREF(capsule);
    if (error == EAGAIN)
        return Py_NewRef(Py_None);
    return raise_status(
        sr_fail_segment(error, "cannot lock segment '%s': %s", self->core->name, strerror(error)),
        ERROR_TIMEOUT);
}
