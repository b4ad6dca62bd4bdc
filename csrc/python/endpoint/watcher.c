/* _core.Watcher: a thread that turns doorbells into the readiness of one descriptor, for an event
 * loop. It runs no Python code, and touches no endpoint: it only sleeps on their futex words.
 *
 * A word that has fired stays in the thread's sleep, since nobody rings it until the next
 * announcement. So arming it again takes no system call.
 *
 * A scheduler that has no descriptors to wait for sleeps on the words itself, with sleep_on(). */
#include "../binding.h"

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* futex_waitv, of Linux 5.16, which the headers of a wheel's build machine may not have. */
enum { SYSTEM_CALL = 449, MOST_WORDS = 128, WORD_32 = 2, PLACES = MOST_WORDS - 1 };
struct awaited_word {
    uint64_t value, address;
    uint32_t flags, unused;
};

struct place {
    PyObject *keeper; /* of the mapping; the thread never looks at it */
    _Atomic uint32_t *word;
    uint32_t seen;
    enum { ASIDE, ARMED, FIRED, IDLING } state;
};

typedef struct {
    PyObject_HEAD
    int fd;
    unsigned forks; /* of the process that has the thread, or 0 */
    pthread_t thread;
    pthread_mutex_t lock; /* for all that follows */
    _Atomic uint32_t changes;
    bool stopping;
    struct place places[PLACES];
} Watcher;

static struct awaited_word awaited(_Atomic uint32_t *word, uint32_t value)
{
    return (struct awaited_word){.value = value, .address = (uintptr_t)word, .flags = WORD_32};
}

/* Fires the armed places whose words have changed, and lists what to sleep on. */
static unsigned look(Watcher *self, struct awaited_word *words, bool *fired)
{
    unsigned count = 0;
    words[count++] = awaited(&self->changes, self->changes);
    for (struct place *place = self->places; place < self->places + PLACES; place++) {
        uint32_t now = place->state == ASIDE ? place->seen : atomic_load(place->word);
        if (now != place->seen && place->state == ARMED) {
            place->state = FIRED;
            *fired = true;
        } else if (now != place->seen && place->state == IDLING) {
            place->state = ASIDE; /* a neighbour on the same word is busy */
        }
        place->seen = now;
        if (place->state != ASIDE)
            words[count++] = awaited(place->word, now);
    }
    return count;
}

/* Where the kernel lacks the call, this sleeps on the last word, and the caller polls the others.
 */
static void sleep_on_words(const struct awaited_word *words, unsigned count, int64_t until)
{
    struct timespec time = {.tv_sec = until / (1000 * SR_MS), .tv_nsec = until % (1000 * SR_MS)};
    if (syscall(SYSTEM_CALL, words, count, 0, until == SR_NEVER ? NULL : &time, CLOCK_MONOTONIC) <
            0 &&
        (errno == ENOSYS || errno == EPERM))
        sr_os_futex_wait((_Atomic uint32_t *)(uintptr_t)words[count - 1].address,
                         (uint32_t)words[count - 1].value, UINT32_MAX,
                         (int64_t)sr_min(until, sr_os_now() + 2 * SR_MS));
}

static void *watch(void *argument)
{
    Watcher *self = argument;
    for (;;) {
        struct awaited_word words[MOST_WORDS];
        bool fired = false;
        pthread_mutex_lock(&self->lock);
        unsigned count = self->stopping ? 0 : look(self, words, &fired);
        pthread_mutex_unlock(&self->lock);
        if (!count)
            return NULL;
        if (fired)
            eventfd_write(self->fd, 1);
        sleep_on_words(words, count, SR_NEVER);
    }
}

static void rouse(Watcher *self)
{
    self->changes++;
    sr_os_futex_wake(&self->changes, UINT32_MAX);
}

static int check_process(const Watcher *self)
{
    if (self->forks == sr_os_forks)
        return 0;
    PyErr_SetString(errors[ERROR_MISUSE], "this event loop belongs to the parent process");
    return -1;
}

static PyObject *arm(Watcher *self, PyObject *args)
{
    unsigned index, seen = 0;
    unsigned long long address = 0;
    PyObject *keeper = NULL;
    if (!PyArg_ParseTuple(args, "I|(OKI)", &index, &keeper, &address, &seen) || check_process(self))
        return NULL;
    struct place *place = &self->places[index % PLACES];
    _Atomic uint32_t *word = (_Atomic uint32_t *)(uintptr_t)address;
    pthread_mutex_lock(&self->lock);
    struct place old = *place;
    *place = (struct place){Py_XNewRef(keeper), word, seen, keeper ? ARMED : ASIDE};
    pthread_mutex_unlock(&self->lock);
    if (keeper && (old.state == ASIDE || old.word != word || old.seen != seen))
        rouse(self);
    Py_XDECREF(old.keeper);
    return Py_NewRef(Py_None);
}

