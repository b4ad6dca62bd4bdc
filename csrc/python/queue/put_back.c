/* Returning to the queue the items that a process took and never handed over. */
#include "queue.h"

static int put_back(Attachment *self, PyObject *item)
{
    struct parcel parcel = {0};
    int failed;
    if (PyTuple_CheckExact(item)) {
        failed = parcel_pack(self->helper, PyTuple_GetItem(item, 0), &parcel);
    } else {
        parcel.pieces = Py_NewRef(item);
        failed = parcel_measure(&parcel);
    }
    struct sr_region region;
    int status = failed ? SHM_RING_OK : sr_queue_reserve_again(self->core, parcel.size, &region);
    if (status) {
        raise_status(status, ERROR_FULL);
    } else if (!failed) {
        parcel_write(&parcel, region, false);
        sr_queue_commit_again(self->core);
    }
    parcel_free(self->helper, &parcel, !failed && !status);
    return failed || status;
}

void attachment_put_back(Attachment *self)
{
    PyObject *type, *error, *traceback, *item;
    PyErr_Fetch(&type, &error, &traceback);
    while (self->core->segment.fd >= 0 && (item = pop_undelivered(self))) {
        if (put_back(self, item))
            PyErr_WriteUnraisable((PyObject *)self);
        Py_DECREF(item);
    }
    PyErr_Restore(type, error, traceback);
}
