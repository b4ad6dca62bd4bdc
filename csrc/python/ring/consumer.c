/* _core.Consumer: get, get_many, borrow and iteration.
 *
 * Python runs a signal handler that is due as soon as a call returns, and drops the result if it
 * raises. So each call runs the handlers itself, after its work and before it consumes anything. */
#include "../../ring/consumer.h"
#include "../endpoint/endpoint.h"
#include "../objects/parcel.h"

static int take_seat(const struct sr_segment *segment, const long long *settings,
                     struct sr_endpoint **core)
{
    int status = sr_consumer_new(segment, core);
    if (!status &&
        (status = sr_consumer_expect((struct sr_consumer *)*core, (uint64_t)settings[0]))) {
        sr_endpoint_free(*core);
        *core = NULL;
    }
    return status;
}

static const struct role ROLE = {"consumer", ERROR_EMPTY, take_seat};

static struct sr_consumer *core_of(Endpoint *self) { return (struct sr_consumer *)self->core; }

static int wait_once(struct sr_endpoint *core, uint64_t Py_UNUSED(amount), int64_t deadline)
{
    return sr_consumer_wait((struct sr_consumer *)core, deadline);
}

static HOT int await_message(Endpoint *self, bool latest, struct timeout *timeout,
                             struct sr_message *message)
{
    for (struct sr_consumer *c = core_of(self);;) {
        if (!sr_consumer_begin(c) && endpoint_wait(self, wait_once, 0, timeout))
            return -1;
        if ((latest && endpoint_status(self, sr_consumer_skip_to_latest(c))) ||
            endpoint_status(self, sr_consumer_head(c, message)))
            return -1;
        if (!message->is_spilled || message->spilled || self->undelivered)
            return 0;
        /* A predecessor took this object, and did not get to pass its frame. */
        sr_consumer_free_spilled(c);
        sr_consumer_advance(c, message->units);
        sr_consumer_release(c);
    }
}

/* Moves past a message, unless other code closed the endpoint or forked while it was being read. */
static HOT int consume(Endpoint *self, uint64_t units)
{
    if (endpoint_check(self))
        return -1;
    sr_consumer_advance(core_of(self), units);
    sr_consumer_release(core_of(self));
    return 0;
}

static HOT PyObject *copy_bytes(const struct sr_message *message)
{
    if (message->size < LONG_COPY_BYTES)
        return PyBytes_FromStringAndSize(message->data, (Py_ssize_t)message->size);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)message->size);
    if (bytes) {
        char *into = PyBytes_AsString(bytes);
        COPYING(message->size, memcpy(into, message->data, message->size));
    }
    return bytes;
}

/* An object that cannot be unpickled is `spoilt`: it raises once, and blocks none behind it. */
static PyObject *unpickle(struct unpacker *unpacker, const char *data, uint64_t size, bool *spoilt)
{
    PyObject *pieces = parcel_receive(unpacker, sr_region_whole(data, size));
    PyObject *object = pieces ? parcel_unpack(unpacker, pieces) : NULL;
    *spoilt = pieces && !object && !unpacker_was_interrupted(unpacker);
    Py_XDECREF(pieces);
    return object;
}

static HOT PyObject *take_object(Endpoint *self, const struct sr_message *message)
{
    struct unpacker unpacker = {.helper = self->pickler};
    bool spoilt;
    PyObject *object = unpickle(&unpacker, message->data, message->size, &spoilt);
    bool is_taken = (spoilt || (object && !PyErr_CheckSignals())) && !consume(self, message->units);
    if (!is_taken)
        Py_CLEAR(object);
    unpacker_finish(&unpacker, !is_taken);
    return object;
}

/* Writes an object that was taken to its place again, or else keeps it for this consumer's next
 * call. The exception that is set stays. */
static void restore_spilled(Endpoint *self, PyObject *helper, PyObject *object)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    struct parcel parcel;
    bool failed = parcel_pack(helper, object, &parcel) || !endpoint_is_ours(self) ||
                  endpoint_status(self, parcel_spill(&parcel, self->core->segment,
                                                     sr_consumer_head_lane(core_of(self))));
    if (!failed)
        sr_consumer_restore_spilled(core_of(self), parcel.size);
    parcel_free(helper, &parcel, !failed);
    if (PyErr_Occurred())
        PyErr_WriteUnraisable((PyObject *)self);
    if (failed && endpoint_is_ours(self)) {
        PyObject *skipped = self->undelivered; /* by latest=True */
        self->undelivered = Py_NewRef(object);
        Py_XDECREF(skipped);
    }
    PyErr_Restore(type, error, traceback);
}

