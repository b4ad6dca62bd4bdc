/* _core.Latest: put, get, peek and iteration.
 *
 * A handle both writes and reads, so threads, tasks and signal handlers may all be inside it at
 * once. A call that finds it busy uses a spare endpoint, and only `seen` is shared among them.
 *
 * As on a ring, a call runs the signal handlers that are due before it counts a value as seen. */
#include "../../latest/latest.h"
#include "../endpoint/endpoint.h"
#include "../objects/parcel.h"

typedef struct Latest {
    Endpoint endpoint;
    struct Latest *spare; /* the first of a chain */
    uint64_t seen;        /* the newest version that it has returned */
    unsigned seen_forks;  /* sr_os_forks when it did */
} Latest;

static int take_seat(const struct sr_segment *segment, const long long *Py_UNUSED(settings),
                     struct sr_endpoint **core)
{
    return sr_latest_new(segment, core);
}

static const struct role ROLE = {"Latest", ERROR_EMPTY, take_seat};

static struct sr_latest *core_of(Endpoint *endpoint) { return (struct sr_latest *)endpoint->core; }

/* A forked child's handle has seen nothing, like one that was pickled. */
static uint64_t seen_by(const Latest *self)
{
    return self->seen_forks == sr_os_forks ? self->seen : 0;
}

static int add_spare(Latest *self)
{
    Latest *spare = (Latest *)PyObject_CallMethod((PyObject *)self, "_spare", NULL);
    if (!spare)
        return -1;
    spare->spare = self->spare;
    self->spare = spare;
    return 0;
}

/* Returns an endpoint that no other call is in. */
static HOT Endpoint *enter(Latest *self)
{
    Latest *candidate = self;
    while (!self->endpoint.closed && endpoint_is_ours(&candidate->endpoint)) {
        if (candidate->spare)
            candidate = candidate->spare;
        else if (add_spare(self))
            return NULL;
        else
            candidate = self;
    }
    Endpoint *endpoint = self->endpoint.closed ? &self->endpoint : &candidate->endpoint;
    return endpoint_enter(endpoint, &ROLE) ? NULL : endpoint;
}

static int wait_for_turn(struct sr_endpoint *core, uint64_t Py_UNUSED(amount), int64_t deadline)
{
    return sr_latest_await_turn((struct sr_latest *)core, deadline);
}

/* No Python code may run between this and the publishing, since it could fork or raise. */
static int claim(Endpoint *endpoint, uint64_t size, char **data)
{
    struct timeout forever = {.seconds = -1};
    for (;;) {
        int status;
        COPYING(size, status = sr_latest_claim(core_of(endpoint), size, data));
        if (status != SR_AGAIN)
            return endpoint_status(endpoint, status);
        if (endpoint_wait(endpoint, wait_for_turn, 0, &forever))
            return -1;
    }
}

/* Each returns the new version, or 0 with an exception. */
static uint64_t put_record(Endpoint *endpoint, PyObject *value)
{
    Codec *codec = endpoint->codecs[SR_REQUEST];
    const struct sr_record *record = codec->record;
    char *data;
    if (codec_encode(codec, value, false, &endpoint->columns) || endpoint_check(endpoint) ||
        claim(endpoint, record->size, &data))
        return 0;
    uint64_t version;
    COPYING(record->size, sr_record_pack(record, data, endpoint->columns.data, 0, 1);
            version = sr_latest_publish(core_of(endpoint)));
    return version;
}

static uint64_t put_object(Endpoint *endpoint, PyObject *value)
{
    PyObject *helper = endpoint->pickler;
    PyObject *for_many = PyDict_GetItem(PyModule_GetDict(helper), members[FOR_MANY]);
    struct parcel parcel;
    char *data;
    uint64_t version = 0;
    if (!parcel_pack_wrapped(helper, value, for_many, &parcel) && !endpoint_check(endpoint) &&
        !claim(endpoint, parcel.size, &data)) {
        parcel_write(&parcel, sr_region_whole(data, parcel.size), true);
        COPYING(parcel.size, version = sr_latest_publish(core_of(endpoint)));
    }
    parcel_free(helper, &parcel, version != 0);
    return version;
}

