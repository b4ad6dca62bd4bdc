#include "turns.h"

/* What set_scheduler() was given in this thread. A forked child does not inherit it. */
static _Thread_local PyObject *installed;
static _Thread_local unsigned installed_forks;
static bool was_ever_installed; /* which spares other programs the look at a thread's variables */

static PyObject *modules, *gevent_name, *await_ring_name, *await_reply_name;

static PyObject *find_gevents_scheduler(void)
{
    static PyObject *find;
    if (!find) {
        PyObject *module = PyImport_ImportModule("shm_ring._turns.under_gevent");
        find = module ? PyObject_GetAttrString(module, "find_scheduler") : NULL;
        Py_XDECREF(module);
    }
    return find ? PyObject_CallNoArgs(find) : NULL;
}

/* This thread's scheduler, or None, or NULL with an exception. */
static PyObject *scheduler(void)
{
    if (was_ever_installed && installed && installed_forks == sr_os_forks)
        return Py_NewRef(installed);
    return PyDict_GetItem(modules, gevent_name) ? find_gevents_scheduler() : Py_NewRef(Py_None);
}

/* The hub is found by a function in C, so no signal handler runs here. */
static bool has_gevent_hub(PyObject *gevent_module)
{
    PyObject *hub = PyObject_CallMethod(gevent_module, "get_hub_if_exists", NULL);
    bool exists = hub && hub != Py_None;
    if (!hub)
        PyErr_Clear(); /* gevent is only half imported */
    Py_XDECREF(hub);
    return exists;
}

bool thread_takes_turns(void)
{
    if (was_ever_installed && installed && installed_forks == sr_os_forks)
        return true;
    PyObject *gevent_module = PyDict_GetItem(modules, gevent_name);
    return gevent_module && has_gevent_hub(gevent_module);
}

/* Calls a method of the scheduler with the seconds that are left, and up to two more arguments. */
static int ask_scheduler(PyObject *method, int64_t deadline, PyObject *first, PyObject *second)
{
    PyObject *own = scheduler();
    if (!own)
        return -1;
    PyObject *seconds = deadline == SR_NEVER
                            ? Py_NewRef(Py_None)
                            : PyFloat_FromDouble((double)(deadline - sr_os_now()) / 1e9);
    PyObject *result =
        seconds ? PyObject_CallMethodObjArgs(own, method, seconds, first, second, NULL) : NULL;
    Py_DECREF(own);
    Py_XDECREF(seconds);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

int turn_pass(struct turn *turn, PyObject *keeper, struct sr_doorbell *bell, int64_t deadline)
{
    turn->announced = !turn->announced;
    if (turn->announced) {
        bell->shared = true;
        turn->seen = sr_doorbell_announce(bell);
        return 0;
    }
    PyObject *word =
        Py_BuildValue("OKI", keeper, (unsigned long long)(uintptr_t)bell->futex, turn->seen);
    int failed = !word || ask_scheduler(await_ring_name, deadline, word, NULL);
    Py_XDECREF(word);
    return failed ? -1 : 0;
}

int turn_await_reply(PyObject *seat, PyObject *call, int64_t deadline)
{
    return ask_scheduler(await_reply_name, deadline, seat, call);
}

int pause_for(int64_t duration)
{
    if (thread_takes_turns())
        return ask_scheduler(await_ring_name, sr_os_now() + duration, Py_None, NULL);
    Py_BEGIN_ALLOW_THREADS
    sr_os_nap(duration);
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals();
}

static PyObject *pause_seconds(PyObject *Py_UNUSED(module), PyObject *seconds)
{
    struct timeout timeout;
    if (parse_seconds(seconds, &timeout) ||
        pause_for((int64_t)((timeout.seconds < 1e6 ? timeout.seconds : 1e6) * 1e9)))
        return NULL;
    return Py_NewRef(Py_None);
}

static PyObject *takes_turns(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(thread_takes_turns());
}

static PyObject *set_scheduler(PyObject *Py_UNUSED(module), PyObject *given)
{
    PyObject *previous = installed;
    installed = given == Py_None ? NULL : Py_NewRef(given);
    installed_forks = sr_os_forks;
    was_ever_installed = true;
    Py_XDECREF(previous);
    return Py_NewRef(Py_None);
}

bool add_turns(PyObject *module)
{
    static PyMethodDef functions[] = {{"pause", pause_seconds, METH_O, NULL},
                                      {"takes_turns", takes_turns, METH_NOARGS, NULL},
                                      {"set_scheduler", set_scheduler, METH_O, NULL},
                                      {0}};
    modules = Py_NewRef(PyImport_GetModuleDict());
    return (gevent_name = PyUnicode_InternFromString("gevent._hub_local")) &&
           (await_ring_name = PyUnicode_InternFromString("await_ring")) &&
           (await_reply_name = PyUnicode_InternFromString("await_reply")) &&
           !PyModule_AddFunctions(module, functions);
}
