/* Making a Codec from what Spec.plan() gives. */
#include "codec.h"

int columns_init(struct columns *columns, uint32_t count)
{
    columns->data = PyMem_Calloc(count + 1, sizeof *columns->data);
    columns->owners = PyMem_Calloc(count + 1, sizeof *columns->owners);
    columns->scalars = PyMem_Calloc(count + 1, sizeof *columns->scalars);
    if (!columns->data || !columns->owners || !columns->scalars) {
        PyErr_NoMemory();
        return -1;
    }
    columns->count = count;
    return 0;
}

void columns_free(struct columns *columns)
{
    columns_release(columns);
    PyMem_Free(columns->data);
    PyMem_Free(columns->owners);
    PyMem_Free(columns->scalars);
    *columns = (struct columns){0};
}

const struct node *node_skip(const struct node *node)
{
    for (Py_ssize_t open = 1; open; node++)
        open += node->children - 1;
    return node;
}

static int mismatch(void)
{
    PyErr_SetString(PyExc_ValueError, "the plan does not match the segment's fields");
    return -1;
}

static int read_field(Codec *self, struct node *node, PyObject *dtype, uint32_t index)
{
    if (index >= self->record->count)
        return mismatch();
    const struct sr_field *field = &self->record->fields[index];
    if (PyDataType_ELSIZE((PyArray_Descr *)dtype) != field->item_bytes ||
        ((PyArray_Descr *)dtype)->kind != field->kind)
        return mismatch();
    struct column_type *type = &self->types[index];
    type->dtype = (PyArray_Descr *)Py_NewRef(dtype);
    if (field->item_bytes <= 8 && field->kind != 'b')
        type->new_scalar = (allocfunc)PyType_GetSlot(type->dtype->typeobj, Py_tp_alloc);
    type->dimensions = (int)field->dimensions;
    type->ragged = field->ragged == SR_RAGGED_ARRAY;
    type->text = sr_field_is_text(field);
    for (uint32_t axis = 0; axis < field->dimensions; axis++)
        type->shape[1 + axis] = (npy_intp)field->shape[axis];
    *node = (struct node){.kind = NODE_FIELD, .field = index};
    return 0;
}

static int read_branch(struct node *node, PyObject *item)
{
    PyObject *detail;
    if (item == Py_None) {
        node->kind = NODE_NONE;
        return 0;
    }
    if (!PyTuple_Check(item))
        return mismatch();
    if (!PyArg_ParseTuple(item, "nO", &node->children, &detail))
        return -1;
    node->kind = PyTuple_Check(detail) ? NODE_DICT : NODE_TUPLE;
    if (PyTuple_Check(detail) && PyTuple_Size(detail) == node->children)
        node->keys = Py_NewRef(detail);
    else if (PyType_Check(detail) && PyType_IsSubtype((PyTypeObject *)detail, &PyTuple_Type))
        node->type = Py_NewRef(detail);
    else if (detail != Py_None)
        return mismatch();
    return node->children < 0 ? mismatch() : 0;
}

static void name_children(struct node *node)
{
    struct node *child = node + 1;
    for (Py_ssize_t i = 0; node->keys && i < node->children; i++) {
        child->key = Py_NewRef(PyTuple_GetItem(node->keys, i));
        if (PyUnicode_CheckExact(child->key))
            PyUnicode_InternInPlace(&child->key);
        child += node_skip(child) - child;
    }
}

/* The plan lists the tree in pre-order: a dtype for each field, and for each branch its number of
 * children with its keys, its named tuple type, or None. A None in the record stands for itself. */
static int read_plan(Codec *self, PyObject *plan)
{
    Py_ssize_t count = PyList_Size(plan), open = 1;
    uint32_t fields = 0;
    self->nodes = PyMem_Calloc((size_t)count + 1, sizeof *self->nodes);
    self->types = PyMem_Calloc(self->record->count + 1, sizeof *self->types);
    if (!self->nodes || !self->types) {
        PyErr_NoMemory();
        return -1;
    }
    while (open && self->node_count < count) {
        PyObject *item = PyList_GetItem(plan, self->node_count);
        struct node *node = &self->nodes[self->node_count++];
        if (PyArray_DescrCheck(item) ? read_field(self, node, item, fields++)
                                     : read_branch(node, item))
            return -1;
        open += node->children - 1;
    }
    if (open || self->node_count != count ||
        (fields != self->record->count && !codec_takes_nothing(self)))
        return mismatch();
    for (Py_ssize_t i = 0; i < count; i++)
        name_children(&self->nodes[i]);
    return 0;
}

static PyObject *codec_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *segment, *plan, *conform, *slot_type;
    unsigned side;
    Py_ssize_t positional = -1;
    if (!PyArg_ParseTuple(args, "O!IO!OO|n", segment_type, &segment, &side, &PyList_Type, &plan,
                          &conform, &slot_type, &positional))
        return NULL;
    Codec *self = (Codec *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->segment = (Segment *)Py_NewRef(segment);
    self->record = &self->segment->core->geometry.records[side % SR_MAX_SIDES];
    self->positional = positional;
    self->conform = Py_NewRef(conform);
    self->slot_type = Py_NewRef(slot_type);
    if (read_plan(self, plan) || (positional >= 0 && self->nodes->kind != NODE_DICT && mismatch()))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void dealloc(Codec *self)
{
    for (Py_ssize_t i = 0; i < self->node_count; i++) {
        Py_XDECREF(self->nodes[i].keys);
        Py_XDECREF(self->nodes[i].key);
        Py_XDECREF(self->nodes[i].type);
    }
    for (uint32_t i = 0; self->types && i < self->record->count; i++)
        Py_XDECREF((PyObject *)self->types[i].dtype);
    PyMem_Free(self->nodes);
    PyMem_Free(self->types);
    Py_DECREF(self->conform);
    Py_DECREF(self->slot_type);
    Py_DECREF(self->segment);
    free_object((PyObject *)self);
}

static PyType_Slot slots[] = {{Py_tp_new, codec_new}, {Py_tp_dealloc, dealloc}, {0}};

PyType_Spec codec_spec = {"shm_ring._core.Codec", sizeof(Codec), 0, Py_TPFLAGS_DEFAULT, slots};
