/* Holding resources in ways that Python code cannot: a descriptor and a finalizer that are safe
 * from signal handlers, and a view of a tensor's memory. */
#include "parcel.h"

#include <fcntl.h>

typedef struct {
    PyObject_HEAD
    int fd;
} Descriptor;

/* No Python code runs as it is made or dropped, so no signal handler can make it leak. */
static PyObject *duplicate(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int fd;
    Descriptor *self =
        PyArg_ParseTuple(args, "i", &fd) ? (Descriptor *)PyType_GenericAlloc(type, 0) : NULL;
    if (self && (self->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static PyObject *number(Descriptor *self, PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromLong(self->fd);
}

static PyObject *close_descriptor(Descriptor *self, PyObject *Py_UNUSED(ignored))
{
    if (self->fd >= 0)
        sr_os_close(self->fd);
    self->fd = -1;
    return Py_NewRef(Py_None);
}

static void dealloc(Descriptor *self)
{
    Py_DECREF(close_descriptor(self, NULL));
    free_object((PyObject *)self);
}

static int raise_again(void *error)
{
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE((PyObject *)error)), error,
                  PyException_GetTraceback(error));
    return -1;
}

/* Python would swallow what a signal handler raises in a finalizer. So a release() that was
 * interrupted is done again, and its exception is raised in the code that runs next. */
static void release_when_dropped(PyObject *self)
{
    PyObject *outer[3], *type, *error, *traceback;
    PyErr_Fetch(&outer[0], &outer[1], &outer[2]);
    Py_XDECREF(PyObject_CallMethod(self, "release", NULL));
    if (PyErr_Occurred()) {
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        PyException_SetTraceback(error, traceback ? traceback : Py_None);
        Py_XDECREF(PyObject_CallMethod(self, "_resume_release", "O", error));
        if (PyErr_Occurred())
            PyErr_WriteUnraisable(self);
        else if (Py_AddPendingCall(raise_again, Py_NewRef(error)))
            Py_DECREF(error);
        Py_DECREF(type);
        Py_DECREF(error);
        Py_XDECREF(traceback);
    }
    PyErr_Restore(outer[0], outer[1], outer[2]);
}

static PyObject *array_at(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 4 || !PyArray_DescrCheck(args[2]) || !PyTuple_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "expected an owner, an address, a dtype and a shape");
    npy_intp shape[NPY_MAXDIMS];
    Py_ssize_t axes = PyTuple_Size(args[3]);
    for (Py_ssize_t axis = 0; axis < axes && axis < NPY_MAXDIMS; axis++)
        shape[axis] = PyLong_AsSsize_t(PyTuple_GetItem(args[3], axis));
    void *address = PyLong_AsVoidPtr(args[1]);
    if (PyErr_Occurred())
        return NULL;
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(args[2]), (int)axes, shape,
                             NULL, address, NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(args[0])))
        Py_CLEAR(array);
    return array;
}

bool add_resources(PyObject *module)
{
    static PyMethodDef methods[] = {{"fileno", METHOD(number), METH_NOARGS, NULL},
                                    {"close", METHOD(close_descriptor), METH_NOARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, duplicate}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"shm_ring._core.Descriptor", sizeof(Descriptor), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    static PyMethodDef functions[] = {{"array_at", METHOD(array_at), METH_FASTCALL, NULL}, {0}};
    static PyType_Slot released_slots[] = {{Py_tp_finalize, release_when_dropped}, {0}};
    static PyType_Spec released_spec = {"shm_ring._core.ReleasedWhenDropped", sizeof(PyObject), 0,
                                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, released_slots};
    return add_type(module, &spec, NULL) && add_type(module, &released_spec, NULL) &&
           !PyModule_AddFunctions(module, functions);
}
