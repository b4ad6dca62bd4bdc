/* Calling the members of the helper, which is the codec's half in Python; see parcel.h. */
#include "parcel.h"

#include <signal.h>

PyObject *members[MEMBERS];

/* _signal.getsignal, which is called for every signal, and so without the cost of a Python call. */
static PyObject *get_signal;

bool intern_members(void)
{
    static const char *const NAMES[MEMBERS] = {
        "dumps",       "loads",    "withdraw",  "is_from_handler", "received", "kept",
        "tensor_type", "to_array", "to_tensor", "allocate",        "put",      "get"};
    for (int i = 0; i < MEMBERS; i++)
        if (!(members[i] = PyUnicode_InternFromString(NAMES[i])))
            return false;
    PyObject *signals = PyImport_ImportModule("_signal");
    get_signal = signals ? PyObject_GetAttrString(signals, "getsignal") : NULL;
    Py_XDECREF(signals);
    return get_signal;
}

static PyObject *list_handlers(void)
{
    bool is_direct = PyCFunction_Check(get_signal) && PyCFunction_GetFlags(get_signal) == METH_O;
    PyCFunction function = is_direct ? PyCFunction_GetFunction(get_signal) : NULL;
    PyObject *module = is_direct ? PyCFunction_GetSelf(get_signal) : NULL;
    PyObject *handlers = PyList_New(0);
    for (long number = 1; handlers && number < _NSIG; number++) {
        PyObject *signal = PyLong_FromLong(number); /* a small number, so this cannot fail */
        PyObject *handler = is_direct ? function(module, signal)
                                      : PyObject_CallFunctionObjArgs(get_signal, signal, NULL);
        if (!handler || (!PyLong_CheckExact(handler) && PyList_Append(handlers, handler)))
            Py_CLEAR(handlers);
        Py_XDECREF(handler);
        Py_DECREF(signal);
    }
    return handlers;
}

/* A handler may remove itself before it raises, so the handlers are listed beforehand. */
PyObject *unpacker_call(struct unpacker *unpacker, enum member member, PyObject *argument)
{
    if (!unpacker->handlers && !(unpacker->handlers = list_handlers()))
        return NULL;
    return PyObject_CallMethodObjArgs(unpacker->helper, members[member], argument, NULL);
}
