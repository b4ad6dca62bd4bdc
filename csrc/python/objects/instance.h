/* Named tuples and dataclasses as plain values; see plain.h.
 *
 * The helper lists such a class when pickle first meets it. From then on an instance is taken apart
 * by its own __reduce_ex__, and made again by the steps that pickle would take. */
#ifndef SR_INSTANCE_H
#define SR_INSTANCE_H

#include "parcel.h"

/* All but the owners are borrowed from them. */
struct instance {
    PyObject *names_owner, *parts_owner;
    PyObject *module, *name; /* of its class */
    PyObject *arguments;     /* of __new__, of which the first is the class */
    PyObject *state;         /* or None */
};

/* Returns false, perhaps with an exception, unless the value is such an instance. */
bool instance_take_apart(PyObject *helper, PyObject *value, struct instance *instance);
void instance_release(struct instance *instance);

/* Both may run the class's own code. */
PyObject *instance_new(struct unpacker *unpacker, PyObject *module, PyObject *name,
                       PyObject *arguments);
int instance_set_state(struct unpacker *unpacker, PyObject *object, PyObject *state);

#endif
