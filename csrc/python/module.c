/* The module shm_ring._core: it finds the errors, and adds every part's types and constants. */
#define SR_IMPORTS_NUMPY
#include "endpoint/turns.h"
#include "queue/claims.h"
#include "queue/queue.h"

static int import_errors(void)
{
    static const char *const NAMES[ERRORS] = {"Empty",        "Full",        "Timeout",   "Closed",
                                              "PeerDied",     "RemoteError", "SpecError", "NoSeat",
                                              "SegmentError", "Misuse"};
    PyObject *module = PyImport_ImportModule("shm_ring._errors");
    int found = 0;
    while (module && found < ERRORS &&
           (errors[found] = PyObject_GetAttrString(module, NAMES[found])))
        found++;
    Py_XDECREF(module);
    return found == ERRORS ? 0 : -1;
}

static bool add_types(PyObject *module)
{
    return (segment_type = add_type(module, &segment_spec, NULL)) &&
           (codec_type = add_type(module, &codec_spec, NULL)) &&
           (loan_type = add_type(module, &loan_spec, NULL)) &&
           (endpoint_type = add_type(module, &endpoint_spec, NULL)) &&
           add_type(module, &producer_spec, endpoint_type) &&
           add_type(module, &consumer_spec, endpoint_type) &&
           add_type(module, &latest_spec, endpoint_type);
}

static bool add_limits(PyObject *module)
{
    static const struct constant CONSTANTS[] = {
        CONSTANT(RECORDS),
        CONSTANT(BYTES),
        CONSTANT(OBJECTS),
        CONSTANT(LATEST_RECORD),
        CONSTANT(LATEST_OBJECT),
        CONSTANT(MAX_LANES),
        CONSTANT(MAX_FIELDS),
        CONSTANT(MAX_DIMENSIONS),
        CONSTANT(MAX_FIELD_NAME),
        CONSTANT(MAX_NAME),
        CONSTANT(MAX_LANE_BYTES),
        CONSTANT(LAYOUT_VERSION),
        {0},
    };
    return add_constants(module, CONSTANTS) &&
           !PyModule_AddStringConstant(module, "NAME_PREFIX", SR_NAME_PREFIX);
}

static PyObject *set_sleep_bound(PyObject *Py_UNUSED(module), PyObject *seconds)
{
    struct timeout bound;
    if (parse_seconds(seconds, &bound))
        return NULL;
    double previous = (double)sr_sleep_bound / 1e9;
    sr_sleep_bound = (int64_t)((bound.seconds < 1e6 ? bound.seconds : 1e6) * 1e9);
    return PyFloat_FromDouble(previous);
}

PyMODINIT_FUNC PyInit__core(void)
{
    static PyMethodDef functions[] = {{"set_sleep_bound", set_sleep_bound, METH_O, NULL},
                                      {"copy_uncached", copy_uncached, METH_VARARGS, NULL},
                                      {0}};
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shm_ring._core",
                                            .m_size = -1, .m_methods = functions};
    /* A wheel's tag rules this out, but one checkout may be used by several Pythons. */
    if (Py_Version >> 16 < PY_VERSION_HEX >> 16)
        return PyErr_Format(PyExc_ImportError,
                            "shm_ring was built by Python " PY_VERSION ", and an older one cannot "
                            "use it. Build it again with this one: pip install -e .");
    import_array();
    PyObject *module = import_errors() || intern_keywords() || !intern_members()
                           ? NULL
                           : PyModule_Create(&definition);
    if (module && add_types(module) && add_report_types(module) && add_limits(module) &&
        add_channel(module) && add_queues(module) && add_resources(module) && add_turns(module) &&
        add_claims(module) && add_stand_in_loops(module) &&
        !PyModule_AddFunctions(module, segment_functions))
        return module;
    Py_XDECREF(module);
    return NULL;
}
