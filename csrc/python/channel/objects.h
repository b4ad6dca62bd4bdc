/* Requests and replies that are objects. They travel as parcels; see parcel.h and overflow.h. */
#ifndef SR_PYTHON_CHANNEL_OBJECTS_H
#define SR_PYTHON_CHANNEL_OBJECTS_H

#include "../objects/parcel.h"

#include "../../channel/batcher.h"
#include "../../channel/client.h"

/* The client's side. A payload here has all of its bytes, whether or not a slot has room for them.
 * Each parcel that was packed is freed, whatever the result. */
int object_pack(PyObject *object, struct parcel *parcel);
void object_write(const struct parcel *parcel, char *payload);
void object_free(struct parcel *parcel, bool sent);

/* After a call's end: lets go of the descriptors and queues in its request, which may run Python
 * code. With `is_delivered` the batcher can still claim them, and that frees them. */
void object_release_request(struct sr_call *call, bool is_delivered);

/* An object that cannot be unpickled is a RemoteError, whose cause says why. */
PyObject *object_read_reply(const char *payload, uint64_t most_bytes);

/* The batcher's side. This appends the pieces of each request, for Python to unpickle. */
int objects_read_requests(const struct sr_batcher *b, const struct sr_batch *batch, PyObject *list);

/* Answers the batch from a list that has, for each request, what _core.pack_object() returned, or
 * the text of its error. */
int objects_scatter(struct sr_batcher *b, struct sr_batch *batch, PyObject *replies);

#endif
