/* Reference counting that is right on later Pythons, for an extension that is built on 3.11.
 *
 * From 3.12 on, objects such as None and NumPy's dtypes are immortal, and the interpreter does not
 * count references to them. The macros of 3.11 do, so each record would raise such a count by one.
 * After 2^30 records it would run over into the object's flags on 3.14. These macros leave an
 * immortal object alone, as those of later Pythons do. Include this right after Python.h.
 */
#ifndef SR_IMMORTAL_H
#define SR_IMMORTAL_H

#if PY_VERSION_HEX < 0x030C0000

static inline int is_immortal(PyObject *object) { return (int32_t)object->ob_refcnt < 0; }

static inline PyObject *add_reference(PyObject *object)
{
    if (!is_immortal(object))
        Py_INCREF(object);
    return object;
}

static inline void drop_reference(PyObject *object)
{
    if (!is_immortal(object))
        Py_DECREF(object);
}

static inline PyObject *add_reference_unless_null(PyObject *object)
{
    return object ? add_reference(object) : NULL;
}

static inline void drop_reference_unless_null(PyObject *object)
{
    if (object)
        drop_reference(object);
}

/* Py_CLEAR is a macro that uses Py_DECREF, so it follows. */
#undef Py_INCREF
#undef Py_XINCREF
#undef Py_NewRef
#undef Py_XNewRef
#undef Py_DECREF
#undef Py_XDECREF
#define Py_INCREF(object) ((void)add_reference((PyObject *)(object)))
#define Py_XINCREF(object) ((void)add_reference_unless_null((PyObject *)(object)))
#define Py_NewRef(object) add_reference((PyObject *)(object))
#define Py_XNewRef(object) add_reference_unless_null((PyObject *)(object))
#define Py_DECREF(object) drop_reference((PyObject *)(object))
#define Py_XDECREF(object) drop_reference_unless_null((PyObject *)(object))

#endif
#endif
