/* _core.copy_uncached: a copy that goes past the cache.
 *
 * A model's weights are many tensors, each too small for memcpy to do this by itself and together
 * far larger than the cache. Ordinary stores would first read every line that they overwrite. */
#include "binding.h"

#ifdef __SSE2__
#include <emmintrin.h>

void copy_bytes_uncached(char *to, const char *from, size_t size)
{
    enum { LINE = 64, PARTS = LINE / sizeof(__m128i), AHEAD = 2048 };
    size_t done = sr_min(-(uintptr_t)to % LINE, size);
    memcpy(to, from, done);
    /* In order, and a whole line's loads first. A load waits for any pending store at the same
     * offset in another page, so copying pages side by side is up to ten times slower when the two
     * buffers are aligned nearly alike. */
    for (; size - done >= LINE; done += LINE) {
        /* The processor's own prefetching stops at the end of a page. */
        __builtin_prefetch((const void *)((uintptr_t)from + done + AHEAD));
        __m128i line[PARTS];
        for (size_t part = 0; part < PARTS; part++)
            line[part] = _mm_loadu_si128((const __m128i *)(from + done) + part);
        for (size_t part = 0; part < PARTS; part++)
            _mm_stream_si128((__m128i *)(to + done) + part, line[part]);
    }
    _mm_sfence(); /* no other fence orders these stores before a later commit */
    memcpy(to + done, from + done, size - done);
}
#else
void copy_bytes_uncached(char *to, const char *from, size_t size) { memcpy(to, from, size); }
#endif

PyObject *copy_uncached(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer to, from;
    if (!PyArg_ParseTuple(args, "w*y*", &to, &from))
        return NULL;
    bool alike = to.len == from.len;
    if (alike)
        COPYING(to.len, copy_bytes_uncached(to.buf, from.buf, (size_t)to.len));
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return alike ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the sizes differ");
}