static PyObject *put(Latest *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put", 1, 1, 1, {KEY_VALUE}};
    PyObject *value = count == 1 ? args[0] : NULL;
    if ((count != 1 || names) && parse_arguments(&SIGNATURE, args, count, names, &value))
        return NULL;
    Endpoint *endpoint = enter(self);
    if (!endpoint)
        return NULL;
    uint64_t version =
        endpoint->pickler ? put_object(endpoint, value) : put_record(endpoint, value);
    /* If the creator closed it meanwhile, readers may have left without this value. */
    bool failed = !version || endpoint_status(endpoint, sr_stream_check(endpoint->core->segment));
    endpoint_exit(endpoint);
    return failed ? NULL : PyLong_FromUnsignedLongLong(version);
}

/* One read, from its arguments to its result. */
struct reading {
    Endpoint *endpoint;
    PyObject *out;           /* or NULL */
    struct timeout *timeout; /* or NULL */
    struct unpacker unpacker;
    uint64_t version;
    bool is_spoilt; /* the value cannot be unpickled */
};

/* A record, or an object's pieces. Either may be torn. */
static HOT PyObject *copy_once(struct reading *reading, const struct sr_value *value)
{
    Endpoint *endpoint = reading->endpoint;
    Codec *codec = endpoint->codecs[SR_REQUEST];
    if (!codec)
        return parcel_receive(&reading->unpacker, sr_region_whole(value->data, value->size));
    return reading->out ? codec_fill(codec, reading->out, &endpoint->columns, value->data)
                        : codec_decode(codec, value->data);
}

static int check_next_try(struct reading *reading)
{
    Endpoint *endpoint = reading->endpoint;
    struct timeout *timeout = reading->timeout;
    if (PyErr_CheckSignals() || endpoint_check(endpoint))
        return -1;
    if (timeout && !timeout->deadline)
        timeout->deadline = sr_deadline(timeout->seconds);
    int64_t deadline = timeout ? timeout->deadline : SR_NEVER;
    return endpoint_status(endpoint, sr_latest_check_next_try(core_of(endpoint), deadline));
}

static HOT PyObject *copy_whole(struct reading *reading)
{
    Endpoint *endpoint = reading->endpoint;
    struct sr_value value;
    PyObject *copy = NULL;
    while (!endpoint_status(endpoint, sr_latest_find(core_of(endpoint), &value))) {
        reading->version = value.version;
        copy = copy_once(reading, &value);
        if (!copy || (endpoint_is_ours(endpoint) && sr_latest_is_whole(core_of(endpoint), &value)))
            break;
        Py_CLEAR(copy);
        if (check_next_try(reading))
            break;
    }
    if (endpoint_is_ours(endpoint))
        sr_latest_end_read(core_of(endpoint));
    return copy;
}

static HOT PyObject *read_value(struct reading *reading)
{
    PyObject *value = copy_whole(reading);
    if (value && reading->unpacker.helper) {
        PyObject *pieces = value;
        value = parcel_unpack(&reading->unpacker, pieces);
        reading->is_spoilt = !value && !unpacker_was_interrupted(&reading->unpacker);
        Py_DECREF(pieces);
    }
    unpacker_finish(&reading->unpacker, false);
    if (value && PyErr_CheckSignals())
        Py_CLEAR(value);
    return value;
}

static int bind_out(Endpoint *endpoint, PyObject *out)
{
    if (endpoint->pickler) {
        PyErr_SetString(PyExc_TypeError, "a Latest of objects takes no out=");
        return -1;
    }
    return codec_target(endpoint->codecs[SR_REQUEST], out, false, &endpoint->columns) ||
           endpoint_check(endpoint);
}

static int wait_for_news(struct sr_endpoint *core, uint64_t seen, int64_t deadline)
{
    return sr_latest_wait((struct sr_latest *)core, seen, deadline);
}

/* Returns 0 once there is something to read. Without a timeout, a value that was seen will do. */
static HOT int await_value(Latest *self, Endpoint *endpoint, struct timeout *timeout)
{
    uint64_t seen = seen_by(self);
    if (!timeout)
        return endpoint_status(endpoint, sr_latest_check_after(core_of(endpoint), seen));
    if (sr_latest_version(core_of(endpoint)) > seen)
        return 0;
    return endpoint_wait(endpoint, wait_for_news, seen, timeout);
}

