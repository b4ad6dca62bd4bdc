/* The types and constants that channels add to the module. */
#include "binding.h"

extern PyType_Spec client_spec, batcher_spec;
extern PyMethodDef owner_functions[];

bool add_channel(PyObject *module)
{
    static const struct constant CONSTANTS[] = {
        CONSTANT(CHANNEL),
        CONSTANT(REQUEST),
        CONSTANT(REPLY),
        CONSTANT(STATE),
        CONSTANT(PARAMS),
        CONSTANT(SET_PARAMS),
        CONSTANT(GET_STATE),
        CONSTANT(ROW_RESET),
        CONSTANT(ROW_DEFAULT_PARAMS),
        CONSTANT(MAX_READERS),
        CONSTANT(MAX_ROWS),
        CONSTANT(ERROR_BYTES),
        CONSTANT(EXACT_SIZES),
        CONSTANT(LATENCY_STEPS),
        CONSTANT(LOCK_UPDATE),
        CONSTANT(LOCK_UPDATE_QUEUE),
        {0},
    };
    return add_constants(module, CONSTANTS) && add_type(module, &client_spec, endpoint_type) &&
           add_type(module, &batcher_spec, endpoint_type) &&
           !PyModule_AddFunctions(module, owner_functions);
}
