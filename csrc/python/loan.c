/* _core.Loan: the context manager of reserve() and borrow(). */
#include "endpoint.h"

Loan *loan_new(Endpoint *endpoint, const struct loan_terms *terms, PyObject *timeout)
{
    Loan *self = (Loan *)PyType_GenericAlloc(loan_type, 0);
    if (!self)
        return NULL;
    self->endpoint = (Endpoint *)Py_NewRef((PyObject *)endpoint);
    self->terms = terms;
    if (parse_timeout(timeout, &self->timeout))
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
    end(self, false);
    Py_DECREF(self->endpoint);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"__enter__", METHOD(enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(leave), METH_FASTCALL, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec loan_spec = {"shm_ring._core.Loan", sizeof(Loan), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