/* `timeout` is NULL for a peek. `has_read` says whether a failure came after the wait. */
static HOT PyObject *receive(Latest *self, Endpoint *endpoint, PyObject *out,
                             struct timeout *timeout, bool *has_read)
{
    if (out && bind_out(endpoint, out))
        return NULL;
    for (;;) {
        *has_read = !await_value(self, endpoint, timeout);
        if (!*has_read)
            return NULL;
        struct reading reading = {endpoint, out, timeout,
                                  .unpacker = {.helper = endpoint->pickler}};
        PyObject *value = read_value(&reading);
        if (!value && !reading.is_spoilt)
            return NULL;
        /* Another thread may have returned this version, or a later one, in the meantime. */
        if (!value || !timeout || reading.version > seen_by(self)) {
            self->seen = sr_max(seen_by(self), reading.version);
            self->seen_forks = sr_os_forks;
            return value;
        }
        Py_DECREF(value);
        if (endpoint_check(endpoint))
            return NULL;
    }
}

static HOT PyObject *get_or_peek(Latest *self, PyObject *out, struct timeout *timeout)
{
    Endpoint *endpoint = enter(self);
    if (!endpoint)
        return NULL;
    bool has_read;
    PyObject *value = receive(self, endpoint, out == Py_None ? NULL : out, timeout, &has_read);
    endpoint_exit(endpoint);
    return value;
}

static PyObject *get(Latest *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"get", 0, 0, 2, {KEY_TIMEOUT, KEY_OUT}};
    PyObject *values[] = {Py_None, Py_None};
    struct timeout timeout;
    if (((count || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        parse_timeout(values[0], &timeout))
        return NULL;
    return get_or_peek(self, values[1], &timeout);
}

static PyObject *peek(Latest *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"peek", 0, 0, 1, {KEY_OUT}};
    PyObject *out = Py_None;
    if ((count || names) && parse_arguments(&SIGNATURE, args, count, names, &out))
        return NULL;
    return get_or_peek(self, out, NULL);
}

static PyObject *next(Latest *self)
{
    struct timeout forever = {.seconds = -1};
    bool was_open = !self->endpoint.closed, has_read = false;
    Endpoint *endpoint = enter(self);
    PyObject *value = endpoint ? receive(self, endpoint, NULL, &forever, &has_read) : NULL;
    if (!value && was_open)
        endpoint_end_iteration(&self->endpoint, has_read);
    if (endpoint)
        endpoint_exit(endpoint);
    return value;
}

static PyObject *seat(Latest *self, PyObject *Py_UNUSED(ignored))
{
    Endpoint *endpoint = enter(self);
    if (!endpoint)
        return NULL;
    endpoint_exit(endpoint);
    return Py_NewRef((PyObject *)self);
}

static PyObject *leave(Latest *self, PyObject *Py_UNUSED(failed))
{
    for (Latest *each = self; each; each = each->spare)
        endpoint_close(&each->endpoint, false);
    return Py_NewRef(Py_None);
}

static PyObject *get_version(Latest *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLongLong(seen_by(self));
}

static void dealloc(Latest *self)
{
    Py_CLEAR(self->spare);
    endpoint_free_seat(&self->endpoint);
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"put", METHOD(put), FAST_KEYWORDS,
     "put($self, value)\n--\n\n"
     "Replace the value, and return its version. This never waits for a reader."},
    {"get", METHOD(get), FAST_KEYWORDS,
     "get($self, *, timeout=None, out=None)\n--\n\n"
     "Return a copy of the newest value, waiting until it is one that this handle has not seen."},
    {"peek", METHOD(peek), FAST_KEYWORDS,
     "peek($self, *, out=None)\n--\n\n"
     "Return a copy of the newest value, seen or not. Raise Empty before the first put."},
    {"_seat", METHOD(seat), METH_NOARGS, NULL},
    {"_leave", METHOD(leave), METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"version", (getter)get_version, NULL,
     "The version of the newest value that this handle has returned, or 0.", NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_getset, properties},
                              {Py_tp_dealloc, dealloc}, {Py_tp_iter, PyObject_SelfIter},
                              {Py_tp_iternext, next},   {0}};

PyType_Spec latest_spec = {"shm_ring._core.Latest", sizeof(Latest), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
