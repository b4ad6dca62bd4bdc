/* The types and constants that channels add to the module. */
#include "pending.h"

extern PyType_Spec client_spec, client_seat_spec, batcher_spec, pending_spec;
extern PyMethodDef owner_functions[], closing_functions[], object_functions[];
bool add_watcher(PyObject *module);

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
        CONSTANT(MAX_METHODS),
        CONSTANT(MAX_LENGTH),
        CONSTANT(ERROR_BYTES),
        CONSTANT(EXACT_SIZES),
        CONSTANT(LATENCY_STEPS),
        CONSTANT(LOCK_UPDATE),
        CONSTANT(LOCK_UPDATE_QUEUE),
        {0},
    };
    return add_constants(module, CONSTANTS) && add_type(module, &client_spec, NULL) &&
           (client_seat_type = add_type(module, &client_seat_spec, endpoint_type)) &&
           add_type(module, &batcher_spec, endpoint_type) &&
           (pending_type = add_type(module, &pending_spec, NULL)) && versions_init() &&
           add_watcher(module) && !PyModule_AddFunctions(module, owner_functions) &&
           !PyModule_AddFunctions(module, closing_functions) &&
           !PyModule_AddFunctions(module, object_functions);
}
