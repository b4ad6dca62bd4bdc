/* What the files of the CPython binding share. It uses the limited API of 3.11 and NumPy's C API.
 */
#ifndef SR_BINDING_H
#define SR_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "immortal.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL sr_numpy_api
#ifndef SR_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "../sync/endpoint.h"

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define FAST_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)

/* For the steps of put and get, where the calls between them are a tenth of the time. */
#define HOT inline __attribute__((always_inline))

/* The classes of shm_ring._errors. */
enum error {
    ERROR_EMPTY,
    ERROR_FULL,
    ERROR_TIMEOUT,
    ERROR_CLOSED,
    ERROR_PEER_DIED,
    ERROR_REMOTE,
    ERROR_SPEC,
    ERROR_NO_SEAT,
    ERROR_SEGMENT,
    ERROR_MISUSE,
    ERRORS
};
extern PyObject *errors[ERRORS];

/* Raises what a status of the core stands for, with `late` for a timeout. Returns NULL. */
PyObject *raise_status(int status, enum error late);

extern PyTypeObject *segment_type, *codec_type, *endpoint_type, *loan_type;
extern PyType_Spec segment_spec, codec_spec, endpoint_spec, loan_spec, producer_spec, consumer_spec,
    latest_spec;
extern PyMethodDef segment_functions[];
PyObject *copy_uncached(PyObject *module, PyObject *args);
void copy_bytes_uncached(char *to, const char *from, size_t size); /* a copy past the cache */

/* How a process gives its clients to a channel's batchers; see client_seat.h. */
struct turns {
    unsigned forks;
    uint32_t taken;
    bool has_start;
    uint32_t start; /* the batcher of turn 0 */
};

typedef struct {
    PyObject_HEAD
    struct sr_segment *core;
    struct turns turns;
} Segment;

/* An array over part of the segment, which it keeps mapped. Steals `dtype`. */
PyObject *segment_view(Segment *segment, PyArray_Descr *dtype, int dimensions, npy_intp *shape,
                       const char *data, bool writable);
PyObject *segment_bytes(Segment *segment, const char *data, uint64_t size, bool writable);

/* Filling the module. Types live as long as the process, and a list of constants ends with {0}. */
struct constant {
    const char *name;
    long value;
};
/* clang-format off */
#define CONSTANT(name) {#name, (long)SR_##name}
/* clang-format on */
bool add_constants(PyObject *module, const struct constant *constants);
PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base);
bool add_report_types(PyObject *module);
bool add_channel(PyObject *module);

/* The end of every tp_dealloc. */
void free_object(PyObject *self);

/* Arguments. `values` holds the defaults, and then borrowed references. */
enum keyword {
    KEY_RECORD,
    KEY_RECORDS,
    KEY_REQUEST,
    KEY_COUNT,
    KEY_NBYTES,
    KEY_TIMEOUT,
    KEY_OUT,
    KEY_LATEST,
    KEY_OBJ,
    KEY_BLOCK,
    KEY_ITEMS,
    KEY_VALUE,
    KEYWORDS
};
struct signature {
    const char *function;
    int required, positional, count;
    enum keyword keywords[4];
};
int intern_keywords(void);
int parse_keyword(const struct signature *signature, PyObject *name, PyObject *value,
                  Py_ssize_t given, PyObject **values);
int parse_arguments(const struct signature *signature, PyObject *const *args, Py_ssize_t given,
                    PyObject *names, PyObject **values);
int parse_size(PyObject *value, const char *name, Py_ssize_t least, Py_ssize_t *size);
int parse_index(PyObject *value, uint32_t count, uint32_t *index);

/* A memoryview of plain data, or NULL with no exception set. */
PyObject *plain_view(PyObject *value);

/* The clock is read only once a call has to wait. */
struct timeout {
    double seconds; /* negative for none */
    int64_t deadline;
};
int parse_seconds(PyObject *value, struct timeout *timeout);

static inline int parse_timeout(PyObject *value, struct timeout *timeout)
{
    *timeout = (struct timeout){.seconds = -1};
    return value == Py_None ? 0 : parse_seconds(value, timeout);
}

enum { LONG_COPY_BYTES = 256 << 10 };

/* Runs `statement`, without the GIL if it copies enough to be worth what retaking that can cost. */
#define COPYING(bytes, statement)                                                                  \
    do {                                                                                           \
        PyThreadState *saved_thread = (bytes) >= LONG_COPY_BYTES ? PyEval_SaveThread() : NULL;     \
        statement;                                                                                 \
        if (saved_thread)                                                                          \
            PyEval_RestoreThread(saved_thread);                                                    \
    } while (0)

bool add_stand_in_loops(PyObject *module);

#endif
