/* What every file of the binding calls: raising errors, and filling the module. */
#include "binding.h"

PyObject *errors[ERRORS];
PyTypeObject *segment_type, *codec_type, *endpoint_type, *loan_type;

PyObject *raise_status(int status, enum error late)
{
    static const enum error BY_STATUS[] = {
        [SHM_RING_CLOSED] = ERROR_CLOSED,       [SHM_RING_PEER_DIED] = ERROR_PEER_DIED,
        [SHM_RING_REMOTE_ERROR] = ERROR_REMOTE, [SHM_RING_SPEC_ERROR] = ERROR_SPEC,
        [SHM_RING_NO_SEAT] = ERROR_NO_SEAT,     [SHM_RING_SEGMENT_ERROR] = ERROR_SEGMENT,
        [SHM_RING_MISUSE] = ERROR_MISUSE,
    };
    const char *sentence = sr_error_text();
    PyObject *value = PyUnicode_DecodeUTF8(sentence, (Py_ssize_t)strlen(sentence), "replace");
    if (value && status == SHM_RING_SEGMENT_ERROR)
        value = Py_BuildValue("iN", sr_error_number(), value);
    if (value)
        PyErr_SetObject(errors[status == SHM_RING_TIMEOUT ? late : BY_STATUS[status]], value);
    Py_XDECREF(value);
    return NULL;
}

void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
    return type && !PyModule_AddType(module, type) ? type : NULL;
}

bool add_constants(PyObject *module, const struct constant *constants)
{
    for (; constants->name; constants++)
        if (PyModule_AddIntConstant(module, constants->name, constants->value))
            return false;
    return true;
}
