/* The loops of a shared model's guard (shm_ring/sharing/tracing/_guard.py). They run before each
 * served call, over hundreds of entries. */
#include "parcel.h"

static bool are_lists_of_one_length(PyObject *first, PyObject *second)
{
    if (PyList_Check(first) && PyList_Check(second) && Py_SIZE(first) == Py_SIZE(second))
        return true;
    PyErr_SetString(PyExc_TypeError, "expected lists of one length");
    return false;
}

static PyObject *has_entries(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 4)
        return PyErr_Format(PyExc_TypeError, "expected dicts, keys, values and a default");
    PyObject *dicts = args[0], *keys = args[1], *values = args[2], *missing = args[3];
    if (!are_lists_of_one_length(dicts, keys) || !are_lists_of_one_length(dicts, values))
        return NULL;
    for (Py_ssize_t i = 0; i < Py_SIZE(dicts); i++) {
        PyObject *value =
            PyDict_GetItemWithError(PyList_GetItem(dicts, i), PyList_GetItem(keys, i));
        if (!value && PyErr_Occurred())
            return NULL;
        if ((value ? value : missing) != PyList_GetItem(values, i))
            return Py_NewRef(Py_False);
    }
    return Py_NewRef(Py_True);
}

static PyObject *has_lengths(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected containers and their lengths");
    PyObject *containers = args[0], *lengths = args[1];
    if (!are_lists_of_one_length(containers, lengths))
        return NULL;
    for (Py_ssize_t i = 0; i < Py_SIZE(containers); i++) {
        Py_ssize_t length = PyObject_Length(PyList_GetItem(containers, i));
        if (length < 0)
            return NULL;
        if (length != PyLong_AsSsize_t(PyList_GetItem(lengths, i)))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    }
    return Py_NewRef(Py_True);
}

bool add_comparisons(PyObject *module)
{
    static PyMethodDef functions[] = {{"has_entries", METHOD(has_entries), METH_FASTCALL, NULL},
                                      {"has_lengths", METHOD(has_lengths), METH_FASTCALL, NULL},
                                      {0}};
    return !PyModule_AddFunctions(module, functions);
}
