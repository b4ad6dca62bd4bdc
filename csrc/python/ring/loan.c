/* _core.Loan: the context manager of reserve() and borrow(). */
#include "../endpoint/endpoint.h"

typedef struct {
    Loan loan;
    PyObject *lent; /* a list of the writable arrays */
} Lender;

static int list_writable(PyObject *views, PyObject *list)
{
    if (PyArray_Check(views))
        return PyArray_ISWRITEABLE((PyArrayObject *)views) ? PyList_Append(list, views) : 0;
    PyObject *key, *child;
    int failed = 0;
    for (Py_ssize_t at = 0; !failed && PyDict_Next(views, &at, &key, &child);)
        failed = list_writable(child, list);
    for (Py_ssize_t i = 0; !failed && PyTuple_Check(views) && i < PyTuple_Size(views); i++)
        failed = list_writable(PyTuple_GetItem(views, i), list);
    return failed;
}

/* A write after the block would change a record that is on its way, or another one. */
static void freeze(PyObject *list)
{
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++)
        PyArray_CLEARFLAGS((PyArrayObject *)PyList_GetItem(list, i), NPY_ARRAY_WRITEABLE);
    PyList_SetSlice(list, 0, PyList_Size(list), NULL);
}

Loan *loan_new(Endpoint *endpoint, const struct loan_terms *terms, PyObject *timeout)
{
    Loan *self = (Loan *)PyType_GenericAlloc(loan_type, 0);
    if (!self)
        return NULL;
    self->endpoint = (Endpoint *)Py_NewRef((PyObject *)endpoint);
    self->terms = terms;
    if (!(((Lender *)self)->lent = PyList_New(0)) || parse_timeout(timeout, &self->timeout))
        Py_CLEAR(self);
    return self;
}

static PyObject *enter(Loan *self, PyObject *Py_UNUSED(ignored))
{
    Endpoint *endpoint = self->endpoint;
    self->timeout.deadline = 0;
    if (endpoint_enter_within(endpoint, self->terms->role, &self->timeout))
        return NULL;
    self->cancelled = false;
    PyObject *views = endpoint->pickler
                          ? PyErr_Format(PyExc_TypeError, "a ring of objects has no slots to lend")
                          : self->terms->lend(self);
    if (views && list_writable(views, ((Lender *)self)->lent))
        Py_CLEAR(views);
    if (!views) {
        endpoint_exit(endpoint);
        return NULL;
    }
    endpoint->activity = LENDING;
    endpoint->loan = (PyObject *)self;
    return views;
}

static int end(Loan *self, bool clean)
{
    Endpoint *endpoint = self->endpoint;
    if (((Lender *)self)->lent)
        freeze(((Lender *)self)->lent);
    /* In a child that was forked inside the block, the slot is still the parent's. */
    if (endpoint->loan != (PyObject *)self || endpoint->forks != sr_os_forks)
        return 0;
    endpoint->loan = NULL;
    int result = self->terms->end_loan(self, clean && !self->cancelled);
    endpoint_exit(endpoint);
    return result;
}

static PyObject *leave(Loan *self, PyObject *const *args, Py_ssize_t count)
{
    return end(self, count && args[0] == Py_None) ? NULL : Py_NewRef(Py_None);
}

static void dealloc(Loan *self)
{
    self->cancelled =
        true; /* from Python 3.14, a signal can come between __enter__ and the block */
    end(self, false);
    Py_XDECREF(((Lender *)self)->lent);
    Py_DECREF(self->endpoint);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"__enter__", METHOD(enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(leave), METH_FASTCALL, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec loan_spec = {"shm_ring._core.Loan", sizeof(Lender), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
