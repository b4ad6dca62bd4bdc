/* The fields of Ragged(str) and Ragged(bytes). A str travels as UTF-8, lone surrogates included. */
#include "codec.h"

/* Bytes, or None for what is not a text of this field. */
static PyObject *encode_one(const struct sr_field *field, PyObject *value)
{
    PyObject *bytes;
    if (field->ragged == SR_RAGGED_BYTES && PyBytes_Check(value))
        bytes = Py_NewRef(value);
    else if (field->ragged == SR_RAGGED_STR && PyUnicode_Check(value) &&
             PyUnicode_GetLength(value) <= field->max)
        bytes = PyUnicode_AsEncodedString(value, "utf-8", "surrogatepass");
    else
        return Py_NewRef(Py_None);
    if (!bytes || PyBytes_Size(bytes) <= field->max)
        return bytes;
    Py_DECREF(bytes);
    return Py_NewRef(Py_None);
}

static PyObject *join(PyObject *parts, Py_ssize_t rows, Py_ssize_t bytes)
{
    PyObject *column = PyBytes_FromStringAndSize(NULL, bytes + rows * (Py_ssize_t)sizeof(uint32_t));
    char *to = column ? PyBytes_AsString(column) : NULL;
    for (Py_ssize_t row = 0; column && row < rows; row++) {
        PyObject *part = PyList_GetItem(parts, row);
        uint32_t size = (uint32_t)PyBytes_Size(part);
        memcpy(to, &size, sizeof size);
        memcpy(to + sizeof size, PyBytes_AsString(part), size);
        to += sizeof size + size;
    }
    return column;
}

PyObject *text_encode(const struct sr_field *field, PyObject *value, bool batched, npy_intp *rows)
{
    if (batched && !PyList_CheckExact(value))
        return Py_NewRef(Py_None);
    PyObject *parts = batched ? PySequence_List(value) : Py_BuildValue("[O]", value);
    if (!parts)
        return NULL;
    Py_ssize_t bytes = 0;
    *rows = PyList_Size(parts);
    for (Py_ssize_t row = 0; row < *rows; row++) {
        PyObject *part = encode_one(field, PyList_GetItem(parts, row));
        if (!part || part == Py_None) {
            Py_DECREF(parts);
            return part;
        }
        bytes += PyBytes_Size(part);
        PyList_SetItem(parts, row, part);
    }
    PyObject *column = join(parts, *rows, bytes);
    Py_DECREF(parts);
    return column;
}

PyObject *text_decode(const struct sr_field *field, const char **cursor)
{
    uint32_t size;
    const char *data = sr_payload_next_text(cursor, field->max, &size);
    /* From a copy: Python's decoder may read its input twice. */
    PyObject *bytes = PyBytes_FromStringAndSize(data, size);
    if (!bytes || field->ragged == SR_RAGGED_BYTES)
        return bytes;
    PyObject *text = PyUnicode_FromEncodedObject(bytes, "utf-8", "surrogatepass");
    if (!text && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) {
        PyErr_Clear(); /* as with any payload, rubbish gives wrong data */
        text = PyUnicode_FromEncodedObject(bytes, "utf-8", "replace");
    }
    Py_DECREF(bytes);
    return text;
}
