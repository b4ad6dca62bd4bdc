/* _core.Codec: takes nested Python values apart into columns, and builds them from records.
 *
 * It handles values that already fit. Everything else goes to Spec.conform in Python, which
 * converts it or says what is wrong with it. */
#ifndef SR_CODEC_H
#define SR_CODEC_H

#include "../binding.h" /* first, as Python.h must be */

#include "../../channel/payload.h"

/* As a count of rows: one record, with no leading axis. */
enum { NO_ROWS = -1 };

/* The tree, in pre-order. */
struct node {
    enum { NODE_FIELD, NODE_DICT, NODE_TUPLE, NODE_NONE } kind;
    Py_ssize_t children;
    PyObject *keys; /* of a dict */
    PyObject *key;  /* its own, in the dict above it; interned, as a caller's literal is */
    PyObject *type; /* of a named tuple */
    uint32_t field;
};

struct column_type {
    PyArray_Descr *dtype;
    allocfunc new_scalar; /* NULL unless it is a plain_scalar */
    int dimensions;
    bool ragged, text; /* a ragged array's dimensions and shape are one item's */
    npy_intp shape[1 + SR_MAX_DIMENSIONS]; /* after a place for the rows */
};

/* NumPy's scalars of up to 8 bytes, as in its arrayscalars.h. Its functions for them look up the
 * dtype each time, which costs more than the rest of a field. */
struct plain_scalar {
    PyObject_HEAD
    char value[];
};

typedef struct {
    PyObject_HEAD
    Segment *segment;
    const struct sr_record *record;
    struct node *nodes;
    Py_ssize_t node_count;
    struct column_type *types;
    PyObject *conform, *slot_type;
    Py_ssize_t positional; /* of an Args, which is a dict here, with their numbers as its first
                              keys; or -1 */
} Codec;

/* Whether it is that of `Args()`, whose one field has no bytes and is not in the tree. */
static inline bool codec_takes_nothing(const Codec *codec)
{
    return codec->positional == 0 && !codec->nodes->children;
}

/* Each field's memory, for the length of one call. */
struct columns {
    uint32_t count;
    npy_intp rows;
    npy_intp length; /* of the ragged arrays */
    char **data;
    PyObject **owners;
    union scalar {
        long double widest[2];
        char bytes[32];
    } *scalars;
};

int columns_init(struct columns *columns, uint32_t count);
void columns_free(struct columns *columns);

static inline void columns_release(struct columns *columns)
{
    for (uint32_t i = 0; i < columns->count; i++)
        Py_CLEAR(columns->owners[i]);
}

/* Checks a value and points the columns at it. With `batched`, it has a leading axis, whose length
 * becomes columns->rows. Release the columns afterwards, whatever the result. */
int codec_encode(Codec *codec, PyObject *value, bool batched, struct columns *columns);

/* Points the columns at the arrays of an out= argument. A scalar in it gets a NULL column. */
int codec_target(Codec *codec, PyObject *out, bool batched, struct columns *columns);

static inline bool is_scalar(PyObject *value)
{
    return PyArray_IsScalar(value, Generic) || PyLong_Check(value) || PyFloat_Check(value) ||
           PyComplex_Check(value);
}

/* Copies the record into the columns that codec_target() found, and returns `out` with its scalars
 * replaced by the record's: in place in dicts, and in a copy in tuples. */
PyObject *codec_fill(Codec *codec, PyObject *out, const struct columns *columns,
                     const char *record);

/* The caller's own copy of one record. */
PyObject *codec_decode(Codec *codec, const char *record);

/* The caller's own copy of a payload without texts. With `batched`, it has a leading axis. */
PyObject *codec_decode_payload(Codec *codec, const char *payload, struct sr_extent extent,
                               bool batched);

/* A value from a list or tuple of its fields. */
PyObject *codec_nest(Codec *codec, PyObject *fields);

/* Fresh arrays of `rows` rows, at which it points the columns. */
PyObject *codec_allocate(Codec *codec, npy_intp rows, struct columns *columns);

/* The first `rows` rows of the arrays that own the columns. */
PyObject *codec_head(Codec *codec, npy_intp rows, const struct columns *columns);

/* Views of one record in the segment. */
PyObject *codec_lend(Codec *codec, const char *record, bool writable);

/* text.c: a column, as bytes, from a text or with `batched` a list of them; or None if it misfits.
 * And the next text of a payload, as a str or bytes. */
PyObject *text_encode(const struct sr_field *field, PyObject *value, bool batched, npy_intp *rows);
PyObject *text_decode(const struct sr_field *field, const char **cursor);

/* The first node after this one's subtree. */
const struct node *node_skip(const struct node *node);

/* A tuple or named tuple for the node, from a plain tuple that it steals. */
PyObject *node_tuple(const struct node *node, PyObject *items);

#endif
