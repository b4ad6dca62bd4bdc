/* shm_ring.bench._limits: what the hardware allows, with no Python in the loop. */
#include <Python.h>

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { STOP = -1, BURST = 256 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

struct court {
    _Alignas(128) _Atomic long ping;
    _Alignas(128) _Atomic long pong;
};

/* The yield keeps this from hanging where both threads share a core. */
static long await_change(_Atomic long *word, long old)
{
    for (unsigned spins = 1;; spins++) {
        long value = atomic_load_explicit(word, memory_order_acquire);
        if (value != old)
            return value;
        if (spins % 4096 == 0)
            sched_yield();
    }
}

static void *echo(void *argument)
{
    struct court *court = argument;
    for (long ball = 0; (ball = await_change(&court->ping, ball)) != STOP;)
        atomic_store_explicit(&court->pong, ball, memory_order_release);
    return NULL;
}

static PyObject *round_trip(PyObject *Py_UNUSED(module), PyObject *args)
{
    double seconds, began, elapsed;
    struct court court = {0};
    pthread_t partner;
    long ball = 0;
    if (!PyArg_ParseTuple(args, "d", &seconds))
        return NULL;
    if (pthread_create(&partner, NULL, echo, &court))
        return PyErr_Format(PyExc_OSError, "cannot start a thread");
    began = now();
    do
        for (int i = 0; i < BURST; i++, ball++) {
            atomic_store_explicit(&court.ping, ball + 1, memory_order_release);
            await_change(&court.pong, ball);
        }
    while ((elapsed = now() - began) < seconds);
    atomic_store(&court.ping, STOP);
    pthread_join(partner, NULL);
    return PyFloat_FromDouble(elapsed / (double)ball);
}

enum { PAGE = 4096 };

static PyObject *copy_time(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t size;
    double seconds, began, elapsed;
    long copies = 0;
    if (!PyArg_ParseTuple(args, "nd", &size, &seconds))
        return NULL;
    /* Both start on a page. Some CPUs copy 20 times slower between offsets that nearly match. */
    size_t room = ((size_t)size / PAGE + 1) * PAGE;
    char *from = aligned_alloc(PAGE, room), *to = aligned_alloc(PAGE, room);
    if (!from || !to) {
        free(from);
        free(to);
        return PyErr_NoMemory();
    }
    memset(from, 1, (size_t)size);
    memset(to, 2, (size_t)size);
    began = now();
    do {
        memcpy(to, from, (size_t)size);
        __asm__ volatile("" : : "r"(to) : "memory"); /* so that the copy is not optimised away */
        copies++;
    } while ((elapsed = now() - began) < seconds);
    free(from);
    free(to);
    return PyFloat_FromDouble(elapsed / (double)copies);
}

PyMODINIT_FUNC PyInit__limits(void)
{
    static PyMethodDef functions[] = {{"round_trip", round_trip, METH_VARARGS, NULL},
                                      {"copy_time", copy_time, METH_VARARGS, NULL},
                                      {0}};
    static struct PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "shm_ring.bench._limits", .m_methods = functions};
    return PyModule_Create(&definition);
}
