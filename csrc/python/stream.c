/* _core.stream: a copy that goes past the cache.
 *
 * A model's weights are many tensors, each too small for memcpy to do this by itself and together
 * far larger than the cache. Ordinary stores would first read every line that they overwrite. */
#include "binding.h"

#ifdef __SSE2__
#include <emmintrin.h>

void stream_bytes(char *to, const char *from, size_t size)
{
    enum { LINE = 64, PAGE = 4096, PAGES = 4 };
    size_t done = sr_min(-(uintptr_t)to % LINE, size);
    memcpy(to, from, done);
    /* Several pages side by side, because the processor prefetches within each on its own. */
    for (; size - done >= PAGES * PAGE; done += PAGES * PAGE)
        for (size_t line = done; line < done + PAGE; line += LINE)
            for (size_t page = line; page < line + PAGES * PAGE; page += PAGE)
                for (size_t at = page; at < page + LINE; at += sizeof(__m128i))
                    _mm_stream_si128((__m128i *)(to + at),
                                     _mm_loadu_si128((const __m128i *)(from + at)));
    _mm_sfence(); /* no other fence orders these stores before a later commit */
    memcpy(to + done, from + done, size - done);
}
#else
void stream_bytes(char *to, const char *from, size_t size) { memcpy(to, from, size); }
#endif

PyObject *stream(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer to, from;
    if (!PyArg_ParseTuple(args, "w*y*", &to, &from))
        return NULL;
    bool alike = to.len == from.len;
    if (alike)
        COPYING(to.len, stream_bytes(to.buf, from.buf, (size_t)to.len));
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return alike ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the sizes differ");
}
