/* The C interface of shm_ring: join a ring, channel or Latest that Python created, by its name.
 *
 *     shm_ring_endpoint *policy;
 *     float obs[4] = {0};
 *     int64_t action;
 *     if (shm_ring_open("policy", SHM_RING_CLIENT, &policy) ||
 *         shm_ring_check(policy, SHM_RING_REQUEST, "", "float32", 0, sizeof obs) ||
 *         shm_ring_call(policy, obs, sizeof obs, &action, sizeof action, SHM_RING_FOREVER))
 *         fprintf(stderr, "%s\n", shm_ring_error());
 *     shm_ring_close(policy);
 *
 * A record is laid out as one flat C struct of the example's fields, in the example's order.
 * Timeouts are seconds, and a signal does not end a wait. Each function that returns int returns
 * SHM_RING_OK or a status below, and then shm_ring_error() has the cause. An endpoint belongs to
 * the process that opened it, and to one thread at a time. Compile the files that
 * shm_ring.get_sources() lists into your program, as C11. */
#ifndef SHM_RING_H
#define SHM_RING_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct shm_ring_endpoint shm_ring_endpoint;

enum shm_ring_status {
    SHM_RING_OK = 0,
    SHM_RING_TIMEOUT = 1,       /* the ring stayed empty or full, or the reply is late */
    SHM_RING_CLOSED = 2,        /* the stream ended */
    SHM_RING_PEER_DIED = 3,     /* the other side was killed or crashed */
    SHM_RING_REMOTE_ERROR = 4,  /* the model raised; shm_ring_error() has its traceback */
    SHM_RING_SPEC_ERROR = 5,    /* a size or field does not match the record */
    SHM_RING_NO_SEAT = 6,       /* all seats are taken */
    SHM_RING_SEGMENT_ERROR = 7, /* missing, damaged or out of room; errno is set */
    SHM_RING_MISUSE = 8         /* the wrong role, a second thread, a forked copy, a bad argument */
};

enum shm_ring_role {
    SHM_RING_PRODUCER = 0,
    SHM_RING_CONSUMER = 1,
    SHM_RING_CLIENT = 2,
    SHM_RING_LATEST = 3 /* writes and reads a Latest of records, and takes no seat */
};

/* Which record is meant. A channel has a request and a reply, and the others a record. */
enum shm_ring_side { SHM_RING_RECORD = 0, SHM_RING_REQUEST = 0, SHM_RING_REPLY = 1 };

/* As a timeout: wait for as long as the other side lives or has yet to come. */
enum { SHM_RING_FOREVER = -1 };

/* Attaches and takes a seat. On failure *endpoint is NULL. */
int shm_ring_open(const char *name, int role, shm_ring_endpoint **endpoint);

/* Frees the seat and the endpoint; NULL is ignored. A process that exits without it has died. */
void shm_ring_close(shm_ring_endpoint *endpoint);

/* The cause of this thread's last failure, valid until its next one. */
const char *shm_ring_error(void);

/* The sizeof one record, or the longest message of a bytes ring; 0 if there is no such side. */
size_t shm_ring_size(const shm_ring_endpoint *endpoint, int side);

/* Checks that a field ("camera.rgb", or "" for a bare array) has this NumPy dtype ("float32"), this
 * offset in the record, and this size in bytes. */
int shm_ring_check(const shm_ring_endpoint *endpoint, int side, const char *field,
                   const char *dtype, size_t offset, size_t size);

/* Producer: sends one record or message. Latest: replaces the value. */
int shm_ring_put(shm_ring_endpoint *endpoint, const void *data, size_t size, double timeout);

/* Consumer: receives one record or message, and stores its size unless `size` is NULL. One that is
 * larger than `room` stays in the ring, and the call returns SHM_RING_SPEC_ERROR.
 * Latest: copies the newest value, waiting until it is one that this endpoint has not seen. */
int shm_ring_get(shm_ring_endpoint *endpoint, void *data, size_t room, size_t *size,
                 double timeout);

/* Latest: copies the newest value, seen or not. Before the first, returns SHM_RING_TIMEOUT. */
int shm_ring_peek(shm_ring_endpoint *endpoint, void *data, size_t room);

/* Consumer: ends the stream once this many producers have come and closed. */
int shm_ring_expect(shm_ring_endpoint *endpoint, size_t producers);

/* Any role: ends the stream for everyone. */
int shm_ring_finish(shm_ring_endpoint *endpoint);

/* Client: sends a request and waits for its reply. Where the channel has rows=, both are arrays of
 * equally many records. This is the plain call, and SHM_RING_SPEC_ERROR says if the channel has
 * none, or if its request is ragged or its reply is an object. */
int shm_ring_call(shm_ring_endpoint *endpoint, const void *request, size_t request_size,
                  void *reply, size_t reply_size, double timeout);

/* Client: restores the recurrent state, before the next request, of each of the first `rows` rows
 * whose mask byte is not zero; or of all rows if `mask` is NULL. */
int shm_ring_reset(shm_ring_endpoint *endpoint, const void *mask, size_t rows);

/* Client: the version of the weights that gave the last reply, or -1 before the first.
 * Latest: the version of the value that was last copied, or 0 before the first. */
int64_t shm_ring_version(const shm_ring_endpoint *endpoint);

#ifdef __cplusplus
}
#endif
#endif
