/* Arrays over a segment's memory. */
#include "segment.h"

PyObject *segment_view(Segment *segment, PyArray_Descr *dtype, int dimensions, npy_intp *shape,
                       const char *data, bool writable)
{
    PyObject *view = PyArray_NewFromDescr(&PyArray_Type, dtype, dimensions, shape, NULL,
                                          (void *)data, writable ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef((PyObject *)segment)))
        Py_CLEAR(view);
    return view;
}

PyObject *segment_bytes(Segment *segment, const char *data, uint64_t size, bool writable)
{
    npy_intp length = (npy_intp)size;
    return segment_view(segment, PyArray_DescrFromType(NPY_UINT8), 1, &length, data, writable);
}
