#include "instance.h"

/* Borrowed. */
static PyObject *look_up(PyObject *helper, enum member table, PyObject *key)
{
    return PyDict_GetItem(PyDict_GetItem(PyModule_GetDict(helper), members[table]), key);
}

/* Borrowed; NULL with no exception unless a module that is imported has the name. */
static PyObject *find_imported(PyObject *module_name, PyObject *name)
{
    PyObject *module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
    return module && PyModule_CheckExact(module) ? PyDict_GetItem(PyModule_GetDict(module), name)
                                                 : NULL;
}

/* Whether a reduction only calls __new__ of this class, and sets a state. */
static bool is_usual(PyObject *helper, PyObject *parts, PyObject *type)
{
    if (!PyTuple_CheckExact(parts) || Py_SIZE(parts) != 5)
        return false;
    PyObject *arguments = PyTuple_GetItem(parts, 1);
    return PyTuple_GetItem(parts, 0) ==
               PyDict_GetItem(PyModule_GetDict(helper), members[NEW_OBJECT]) &&
           PyTuple_CheckExact(arguments) && Py_SIZE(arguments) &&
           PyTuple_GetItem(arguments, 0) == type && PyTuple_GetItem(parts, 3) == Py_None &&
           PyTuple_GetItem(parts, 4) == Py_None;
}

bool instance_take_apart(PyObject *helper, PyObject *value, struct instance *instance)
{
    PyObject *type = (PyObject *)Py_TYPE(value);
    PyObject *names = PyType_CheckExact(type) ? look_up(helper, PLAIN_CLASSES, type) : NULL;
    if (!names || look_up(helper, REDUCERS, type) || look_up(helper, DISPATCH_TABLE, type))
        return false;
    *instance =
        (struct instance){.module = PyTuple_GetItem(names, 0), .name = PyTuple_GetItem(names, 1)};
    if (find_imported(instance->module, instance->name) != type)
        return false; /* pickle says what is wrong */
    instance->names_owner = Py_NewRef(names);
    PyObject *protocol = PyLong_FromLong(5); /* a small number, so this cannot fail */
    PyObject *parts = PyObject_CallMethodObjArgs(value, members[REDUCE_EX], protocol, NULL);
    Py_DECREF(protocol);
    instance->parts_owner = parts;
    if (!parts || !is_usual(helper, parts, type)) {
        instance_release(instance);
        return false;
    }
    instance->arguments = PyTuple_GetItem(parts, 1);
    instance->state = PyTuple_GetItem(parts, 2);
    return true;
}

void instance_release(struct instance *instance)
{
    Py_CLEAR(instance->names_owner);
    Py_CLEAR(instance->parts_owner);
}

/* Whether an instance is made without Python code, and is never hashed as a key: a usual dataclass.
 */
static bool runs_no_python(PyObject *type)
{
    return PyType_CheckExact(type) &&
           PyType_GetSlot((PyTypeObject *)type, Py_tp_new) ==
               PyType_GetSlot(&PyBaseObject_Type, Py_tp_new) &&
           PyType_GetSlot((PyTypeObject *)type, Py_tp_hash) == (void *)PyObject_HashNotImplemented;
}

PyObject *instance_new(struct unpacker *unpacker, PyObject *module, PyObject *name,
                       PyObject *arguments)
{
    PyObject *type = find_imported(module, name);
    if (!(type && runs_no_python(type)) && unpacker_list_handlers(unpacker))
        return NULL;
    type = Py_XNewRef(find_imported(module, name)); /* listing may have collected garbage */
    if (!type)
        type =
            PyObject_CallMethodObjArgs(unpacker->helper, members[FIND_CLASS], module, name, NULL);
    if (!type)
        return NULL;
    newfunc new = PyType_Check(type) ? PyType_GetSlot((PyTypeObject *)type, Py_tp_new) : NULL;
    PyObject *object =
        new ? new((PyTypeObject *)type, arguments, NULL)
            : PyErr_Format(PyExc_TypeError, "%U.%U was a class in the sender, and here it is %R",
                           module, name, type);
    Py_DECREF(type);
    return object;
}

static int set_attributes(PyObject *object, PyObject *state)
{
    PyObject *attributes = PyObject_GenericGetDict(object, NULL), *key, *value;
    int failed = attributes ? 0 : -1;
    for (Py_ssize_t at = 0; !failed && PyDict_Next(state, &at, &key, &value);) {
        Py_INCREF(key);
        if (PyUnicode_CheckExact(key))
            PyUnicode_InternInPlace(&key);
        failed = PyDict_SetItem(attributes, key, value);
        Py_DECREF(key);
    }
    Py_XDECREF(attributes);
    return failed;
}

int instance_set_state(struct unpacker *unpacker, PyObject *object, PyObject *state)
{
    if (PyDict_CheckExact(state) && !PyObject_HasAttr(object, members[SETSTATE]))
        return set_attributes(object, state);
    if (unpacker_list_handlers(unpacker))
        return -1;
    PyObject *done =
        PyObject_CallMethodObjArgs(unpacker->helper, members[SET_STATE], object, state, NULL);
    Py_XDECREF(done);
    return done ? 0 : -1;
}
