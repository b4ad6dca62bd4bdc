/* Small, plain values without the pickle module, whose fixed costs are many times those of a put.
 *
 * Plain are None, bools, ints of 64 bits, floats, text, bytes, NumPy's numeric scalars and arrays,
 * ordinary CPU tensors, and tuples, lists, dicts, named tuples and dataclasses of these; but no
 * other subclass. They are written as pickle would write them, so they take the same room, but with
 * a few more opcodes for what pickle is slow at. */
#ifndef SR_PLAIN_H
#define SR_PLAIN_H

#include "parcel.h"

enum opcode {
    /* Pickle's, under its names. */
    OP_PROTO = 0x80,
    OP_FRAME = 0x95,
    OP_STOP = '.',
    OP_MARK = '(',
    OP_MEMOIZE = 0x94,
    OP_BINGET = 'h',
    OP_NONE = 'N',
    OP_NEWTRUE = 0x88,
    OP_NEWFALSE = 0x89,
    OP_BININT1 = 'K',
    OP_BININT2 = 'M',
    OP_BININT = 'J',
    OP_LONG1 = 0x8a,
    OP_BINFLOAT = 'G',
    OP_SHORT_BINUNICODE = 0x8c,
    OP_BINUNICODE = 'X',
    OP_SHORT_BINBYTES = 'C',
    OP_BINBYTES = 'B',
    OP_EMPTY_TUPLE = ')',
    OP_TUPLE1 = 0x85,
    OP_TUPLE2,
    OP_TUPLE3,
    OP_TUPLE = 't',
    OP_EMPTY_LIST = ']',
    OP_APPEND = 'a',
    OP_APPENDS = 'e',
    OP_EMPTY_DICT = '}',
    OP_SETITEM = 's',
    OP_SETITEMS = 'u',
    /* Ours, whose numbers have 64 bits. */
    OP_SCALAR = 1, /* NumPy's type number, and the content */
    OP_ARRAY,      /* type number, axes, shape, and the content unless that is the next buffer */
    OP_TENSOR,     /* of the array on the stack */
    OP_BUFFER,     /* bytes that are the next buffer */
    OP_INSTANCE,   /* of the module, the class's name and the arguments on the stack */
    OP_STATE,      /* on the stack, for the instance below it */
};

enum {
    HEAD_BYTES = 4096,
    INLINE_BYTES = 2048, /* a longer array is a buffer of its own */
    MOST_VALUES = 512,
    MOST_MEMOS = 128,
    MOST_DEPTH = 16,
};

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "pickle's integers are copied as they lie");

static inline bool is_numeric(int type)
{
    return (unsigned)type <= NPY_CLONGDOUBLE || type == NPY_HALF;
}

/* Each returns NULL with no exception for what is not plain. `pieces` are a parcel's, or NULL. */
PyObject *plain_pack(PyObject *helper, PyObject *value);
PyObject *plain_unpack(struct unpacker *unpacker, PyObject *head, PyObject *pieces);

#endif
