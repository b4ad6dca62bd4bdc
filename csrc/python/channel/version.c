/* A client's version lives in a context variable, as (its serial, version). A context never
 * forgets a variable, so they are used again, and the serial tells whose value it is. */
#include "version.h"

struct versions {
    unsigned holders;
    PyObject *get, *set;
    unsigned long long serial;
    int64_t version;
    PyObject *value; /* for `version` */
    struct versions *next_spare;
};

static PyObject *variable_type, *variable_name, *variable_default;
static struct versions *spare;
static unsigned long long last_serial;

bool versions_init(void)
{
    PyObject *module = PyImport_ImportModule("contextvars");
    variable_type = module ? PyObject_GetAttrString(module, "ContextVar") : NULL;
    Py_XDECREF(module);
    return variable_type && (variable_name = Py_BuildValue("(s)", "shm_ring version")) &&
           (variable_default = Py_BuildValue("{sO}", "default", Py_None));
}

static struct versions *make(void)
{
    PyObject *variable = PyObject_Call(variable_type, variable_name, variable_default);
    PyObject *get = variable ? PyObject_GetAttrString(variable, "get") : NULL;
    PyObject *set = get ? PyObject_GetAttrString(variable, "set") : NULL;
    struct versions *versions = set ? PyMem_Malloc(sizeof *versions) : NULL;
    Py_XDECREF(variable);
    if (versions) {
        *versions = (struct versions){.get = get, .set = set};
        return versions;
    }
    if (set)
        PyErr_NoMemory();
    Py_XDECREF(get);
    Py_XDECREF(set);
    return NULL;
}

struct versions *versions_new(void)
{
    struct versions *versions = spare;
    if (versions)
        spare = versions->next_spare;
    else if (!(versions = make()))
        return NULL;
    versions->serial = ++last_serial;
    return versions_keep(versions);
}

struct versions *versions_keep(struct versions *versions)
{
    versions->holders++;
    return versions;
}

void versions_drop(struct versions *versions)
{
    if (!versions || --versions->holders)
        return;
    Py_CLEAR(versions->value);
    versions->next_spare = spare;
    spare = versions;
}

static PyObject *current(struct versions *versions) { return PyObject_CallNoArgs(versions->get); }

int versions_set(struct versions *versions, int64_t version)
{
    PyObject *value = Py_XNewRef(versions->value);
    if (!value || versions->version != version) {
        Py_XDECREF(value);
        if (!(value = Py_BuildValue("KL", versions->serial, (long long)version)))
            return -1;
        Py_XDECREF(versions->value);
        versions->value = Py_NewRef(value);
        versions->version = version;
    }
    PyObject *outcome = current(versions);
    if (outcome && outcome != value) {
        Py_DECREF(outcome);
        outcome = PyObject_CallFunctionObjArgs(versions->set, value, NULL);
    }
    Py_DECREF(value);
    Py_XDECREF(outcome);
    return outcome ? 0 : -1;
}

PyObject *versions_get(struct versions *versions)
{
    PyObject *value = current(versions);
    if (!value || value == Py_None)
        return value;
    bool own = PyLong_AsUnsignedLongLong(PyTuple_GetItem(value, 0)) == versions->serial;
    PyObject *version = Py_NewRef(own ? PyTuple_GetItem(value, 1) : Py_None);
    Py_DECREF(value);
    return version;
}
