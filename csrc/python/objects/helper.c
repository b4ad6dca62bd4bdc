/* Calling the members of the helper, which is the codec's half in Python; see parcel.h. */
#include "parcel.h"

#include <signal.h>

PyObject *members[MEMBERS];

/* _signal.getsignal, which is called for every signal, and so without the cost of a Python call. */
static PyObject *get_signal;
static PyObject *signal_numbers[_NSIG];

bool intern_members(void)
{
    static const char *const NAMES[MEMBERS] = {
        [DUMPS] = "dumps",
        [FOR_MANY] = "for_many",
        [FOR_CALL] = "for_call",
        [LOADS] = "loads",
        [WITHDRAW] = "withdraw",
        [IS_FROM_HANDLER] = "is_from_handler",
        [RECEIVED] = "received",
        [KEPT] = "kept",
        [TENSOR] = "tensor_type",
        [TO_ARRAY] = "to_array",
        [TO_TENSOR] = "to_tensor",
        [ALLOCATE] = "allocate",
        [PLAIN_CLASSES] = "plain_classes",
        [REDUCERS] = "_REDUCERS",
        [DISPATCH_TABLE] = "dispatch_table",
        [NEW_OBJECT] = "_NEW_OBJECT",
        [FIND_CLASS] = "find_class",
        [SET_STATE] = "set_state",
        [PUT] = "put",
        [GET] = "get",
        [REDUCE_EX] = "__reduce_ex__",
        [SETSTATE] = "__setstate__",
    };
    for (int i = 0; i < MEMBERS; i++)
        if (!(members[i] = PyUnicode_InternFromString(NAMES[i])))
            return false;
    for (long number = 1; number < _NSIG; number++)
        if (!(signal_numbers[number] = PyLong_FromLong(number)))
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
        PyObject *signal = signal_numbers[number];
        PyObject *handler = is_direct ? function(module, signal)
                                      : PyObject_CallFunctionObjArgs(get_signal, signal, NULL);
        if (!handler || (!PyLong_CheckExact(handler) && PyList_Append(handlers, handler)))
            Py_CLEAR(handlers);
        Py_XDECREF(handler);
    }
    return handlers;
}

/* A handler may remove itself before it raises, so the handlers are listed beforehand. */
int unpacker_list_handlers(struct unpacker *unpacker)
{
    return unpacker->handlers || (unpacker->handlers = list_handlers()) ? 0 : -1;
}

PyObject *unpacker_call(struct unpacker *unpacker, enum member member, PyObject *argument)
{
    if (unpacker_list_handlers(unpacker))
        return NULL;
    return PyObject_CallMethodObjArgs(unpacker->helper, members[member], argument, NULL);
}

/* It needs no list of handlers: a failure that a second try does not repeat was a handler's. */
PyObject *unpacker_call_pure(struct unpacker *unpacker, enum member member, PyObject *argument)
{
    PyObject *function = PyDict_GetItem(PyModule_GetDict(unpacker->helper), members[member]);
    PyObject *result = PyObject_CallFunctionObjArgs(function, argument, NULL);
    if (result)
        return result;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    result = unpacker_call(unpacker, member, argument);
    unpacker->is_interrupted = result != NULL;
    Py_XDECREF(result);
    PyErr_Restore(type, error, traceback);
    return NULL;
}
