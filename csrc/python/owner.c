/* Ties a batcher process to its owner. None of it needs the GIL, which a model may hold for ever.
 */
#include "binding.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static pid_t owner;
static char status_path[40];
static const struct sr_segment *_Atomic served;

/* PR_SET_PDEATHSIG could not remove the segment, and forked actors would keep a pipe open. */
static void *end_with_owner(void *Py_UNUSED(unused))
{
    while (getppid() == owner)
        sr_os_nap(100 * SR_MS);
    const struct sr_segment *segment = served;
    /* A reader of the owner's /proc can prolong its lock, and the loop may be unlinking too. */
    int64_t give_up = sr_os_now() + 5 * SR_DYING_TIME;
    while (segment && !sr_name_unlink_if_orphaned(segment->name, segment->fd) &&
           sr_os_now() < give_up)
        sr_os_nap(10 * SR_MS);
    _exit(1);
}

static bool is_in_mask(const char *status, const char *label, int number)
{
    const char *mask = strstr(status, label);
    return mask && strtoumax(mask + strlen(label), NULL, 16) >> (number - 1) & 1;
}

/* A scheduler signals every process of a job. This one dies of it only if its owner would. */
static void follow_owner(int number)
{
    int saved = errno, fd = open(status_path, O_RDONLY | O_CLOEXEC);
    char status[8192] = {0};
    bool handled = fd >= 0 && read(fd, status, sizeof status - 1) > 0 &&
                   (is_in_mask(status, "SigCgt:", number) ||
                    is_in_mask(status, "SigIgn:", number) || is_in_mask(status, "SigBlk:", number));
    handled |= fd >= 0 && !strstr(status, "SigCgt:"); /* gVisor does not say */
    if (fd >= 0)
        close(fd);
    if (!handled || getppid() != owner) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved;
}

static PyObject *tie_to_owner(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *numbers;
    Py_ssize_t count;
    pthread_t thread;
    if (!PyArg_ParseTuple(args, "iy#", &owner, &numbers, &count))
        return NULL;
    snprintf(status_path, sizeof status_path, "/proc/%d/status", (int)owner);
    struct sigaction action = {.sa_handler = follow_owner, .sa_flags = SA_RESTART};
    for (Py_ssize_t i = 0; i < count; i++)
        if (sigaction(numbers[i], &action, NULL))
            return PyErr_SetFromErrno(PyExc_OSError);
    if ((errno = pthread_create(&thread, NULL, end_with_owner, NULL)))
        return PyErr_SetFromErrno(PyExc_OSError);
    return Py_NewRef(Py_None);
}

static PyObject *unlink_with_owner(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *segment;
    if (!PyArg_ParseTuple(args, "O!", segment_type, &segment))
        return NULL;
    served = ((Segment *)Py_NewRef(segment))->core; /* kept until the process ends */
    return Py_NewRef(Py_None);
}

/* A Python that was built for an old libc has no os.memfd_create. */
static PyObject *memory_file(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *label;
    int fd;
    if (!PyArg_ParseTuple(args, "s", &label))
        return NULL;
    errno = sr_os_open_nameless(label, &fd);
    return errno ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

PyMethodDef owner_functions[] = {
    {"memory_file", memory_file, METH_VARARGS, NULL},
    {"tie_to_owner", tie_to_owner, METH_VARARGS, NULL},
    {"unlink_with_owner", unlink_with_owner, METH_VARARGS, NULL},
    {0},
};
