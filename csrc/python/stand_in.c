/* The loops that a shared model's stand-in runs at each call; see shm_ring/sharing. */
#include "binding.h"

static bool are_lists_of_one_length(PyObject *one, PyObject *other)
{
    if (PyList_Check(one) && PyList_Check(other) && PyList_Size(one) == PyList_Size(other))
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
    for (Py_ssize_t i = 0, end = PyList_Size(dicts); i < end; i++) {
        PyObject *dict = PyList_GetItem(dicts, i), *key = PyList_GetItem(keys, i);
        PyObject *value = dict && key ? PyDict_GetItemWithError(dict, key) : NULL;
        if (!value && PyErr_Occurred())
            return NULL;
        if ((value ? value : missing) != PyList_GetItem(values, i))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    }
    return Py_NewRef(Py_True);
}

static PyObject *has_lengths(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected containers and lengths");
    if (!are_lists_of_one_length(args[0], args[1]))
        return NULL;
    for (Py_ssize_t i = 0, end = PyList_Size(args[0]); i < end; i++) {
        PyObject *container = PyList_GetItem(args[0], i), *length = PyList_GetItem(args[1], i);
        if (!container || !length || PyObject_Size(container) != PyLong_AsSsize_t(length))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    }
    return Py_NewRef(Py_True);
}

/* The pieces lie one after the other in the array, from `start` on. */
static PyObject *copy_pieces(PyObject *const *args, Py_ssize_t count, bool into_array)
{
    PyArrayObject *array = count == 4 && PyArray_Check(args[0]) ? (PyArrayObject *)args[0] : NULL;
    if (!array || !PyArray_ISCARRAY(array) || PyArray_ITEMSIZE(array) != 1)
        return PyErr_Format(PyExc_TypeError, "expected bytes, a start, addresses and sizes");
    size_t at = PyLong_AsSize_t(args[1]), room = (size_t)PyArray_SIZE(array);
    if (PyErr_Occurred() || !are_lists_of_one_length(args[2], args[3]))
        return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(args[2]); i++) {
        char *piece = PyLong_AsVoidPtr(PyList_GetItem(args[2], i));
        size_t size = PyLong_AsSize_t(PyList_GetItem(args[3], i));
        if (PyErr_Occurred())
            return NULL;
        if (at > room || size > room - at || (size && !piece))
            return PyErr_Format(PyExc_ValueError, "a piece does not fit, or has no memory");
        char *place = PyArray_BYTES(array) + at;
        if (size)
            memcpy(into_array ? place : piece, into_array ? piece : place, size);
        at += size;
    }
    return Py_NewRef(Py_None);
}

static PyObject *join_pieces(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    return copy_pieces(args, count, true);
}

static PyObject *split_pieces(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    return copy_pieces(args, count, false);
}

bool add_stand_in_loops(PyObject *module)
{
    static PyMethodDef functions[] = {{"has_entries", METHOD(has_entries), METH_FASTCALL, NULL},
                                      {"has_lengths", METHOD(has_lengths), METH_FASTCALL, NULL},
                                      {"join_pieces", METHOD(join_pieces), METH_FASTCALL, NULL},
                                      {"split_pieces", METHOD(split_pieces), METH_FASTCALL, NULL},
                                      {0}};
    return !PyModule_AddFunctions(module, functions);
}
