/* How any Python object travels, in a Ring(object) and in a Queue.
 *
 *     sender                             receiver
 *     parcel_pack(helper, object, &p);   pieces = parcel_read(region);
 *     parcel_write(&p, region);          object = parcel_unpack(&unpacker, pieces);
 *     parcel_free(helper, &p, sent);     unpacker_finish(&unpacker, will_repeat);
 *
 * A parcel is a head, and then the memory of its large arrays, which is copied once on each side.
 * The head is a pickle. That of a small, plain value is made in C (plain.h), and any other by
 * `helper`: the module shm_ring._objects.data.
 *
 *     head
 *     PARCEL_TABLE | count | count sizes | head | buffer | buffer ...      (64 bits a number)
 *
 * Writing and reading run no Python code, and a long copy drops the GIL only if `may_yield`. */
#ifndef SR_PARCEL_H
#define SR_PARCEL_H

#include "../binding.h" /* first, as Python.h must be */

#include "../../system/region.h"

enum { PARCEL_TABLE = 0xff }; /* no pickle begins with it */

struct parcel {
    PyObject *pieces;     /* the head, or a list of it and its buffers: bytes or flat arrays */
    PyObject *references; /* what the sender holds for the receiver, or NULL */
    uint64_t size;
};

/* Free the parcel whatever the result. */
int parcel_pack(PyObject *helper, PyObject *object, struct parcel *parcel);
/* The same, but an object that is not plain is pickled as `wrap(object)`. */
int parcel_pack_wrapped(PyObject *helper, PyObject *object, PyObject *wrap, struct parcel *parcel);
int parcel_measure(struct parcel *parcel); /* completes one that has only pieces that were read */
void parcel_write(const struct parcel *parcel, struct sr_region region, bool may_yield);
/* Writes it to a lane's area for large objects (ring/spill.h), and returns a status of the core. */
int parcel_spill(const struct parcel *parcel, const struct sr_segment *segment, uint32_t lane);
void parcel_free(PyObject *helper, struct parcel *parcel, bool sent);

/* A tensor can be resized only if torch allocated its memory, which takes Python code. To spare a
 * large one a second copy, list its pieces' sizes, and pass those to the helper's ALLOCATE. This
 * returns NULL with no exception if there are none. */
PyObject *parcel_tensor_sizes(struct sr_region region);

/* A private copy of the pieces. The region may hold rubbish, or change meanwhile. `tensors` is what
 * ALLOCATE returned, or NULL. */
PyObject *parcel_read(struct sr_region region, PyObject *tensors, bool may_yield);

/* The state of one call that receives objects. It begins with only its helper. */
struct unpacker {
    PyObject *helper;
    PyObject *handlers;  /* the signal handlers that there were when it first ran Python code */
    bool is_interrupted; /* for certain, whatever the exception looks like */
};

/* parcel_read(), with large tensors in torch's own memory. It may run Python code and yield. */
PyObject *parcel_receive(struct unpacker *unpacker, struct sr_region region);

PyObject *parcel_unpack(struct unpacker *unpacker, PyObject *pieces);

/* After a failure to unpack: whether the exception is a signal handler's, and not the object's own.
 * The same parcel can then be unpacked again. */
bool unpacker_was_interrupted(struct unpacker *unpacker);

/* A sender hands over a descriptor only once. With `will_repeat`, what this call got in that way is
 * kept for the next one that unpacks the same parcels. */
void unpacker_finish(struct unpacker *unpacker, bool will_repeat);

/* The items of put_many, as a tuple. */
PyObject *parcel_list(PyObject *values);

/* The result of a put_many: how many went in, or its exception with a note that says so. */
PyObject *parcel_count_sent(int failed, Py_ssize_t sent, const struct timeout *timeout);

/* Names: the members of the helper, two of a queue, and two of pickle's protocol. */
enum member {
    DUMPS,
    FOR_MANY,
    FOR_CALL,
    LOADS,
    WITHDRAW,
    IS_FROM_HANDLER,
    RECEIVED,
    KEPT,
    TENSOR,
    TO_ARRAY,
    TO_TENSOR,
    ALLOCATE,
    PLAIN_CLASSES,
    REDUCERS,
    DISPATCH_TABLE,
    NEW_OBJECT,
    FIND_CLASS,
    SET_STATE,
    PUT,
    GET,
    REDUCE_EX,
    SETSTATE,
    MEMBERS
};
extern PyObject *members[MEMBERS];
bool intern_members(void);

/* This must come before any Python code that unpacking runs. unpacker_call() does it by itself. */
int unpacker_list_handlers(struct unpacker *unpacker);
PyObject *unpacker_call(struct unpacker *unpacker, enum member member, PyObject *argument);

/* A quicker unpacker_call(), for a member that has no effect and gives the same result each time.
 */
PyObject *unpacker_call_pure(struct unpacker *unpacker, enum member member, PyObject *argument);

bool add_resources(PyObject *module);

#endif
