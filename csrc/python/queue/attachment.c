/* _core.Attachment: all that one process has of one queue. */
#include "queue.h"

#include <structmember.h>

PyTypeObject *attachment_type;

static PyObject *wrap(int status, struct sr_queue *core, PyObject *helper)
{
    if (status)
        return raise_status(status, ERROR_TIMEOUT);
    Attachment *self = (Attachment *)PyType_GenericAlloc(attachment_type, 0);
    if (!self) {
        sr_queue_free(core);
        return NULL;
    }
    self->core = core;
    self->helper = Py_NewRef(helper);
    if (!(self->undelivered = PyList_New(0)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *create(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long maxsize;
    PyObject *helper;
    struct sr_queue *core = NULL;
    if (!PyArg_ParseTuple(args, "KO!", &maxsize, &PyModule_Type, &helper))
        return NULL;
    int status = sr_queue_create(maxsize, &core);
    return wrap(status, core, helper);
}

static PyObject *adopt(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd;
    unsigned long long id;
    PyObject *helper;
    struct sr_queue *core = NULL;
    if (!PyArg_ParseTuple(args, "iKO!", &fd, &id, &PyModule_Type, &helper))
        return NULL;
    int status = sr_queue_adopt(fd, id, &core);
    return wrap(status, core, helper);
}

static void dealloc(Attachment *self)
{
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    sr_queue_free(self->core);
    Py_DECREF(self->helper);
    Py_XDECREF(self->undelivered);
    free_object((PyObject *)self);
}

static PyObject *identify(Attachment *self, PyObject *Py_UNUSED(ignored))
{
    const struct sr_segment *segment = &self->core->segment;
    return Py_BuildValue("Ki", (unsigned long long)segment->id, segment->fd);
}

static PyObject *finish(Attachment *self, PyObject *Py_UNUSED(ignored))
{
    attachment_put_back(self);
    sr_queue_cool(self->core);
    return Py_NewRef(Py_None);
}

PyObject *attachment_announce(Attachment *self, enum sr_queue_event event)
{
    struct sr_doorbell bell = sr_queue_waiter(self->core, event).endpoint.bell;
    return Py_BuildValue("OKI", self, (unsigned long long)(uintptr_t)bell.futex,
                         sr_doorbell_announce(&bell));
}

static PyObject *announce(Attachment *self, PyObject *Py_UNUSED(ignored))
{
    return attachment_announce(self, SR_QUEUE_ROOM);
}

static PyMethodDef methods[] = {
    {"identify", METHOD(identify), METH_NOARGS, NULL},
    {"finish", METHOD(finish), METH_NOARGS, NULL},
    {"_announce", METHOD(announce), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef fields[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Attachment, weak_references), READONLY, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_members, fields}, {0}};

PyType_Spec attachment_spec = {"shm_ring._core.Attachment", sizeof(Attachment), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

bool add_queues(PyObject *module)
{
    static PyMethodDef functions[] = {{"create_queue", create, METH_VARARGS, NULL},
                                      {"adopt_queue", adopt, METH_VARARGS, NULL},
                                      {0}};
    return (attachment_type = add_type(module, &attachment_spec, NULL)) &&
           add_type(module, &queue_spec, NULL) &&
           !PyModule_AddStringConstant(module, "QUEUE_NAME_PREFIX", SR_QUEUE_NAME_PREFIX) &&
           !PyModule_AddFunctions(module, functions);
}