static PyObject *take_undelivered(Endpoint *self, const struct sr_message *message)
{
    if (PyErr_CheckSignals() || consume(self, message->units))
        return NULL;
    PyObject *object = self->undelivered;
    self->undelivered = NULL;
    return object;
}

static PyObject *take_spilled(Endpoint *self, const struct sr_message *message)
{
    struct sr_consumer *c = core_of(self);
    char *base;
    if (!message->spilled)
        return take_undelivered(self, message);
    if (endpoint_status(self, sr_spill_map_to_read(c->endpoint.segment, sr_consumer_head_lane(c),
                                                   message->spilled, &base)))
        return NULL;
    struct unpacker unpacker = {.helper = self->pickler};
    bool spoilt;
    PyObject *object = unpickle(&unpacker, base, message->spilled, &spoilt);
    sr_os_unmap(base, message->spilled);
    bool is_taken = (spoilt || (object && !PyErr_CheckSignals())) && !endpoint_check(self);
    unpacker_finish(&unpacker, !is_taken);
    if (is_taken) {
        COPYING(message->spilled, sr_consumer_free_spilled(c));
        /* That takes milliseconds, so another signal may have come. */
        if (object && PyErr_CheckSignals()) {
            restore_spilled(self, unpacker.helper, object);
        } else if (endpoint_is_ours(self)) {
            sr_consumer_advance(c, message->units);
            sr_consumer_release(c);
            return object;
        } else {
            endpoint_raise_closed(self);
        }
    }
    Py_XDECREF(object);
    return NULL;
}

/* `view` is a flat, writable memoryview. The result is the part of it that was filled. */
static PyObject *fill_bytes(PyObject *view, const struct sr_message *message)
{
    Py_buffer buffer;
    if (PyObject_GetBuffer(view, &buffer, PyBUF_WRITABLE))
        return NULL;
    bool fits = message->size <= (uint64_t)buffer.len;
    if (fits)
        COPYING(message->size, memcpy(buffer.buf, message->data, message->size));
    else
        PyErr_Format(errors[ERROR_SPEC], "out= has %zd bytes, and the next message %llu",
                     buffer.len, (unsigned long long)message->size);
    PyBuffer_Release(&buffer);
    return fits ? PySequence_GetSlice(view, 0, (Py_ssize_t)message->size) : NULL;
}

/* Checks out= before any wait. The endpoint's columns hold what it points at. */
static int bind_out(Endpoint *self, PyObject *out, bool batched)
{
    if (self->codecs[SR_REQUEST])
        return codec_target(self->codecs[SR_REQUEST], out, batched, &self->columns) ||
               endpoint_check(self);
    PyErr_SetString(PyExc_TypeError, self->pickler ? "a ring of objects takes no out="
                                                   : "on a bytes ring, only get() takes out=");
    return -1;
}

static PyObject *flat_view(PyObject *out)
{
    Py_buffer buffer;
    PyObject *view = plain_view(out), *flat = NULL;
    if (view && !PyObject_GetBuffer(view, &buffer, PyBUF_CONTIG)) {
        PyBuffer_Release(&buffer);
        flat = PyObject_CallMethod(view, "cast", "s", "B");
    }
    Py_XDECREF(view);
    return flat ? flat
                : PyErr_Format(PyExc_TypeError,
                               "out= must be a writable, contiguous buffer, and this %R "
                               "is not",
                               (PyObject *)Py_TYPE(out));
}

/* `view` is the out= of a bytes ring, and `out` that of a ring of records. */
static HOT PyObject *take(Endpoint *self, const struct sr_message *message, PyObject *out,
                          PyObject *view)
{
    Codec *codec = self->codecs[SR_REQUEST];
    if (self->pickler)
        return message->is_spilled ? take_spilled(self, message) : take_object(self, message);
    PyObject *result = view    ? fill_bytes(view, message)
                       : out   ? codec_fill(codec, out, &self->columns, message->data)
                       : codec ? codec_decode(codec, message->data)
                               : copy_bytes(message);
    if (result && (PyErr_CheckSignals() || consume(self, message->units)))
        Py_CLEAR(result);
    return result;
}

