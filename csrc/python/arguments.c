/* Argument parsing for METH_FASTCALL, which the limited API leaves to the extension. */
#include "binding.h"

static const char *const NAMES[KEYWORDS] = {"record", "records", "request", "count",
                                            "nbytes", "timeout", "out",     "latest",
                                            "obj",    "block",   "items",   "value"};
static PyObject *interned[KEYWORDS];

int intern_keywords(void)
{
    for (int i = 0; i < KEYWORDS; i++)
        if (!(interned[i] = PyUnicode_InternFromString(NAMES[i])))
            return -1;
    return 0;
}

static int find_keyword(const struct signature *signature, PyObject *name)
{
    for (int i = 0; i < signature->count; i++)
        if (name == interned[signature->keywords[i]])
            return i;
    for (int i = 0; i < signature->count && PyUnicode_Check(name); i++)
        if (PyUnicode_Compare(name, interned[signature->keywords[i]]) == 0)
            return i;
    return -1;
}

int parse_keyword(const struct signature *signature, PyObject *name, PyObject *value,
                  Py_ssize_t given, PyObject **values)
{
    int i = find_keyword(signature, name);
    if (i < given) {
        PyErr_Format(PyExc_TypeError, "%s() got %s argument %R", signature->function,
                     i < 0 ? "an unexpected keyword" : "multiple values for", name);
        return -1;
    }
    values[i] = value;
    return 0;
}

int parse_arguments(const struct signature *signature, PyObject *const *args, Py_ssize_t given,
                    PyObject *names, PyObject **values)
{
    if (given > signature->positional) {
        PyErr_Format(PyExc_TypeError,
                     "%s() got too many positional arguments: options such as "
                     "timeout= are keyword-only",
                     signature->function);
        return -1;
    }
    for (Py_ssize_t i = 0; i < given; i++)
        values[i] = args[i];
    for (Py_ssize_t i = 0, count = names ? PyTuple_Size(names) : 0; i < count; i++)
        if (parse_keyword(signature, PyTuple_GetItem(names, i), args[given + i], given, values))
            return -1;
    if (signature->required && !values[0]) {
        PyErr_Format(PyExc_TypeError, "%s() is missing its argument '%s'", signature->function,
                     NAMES[signature->keywords[0]]);
        return -1;
    }
    return 0;
}

int parse_size(PyObject *value, const char *name, Py_ssize_t least, Py_ssize_t *size)
{
    if (!PyIndex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be an integer, got %.80R", name, value);
        return -1;
    }
    *size = PyNumber_AsSsize_t(value, NULL);
    if (*size >= least)
        return 0;
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "%s must be at least %zd, got %.80R", name, least, value);
    return -1;
}

static bool hides_values(PyObject *value)
{
    if (!PyArray_Check(value) || PyArray_CheckExact(value))
        return false;
    PyObject *ma = PyImport_ImportModule("numpy.ma");
    PyObject *answer = ma ? PyObject_CallMethod(ma, "is_masked", "(O)", value) : NULL;
    bool masked = answer != Py_False;
    Py_XDECREF(answer);
    Py_XDECREF(ma);
    PyErr_Clear();
    return masked;
}

PyObject *plain_view(PyObject *value)
{
    if (hides_values(value))
        return NULL;
    if (PyArray_Check(value) && PyDataType_REFCHK(PyArray_DESCR((PyArrayObject *)value)))
        return NULL; /* its bytes are pointers */
    PyObject *view = PyMemoryView_FromObject(value);
    if (!view)
        PyErr_Clear();
    return view;
}

int parse_seconds(PyObject *value, struct timeout *timeout)
{
    timeout->seconds = PyFloat_AsDouble(value);
    if (timeout->seconds >= 0)
        return 0;
    PyObject *type = PyErr_Occurred() ? PyExc_TypeError : PyExc_ValueError;
    PyErr_Clear();
    PyErr_Format(type, "timeout must be None, or 0 or more seconds, got %.80R", value);
    return -1;
}

int parse_index(PyObject *value, uint32_t count, uint32_t *index)
{
    Py_ssize_t parsed;
    if (parse_size(value, "index", 0, &parsed))
        return -1;
    *index = (uint32_t)parsed;
    if (parsed < count)
        return 0;
    PyErr_SetString(PyExc_IndexError, "the index is out of range");
    return -1;
}