static PyObject *take_fired(Watcher *self, PyObject *Py_UNUSED(ignored))
{
    char fired[PLACES];
    Py_ssize_t count = 0;
    eventfd_t ignored;
    if (check_process(self))
        return NULL;
    eventfd_read(self->fd, &ignored);
    pthread_mutex_lock(&self->lock);
    for (int i = 0; i < PLACES; i++)
        if (self->places[i].state == FIRED) {
            self->places[i].state = IDLING;
            fired[count++] = (char)i;
        }
    pthread_mutex_unlock(&self->lock);
    return PyBytes_FromStringAndSize(fired, count);
}

static PyObject *descriptor(Watcher *self, PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromLong(self->fd);
}

/* Signals are for Python's threads. */
static int start(Watcher *self)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_mutex_init(&self->lock, NULL);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&self->thread, NULL, watch, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static PyObject *watcher_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(keywords))
{
    Watcher *self = (Watcher *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->fd < 0 || (errno = start(self))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    self->forks = sr_os_forks;
    return (PyObject *)self;
}

static void dealloc(Watcher *self)
{
    if (self->forks == sr_os_forks) {
        pthread_mutex_lock(&self->lock);
        self->stopping = true;
        pthread_mutex_unlock(&self->lock);
        rouse(self);
        pthread_join(self->thread, NULL);
    }
    if (self->fd >= 0)
        close(self->fd);
    for (int i = 0; i < PLACES; i++)
        Py_XDECREF(self->places[i].keeper);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"arm", METHOD(arm), METH_VARARGS, NULL},
    {"take_fired", METHOD(take_fired), METH_NOARGS, NULL},
    {"fileno", METHOD(descriptor), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, watcher_new}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

static PyType_Spec watcher_spec = {"shm_ring._core.Watcher", sizeof(Watcher), 0, Py_TPFLAGS_DEFAULT,
                                   slots};

static int parse_word(PyObject *announced, struct awaited_word *word)
{
    PyObject *keeper;
    unsigned long long address;
    unsigned seen;
    if (!PyArg_ParseTuple(announced, "OKI", &keeper, &address, &seen))
        return -1;
    *word = awaited((_Atomic uint32_t *)(uintptr_t)address, seen);
    return 0;
}

static PyObject *has_rung(PyObject *Py_UNUSED(module), PyObject *announced)
{
    struct awaited_word word;
    if (parse_word(announced, &word))
        return NULL;
    return PyBool_FromLong(atomic_load((_Atomic uint32_t *)(uintptr_t)word.address) != word.value);
}

/* The first word is the one that matters most, so it goes last. */
static PyObject *sleep_on(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *list;
    double seconds;
    struct awaited_word words[MOST_WORDS];
    if (!PyArg_ParseTuple(args, "O!d", &PyList_Type, &list, &seconds))
        return NULL;
    unsigned count = (unsigned)sr_min(PyList_Size(list), MOST_WORDS);
    for (unsigned i = 0; i < count; i++)
        if (parse_word(PyList_GetItem(list, i), &words[count - 1 - i]))
            return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (count)
        sleep_on_words(words, count, sr_deadline(seconds));
    else
        sr_os_nap((int64_t)(seconds * 1e9));
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *sleep_bound(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyFloat_FromDouble((double)sr_sleep_bound / 1e9);
}

static PyObject *timeout_seconds(PyObject *Py_UNUSED(module), PyObject *value)
{
    struct timeout timeout;
    if (parse_timeout(value, &timeout))
        return NULL;
    return PyFloat_FromDouble(timeout.seconds < 0 ? INFINITY : timeout.seconds);
}

bool add_watcher(PyObject *module)
{
    static PyMethodDef functions[] = {{"sleep_bound", sleep_bound, METH_NOARGS, NULL},
                                      {"has_rung", has_rung, METH_O, NULL},
                                      {"sleep_on", sleep_on, METH_VARARGS, NULL},
                                      {"parse_timeout", timeout_seconds, METH_O, NULL},
                                      {0}};
    return add_type(module, &watcher_spec, NULL) && !PyModule_AddFunctions(module, functions) &&
           !PyModule_AddIntConstant(module, "WATCHER_PLACES", PLACES);
}