static HOT PyObject *receive(Endpoint *self, PyObject *out, bool latest, struct timeout *timeout)
{
    PyObject *view = NULL;
    struct sr_message message;
    if (out && (self->codecs[SR_REQUEST] || self->pickler ? bind_out(self, out, false)
                                                          : !(view = flat_view(out))))
        return NULL;
    PyObject *result =
        (view && endpoint_check(self)) || await_message(self, latest, timeout, &message)
            ? NULL
            : take(self, &message, out, view);
    Py_XDECREF(view);
    return result;
}

static PyObject *get(Endpoint *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"get", 0, 0, 3, {KEY_TIMEOUT, KEY_OUT, KEY_LATEST}};
    PyObject *values[] = {Py_None, Py_None, Py_False};
    struct timeout timeout;
    int latest = 0;
    if ((count || names) && (parse_arguments(&SIGNATURE, args, count, names, values) ||
                             (latest = PyObject_IsTrue(values[2])) < 0))
        return NULL;
    if (parse_timeout(values[0], &timeout) || endpoint_enter_within(self, &ROLE, &timeout))
        return NULL;
    PyObject *result = receive(self, values[1] == Py_None ? NULL : values[1], latest, &timeout);
    endpoint_exit(self);
    return result;
}

static PyObject *next(Endpoint *self)
{
    struct timeout timeout = {.seconds = -1};
    struct sr_message message;
    bool was_open = !self->closed;
    if (endpoint_enter(self, &ROLE)) {
        if (was_open && self->closed)
            endpoint_end_iteration(self, false);
        return NULL;
    }
    bool arrived = !await_message(self, false, &timeout, &message);
    PyObject *result = arrived ? take(self, &message, NULL, NULL) : NULL;
    if (!result)
        endpoint_end_iteration(self, arrived);
    endpoint_exit(self);
    return result;
}

static void drain_records(struct sr_consumer *c, char *const *columns, uint64_t wanted,
                          uint64_t *got)
{
    struct sr_message message;
    while (*got < wanted && sr_consumer_has_message(c) && !sr_consumer_head(c, &message)) {
        uint64_t run = sr_consumer_run(c, wanted - *got);
        sr_record_unpack(&c->geometry->records[SR_REQUEST], message.data, columns, *got, run);
        sr_consumer_pass(c, run);
        *got += run;
    }
}

/* Consumes all that was passed and returns `result`; or if that cannot be handed over, neither. */
static PyObject *hand_over(Endpoint *self, PyObject *result)
{
    if (result && (PyErr_CheckSignals() || endpoint_check(self)))
        Py_CLEAR(result);
    if (result)
        sr_consumer_release_passed(core_of(self));
    else if (endpoint_is_ours(self))
        sr_consumer_rewind(core_of(self));
    return result;
}

static PyObject *receive_records(Endpoint *self, uint64_t most, bool into_out)
{
    struct sr_consumer *c = core_of(self);
    Codec *codec = self->codecs[SR_REQUEST];
    if (sr_consumer_backlog(c) < most)
        sr_consumer_refresh(c);
    uint64_t wanted = sr_min(most, sr_consumer_backlog(c)), got = 0;
    PyObject *result = into_out ? codec_head(codec, (npy_intp)wanted, &self->columns)
                                : codec_allocate(codec, (npy_intp)wanted, &self->columns);
    if (!result || endpoint_check(self)) {
        Py_XDECREF(result);
        return NULL;
    }
    COPYING(wanted * codec->record->size, drain_records(c, self->columns.data, wanted, &got));
    if (got != wanted) {
        Py_CLEAR(result);
        raise_status(sr_consumer_damaged(c), ERROR_EMPTY);
    }
    return hand_over(self, result);
}

/* A spoilt object after the first message ends the list, and is met again by the next call. So does
 * a spilled one. Any other exception leaves every message in the ring. */
static PyObject *receive_messages(Endpoint *self, uint64_t most)
{
    struct sr_consumer *c = core_of(self);
    struct sr_message message;
    struct unpacker unpacker = {.helper = self->pickler};
    PyObject *list = PyList_New(0);
    bool spoilt = false;
    for (uint64_t got = 0; list && got < most && sr_consumer_has_message(c) &&
                           !sr_consumer_head(c, &message) && !message.is_spilled;
         got++) {
        PyObject *item = unpacker.helper ? unpickle(&unpacker, message.data, message.size, &spoilt)
                                         : copy_bytes(&message);
        if (spoilt && got && endpoint_is_ours(self)) {
            PyErr_Clear();
            break;
        }
        if (spoilt)
            consume(self, message.units);
        if (!item || PyList_Append(list, item) || endpoint_check(self))
            Py_CLEAR(list);
        else
            sr_consumer_pass(c, message.units);
        Py_XDECREF(item);
    }
    list = hand_over(self, list);
    unpacker_finish(&unpacker, !list && !spoilt);
    return list;
}

