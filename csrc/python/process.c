/* What shm_ring/_process needs from C. A worker's tie to its owner is here because it must work
 * without the GIL, which a model or an environment may hold for ever. */
#include "binding.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

static pid_t owner, worker, worker_group;
static unsigned long long worker_mark;
static bool owner_is_parent;
static int link_fd;
static char status_path[40];
static const struct sr_segment *_Atomic served;

/* Signals the other processes of a group that bear a mark (see child.py), and counts them. */
static int signal_marked(pid_t group, unsigned long long mark, int number)
{
    int count = 0;
    DIR *proc = opendir("/proc");
    if (!proc)
        return 0;
    for (struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        struct rlimit limit;
        if (pid > 0 && pid != getpid() && getpgid(pid) == group &&
            !prlimit(pid, RLIMIT_RSS, NULL, &limit) && limit.rlim_cur == mark && !kill(pid, number))
            count++;
    }
    closedir(proc);
    return count;
}

/* PR_SET_PDEATHSIG would follow the launching thread, or the fork server, and could not clean up.
 * The parent is watched too, as a fork that C code made in the owner keeps the link open. */
static void *end_with_owner(void *Py_UNUSED(unused))
{
    struct pollfd hang_up = {.fd = link_fd, .events = POLLRDHUP};
    while (poll(&hang_up, 1, 500) <= 0 && (!owner_is_parent || getppid() == owner))
        continue;
    signal_marked(worker_group, worker_mark, SIGKILL);
    const struct sr_segment *segment = served;
    /* A reader of the owner's /proc can prolong its lock, and the loop may be unlinking too. */
    int64_t give_up = sr_os_now() + 5 * SR_DYING_TIME;
    while (segment && !sr_name_unlink_if_orphaned(segment->name, segment->fd) &&
           sr_os_now() < give_up)
        sr_os_nap(10 * SR_MS);
    signal_marked(worker_group, worker_mark, SIGKILL); /* those that were started meanwhile */
    _exit(1);
}

static bool is_in_mask(const char *status, const char *label, int number)
{
    const char *mask = strstr(status, label);
    return mask && strtoumax(mask + strlen(label), NULL, 16) >> (number - 1) & 1;
}

/* gVisor does not show the masks. To say yes is safe, since the worker ends if the owner does. */
static bool owner_survives(int number)
{
    char status[8192] = {0};
    int fd = open(status_path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return true;
    bool survives = read(fd, status, sizeof status - 1) <= 0 || !strstr(status, "SigCgt:") ||
                    is_in_mask(status, "SigCgt:", number) ||
                    is_in_mask(status, "SigIgn:", number) || is_in_mask(status, "SigBlk:", number);
    close(fd);
    return survives;
}

/* A scheduler signals every process of a job. A worker dies of it only if its owner would. */
static void follow_owner(int number)
{
    int saved = errno;
    if (getpid() != worker || !owner_survives(number)) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved;
}

static PyObject *tie_to_owner(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *numbers;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "iiKy#", &owner, &link_fd, &worker_mark, &numbers, &count))
        return NULL;
    worker = getpid();
    worker_group = getpgrp();
    owner_is_parent = getppid() == owner;
    served = NULL; /* in a fork of a worker, it is that worker's */
    snprintf(status_path, sizeof status_path, "/proc/%d/status", (int)owner);
    struct sigaction action = {.sa_handler = follow_owner, .sa_flags = SA_RESTART};
    for (Py_ssize_t i = 0; i < count; i++)
        if (sigaction(numbers[i], &action, NULL))
            return PyErr_SetFromErrno(PyExc_OSError);
    /* The thread takes no signal, as that would not wake the main thread. */
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, end_with_owner, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *unlink_with_owner(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *segment;
    if (!PyArg_ParseTuple(args, "O!", segment_type, &segment))
        return NULL;
    served = ((Segment *)Py_NewRef(segment))->core; /* kept until the process ends */
    return Py_NewRef(Py_None);
}

static PyObject *signal_family(PyObject *Py_UNUSED(module), PyObject *args)
{
    int group, number;
    unsigned long long mark;
    if (!PyArg_ParseTuple(args, "iKi", &group, &mark, &number))
        return NULL;
    return PyLong_FromLong(signal_marked(group, mark, number));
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
    {"signal_family", signal_family, METH_VARARGS, NULL},
    {"tie_to_owner", tie_to_owner, METH_VARARGS, NULL},
    {"unlink_with_owner", unlink_with_owner, METH_VARARGS, NULL},
    {0},
};
