/* How any Python object travels, in a Ring(object) and in a Queue.
 *
 *     sender                             receiver
 *     parcel_pack(helper, object, &p);   pieces = parcel_read(region);
 *     parcel_write(&p, region);          object = parcel_unpack(helper, pieces);
 *     parcel_free(helper, &p, sent);     parcel_settle(helper);
 *
 * A parcel is a head, and then the memory of its large arrays, which is copied once on each side.
 * The head is a pickle. That of a small, plain value is made in C (plain.h), and any other by
 * `helper`: the module shm_ring._records.objects.
 *
 *     head
 *     PARCEL_TABLE | count | count sizes | head | buffer | buffer ...      (64 bits a number)
 *
 * Writing and reading run no Python code, and a long copy drops the GIL only if `may_yield`. */
#ifndef SR_PARCEL_H
#define SR_PARCEL_H

#include "../system/region.h"
#include "binding.h"

enum { PARCEL_TABLE = 0xff }; /* no pickle begins with it */

struct parcel {
    PyObject *pieces;     /* the head, or a list of it and its buffers: bytes or flat arrays */
    PyObject *references; /* what the sender holds for the receiver, or NULL */
    uint64_t size;
};

/* Tries harder to stay within `room` bytes, but may not. Free the parcel whatever the result. */
int parcel_pack(PyObject *helper, PyObject *object, uint64_t room, struct parcel *parcel);
int parcel_measure(struct parcel *parcel); /* completes one that has only pieces that were read */
void parcel_write(const struct parcel *parcel, struct sr_region region, bool may_yield);
void parcel_free(PyObject *helper, struct parcel *parcel, bool sent);

/* A private copy of the pieces. The region may hold rubbish, or change meanwhile. */
PyObject *parcel_read(struct sr_region region, bool may_yield);
PyObject *parcel_unpack(PyObject *helper, PyObject *pieces);

/* After a failure to unpack: whether the exception is a signal handler's, and not the object's own.
 * The same parcel can then be unpacked again. */
bool parcel_interrupted(PyObject *helper);

/* Says that what was unpacked so far will not be unpacked again. */
void parcel_settle(PyObject *helper);

/* The items of put_many, as a tuple. */
PyObject *parcel_list(PyObject *values);

/* The result of a put_many: how many went in, or its exception with a note that says so. */
PyObject *parcel_count_sent(int failed, Py_ssize_t sent, const struct timeout *timeout);

/* Names: the members of the helper, and two of a queue. */
enum member {
    DUMPS,
    LOADS,
    WITHDRAW,
    INTERRUPTED,
    FETCHED,
    TENSOR,
    TO_ARRAY,
    TO_TENSOR,
    PUT,
    GET,
    MEMBERS
};
extern PyObject *members[MEMBERS];
bool intern_members(void);

#endif