static PyObject *receive_spilled(Endpoint *self, const struct sr_message *message)
{
    PyObject *object = take_spilled(self, message);
    return object ? Py_BuildValue("[N]", object) : NULL;
}

static PyObject *get_many(Endpoint *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {
        "get_many", 1, 1, 3, {KEY_COUNT, KEY_TIMEOUT, KEY_OUT}};
    PyObject *values[] = {NULL, Py_None, Py_None}, *result = NULL;
    struct timeout timeout;
    struct sr_message first;
    Py_ssize_t most;
    if (parse_arguments(&SIGNATURE, args, count, names, values) ||
        parse_size(values[0], "count", 1, &most) || parse_timeout(values[1], &timeout) ||
        endpoint_enter_within(self, &ROLE, &timeout))
        return NULL;
    bool into_out = values[2] != Py_None;
    int failed = into_out && bind_out(self, values[2], true);
    if (!failed && into_out && self->columns.rows < most) {
        failed = -1;
        PyErr_Format(errors[ERROR_SPEC], "out= has %zd rows, and count is %zd",
                     (Py_ssize_t)self->columns.rows, most);
    }
    if (!failed && !await_message(self, false, &timeout, &first))
        result = self->codecs[SR_REQUEST] ? receive_records(self, (uint64_t)most, into_out)
                 : first.is_spilled       ? receive_spilled(self, &first)
                                          : receive_messages(self, (uint64_t)most);
    endpoint_exit(self);
    return result;
}

static PyObject *lend(Loan *loan)
{
    Endpoint *self = loan->endpoint;
    struct sr_message message;
    if (await_message(self, loan->latest, &loan->timeout, &message))
        return NULL;
    loan->units = message.units;
    return self->codecs[SR_REQUEST]
               ? codec_lend(self->codecs[SR_REQUEST], message.data, false)
               : segment_bytes(self->segment, message.data, message.size, false);
}

/* The message was handed over, so it is consumed however the block ends, as with get(). */
static int end_loan(Loan *loan, bool Py_UNUSED(clean))
{
    if (loan->cancelled) /* it was dropped, and its block never began */
        return 0;
    sr_consumer_advance(core_of(loan->endpoint), loan->units);
    sr_consumer_release(core_of(loan->endpoint));
    return 0;
}

static PyObject *borrow(Endpoint *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"borrow", 0, 0, 2, {KEY_TIMEOUT, KEY_LATEST}};
    static const struct loan_terms TERMS = {&ROLE, lend, end_loan};
    PyObject *values[] = {Py_None, Py_False};
    int latest;
    if (parse_arguments(&SIGNATURE, args, count, names, values) ||
        (latest = PyObject_IsTrue(values[1])) < 0)
        return NULL;
    Loan *loan = loan_new(self, &TERMS, values[0]);
    if (loan)
        loan->latest = latest;
    return (PyObject *)loan;
}

static PyObject *seat(Endpoint *self, PyObject *Py_UNUSED(ignored))
{
    return endpoint_seat(self, &ROLE);
}

static PyMethodDef methods[] = {
    {"get", METHOD(get), FAST_KEYWORDS,
     "get($self, *, timeout=None, out=None, latest=False)\n--\n\nReturn a copy of the next "
     "record."},
    {"get_many", METHOD(get_many), FAST_KEYWORDS,
     "get_many($self, count, *, timeout=None, out=None)\n--\n\n"
     "Wait for one record, then take up to count."},
    {"borrow", METHOD(borrow), FAST_KEYWORDS,
     "borrow($self, *, timeout=None, latest=False)\n--\n\n"
     "Lend a read-only view of the next record to a with block."},
    {"_seat", METHOD(seat), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_methods, methods}, {Py_tp_iter, PyObject_SelfIter}, {Py_tp_iternext, next}, {0}};

PyType_Spec consumer_spec = {"shm_ring._core.Consumer", sizeof(Endpoint), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
