/* After the claims, each worker has a cursor: how far it has come in a chunk of items. The owner
 * may stop the chunk there, and give the rest to idle workers. Any other task counts as a chunk of
 * one, if the owner has to know when it has been unpickled.
 *
 *     stopped (1 bit) | the low bits of the chunk's ticket (23) | the items begun (40)
 */
#include "claims.h"

PyTypeObject *claims_type;

enum { WORDS_PER_CURSOR = 16, COUNT_BITS = 40 }; /* no two cursors share a cache line */
#define STOPPED (UINT64_C(1) << 63)
#define COUNT_MASK ((UINT64_C(1) << COUNT_BITS) - 1)

static uint64_t start_of_chunk(uint64_t ticket) { return ticket << COUNT_BITS & ~STOPPED; }

static bool is_in_chunk(uint64_t cursor, uint64_t ticket)
{
    return (cursor & ~STOPPED & ~COUNT_MASK) == start_of_chunk(ticket);
}

static _Atomic uint64_t *cursor_of(Claims *self, PyObject *worker)
{
    uint32_t index;
    if (parse_index(worker, self->workers, &index))
        return NULL;
    return &self->words[CLAIM_WORDS + index * WORDS_PER_CURSOR];
}

static _Atomic uint64_t *parse_chunk(Claims *self, PyObject *args, unsigned long long *ticket)
{
    PyObject *worker;
    return PyArg_ParseTuple(args, "OK", &worker, ticket) ? cursor_of(self, worker) : NULL;
}

static PyObject *begin(Claims *self, PyObject *args)
{
    unsigned long long ticket;
    _Atomic uint64_t *cursor = parse_chunk(self, args, &ticket);
    if (!cursor)
        return NULL;
    atomic_store(cursor, start_of_chunk(ticket));
    return Py_NewRef(Py_None);
}

static PyObject *advance(Claims *self, PyObject *worker)
{
    _Atomic uint64_t *cursor = cursor_of(self, worker);
    if (!cursor)
        return NULL;
    uint64_t seen = atomic_load(cursor);
    bool may_go_on = !(seen & STOPPED) && atomic_compare_exchange_strong(cursor, &seen, seen + 1);
    return Py_NewRef(may_go_on ? Py_True : Py_False);
}

static PyObject *count_begun(Claims *self, PyObject *args)
{
    unsigned long long ticket;
    _Atomic uint64_t *cursor = parse_chunk(self, args, &ticket);
    if (!cursor)
        return NULL;
    uint64_t seen = atomic_load(cursor);
    return is_in_chunk(seen, ticket) ? PyLong_FromUnsignedLongLong(seen & COUNT_MASK)
                                     : Py_NewRef(Py_None);
}

static PyObject *stop(Claims *self, PyObject *args)
{
    unsigned long long ticket;
    _Atomic uint64_t *cursor = parse_chunk(self, args, &ticket);
    if (!cursor)
        return NULL;
    for (uint64_t seen = atomic_load(cursor); is_in_chunk(seen, ticket) && seen & COUNT_MASK;)
        if (atomic_compare_exchange_strong(cursor, &seen, seen | STOPPED))
            return PyLong_FromUnsignedLongLong(seen & COUNT_MASK);
    return PyLong_FromLong(0);
}

static PyObject *claim(Claims *self, PyObject *args)
{
    unsigned long long ticket;
    unsigned short holder;
    if (!PyArg_ParseTuple(args, "KH", &ticket, &holder))
        return NULL;
    return PyBool_FromLong(claims_claim(self, ticket, holder));
}

static PyObject *holder(Claims *self, PyObject *args)
{
    unsigned long long ticket;
    if (!PyArg_ParseTuple(args, "K", &ticket))
        return NULL;
    uint64_t word = atomic_load(&self->words[ticket % CLAIM_WORDS]);
    if (word >> HOLDER_BITS != ticket)
        return Py_NewRef(Py_None);
    return PyLong_FromUnsignedLongLong(word % (1 << HOLDER_BITS));
}

static PyObject *claims_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Claims *self = (Claims *)PyType_GenericAlloc(type, 0);
    if (!self || !PyArg_ParseTuple(args, "w*", &self->memory)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    Py_ssize_t words = self->memory.len / (Py_ssize_t)sizeof *self->words;
    if (words < CLAIM_WORDS) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_ValueError, "the memory is too small for the claims");
    }
    self->words = self->memory.buf;
    self->workers = (uint32_t)((words - CLAIM_WORDS) / WORDS_PER_CURSOR);
    return (PyObject *)self;
}

static void dealloc(Claims *self)
{
    PyBuffer_Release(&self->memory);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"claim", METHOD(claim), METH_VARARGS, NULL},
    {"holder", METHOD(holder), METH_VARARGS, NULL},
    {"begin", METHOD(begin), METH_VARARGS, NULL},
    {"advance", METHOD(advance), METH_O, NULL},
    {"count_begun", METHOD(count_begun), METH_VARARGS, NULL},
    {"stop", METHOD(stop), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, claims_new}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

static PyType_Spec claims_spec = {"shm_ring._core.Claims", sizeof(Claims), 0, Py_TPFLAGS_DEFAULT,
                                  slots};

bool add_claims(PyObject *module)
{
    static const struct constant CONSTANTS[] = {
        {"CLAIM_WORDS", CLAIM_WORDS}, {"WORDS_PER_CURSOR", WORDS_PER_CURSOR}, {0}};
    return (claims_type = add_type(module, &claims_spec, NULL)) && add_constants(module, CONSTANTS);
}
