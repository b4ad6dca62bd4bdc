/* _core.Producer: put, put_many and reserve. */
#include "../../ring/producer.h"
#include "../endpoint/endpoint.h"
#include "../objects/parcel.h"

static int take_seat(const struct sr_segment *segment, const long long *Py_UNUSED(settings),
                     struct sr_endpoint **core)
{
    return sr_producer_new(segment, core);
}

static const struct role ROLE = {"producer", ERROR_FULL, take_seat};

static struct sr_producer *core_of(Endpoint *self) { return (struct sr_producer *)self->core; }

static int wait_once(struct sr_endpoint *core, uint64_t units, int64_t deadline)
{
    return sr_producer_wait((struct sr_producer *)core, units, deadline);
}

/* A call also ends with this, after its commit's [waker fence]. If the stream is open even then,
 * the consumer sees the commit before it stops, so a put that returns is never lost to a finish().
 */
static int check_stream(Endpoint *self)
{
    const struct sr_segment *segment = self->core->segment;
    return sr_segment_finished(segment) ? endpoint_status(self, sr_stream_check(segment)) : 0;
}

static HOT int await_room(Endpoint *self, uint64_t units, struct timeout *timeout)
{
    bool ready = sr_producer_begin(core_of(self), units);
    return ready ? 0 : endpoint_wait(self, wait_once, units, timeout);
}

/* Stages what was just written, unless the stream or this handle has ended meanwhile. */
static HOT int stage(Endpoint *self, uint64_t units)
{
    if (endpoint_check(self) || check_stream(self))
        return -1;
    sr_producer_stage(core_of(self), units);
    return 0;
}

/* The bytes of one message. */
struct message {
    PyObject *owner; /* bytes, or a memoryview that keeps the exporter from resizing */
    const char *data;
    struct parcel parcel; /* in place of those two, on a ring of objects */
    uint64_t size, units;
};

static HOT void free_message(PyObject *helper, struct message *message, bool sent)
{
    Py_XDECREF(message->owner);
    if (helper)
        parcel_free(helper, &message->parcel, sent);
}

static PyObject *view_of(PyObject *value)
{
    PyObject *view = plain_view(value);
    return view ? view
                : PyErr_Format(errors[ERROR_SPEC], "expected a bytes-like message, got %R",
                               (PyObject *)Py_TYPE(value));
}

static int point_at(struct message *message, PyObject *view)
{
    Py_buffer buffer;
    if (PyObject_GetBuffer(view, &buffer, PyBUF_FULL_RO))
        return -1;
    bool contiguous = PyBuffer_IsContiguous(&buffer, 'C');
    message->owner = contiguous ? Py_NewRef(view) : PyBytes_FromObject(view);
    message->data = contiguous || !message->owner ? buffer.buf : PyBytes_AsString(message->owner);
    message->size = (uint64_t)buffer.len;
    PyBuffer_Release(&buffer);
    return message->owner ? 0 : -1;
}

static HOT bool is_spilled(Endpoint *self, const struct message *message)
{
    return message->size > core_of(self)->geometry->plan.capacity;
}

/* The message starts as zeros. Free it afterwards, whatever the result. */
static HOT int read_message(Endpoint *self, PyObject *value, struct message *message)
{
    if (self->pickler) {
        if (parcel_pack(self->pickler, value, &message->parcel) || endpoint_check(self))
            return -1;
        message->size = message->parcel.size;
        if (is_spilled(self, message)) {
            message->units = sr_spill_units(core_of(self)->geometry);
            return 0;
        }
    } else if (PyBytes_CheckExact(value)) {
        message->owner = Py_NewRef(value);
        message->data = PyBytes_AsString(value);
        message->size = (uint64_t)Py_SIZE(value);
    } else {
        PyObject *view = view_of(value);
        int failed = !view || point_at(message, view);
        Py_XDECREF(view);
        if (failed || endpoint_check(self))
            return -1;
    }
    return endpoint_status(self,
                           sr_producer_measure(core_of(self), message->size, &message->units));
}

static int stage_spilled(Endpoint *self, const struct message *message)
{
    uint32_t lane = self->core->place.index;
    if (endpoint_status(self, parcel_spill(&message->parcel, self->core->segment, lane)))
        return -1;
    sr_producer_frame(core_of(self), SR_FRAME_SPILLED | message->size);
    if (!stage(self, message->units))
        return 0;
    sr_spill_free(self->core->segment, lane);
    return -1;
}

static HOT int stage_message(Endpoint *self, const struct message *message)
{
    if (is_spilled(self, message))
        return stage_spilled(self, message);
    char *payload = sr_producer_frame(core_of(self), message->size);
    if (self->pickler)
        parcel_write(&message->parcel, sr_region_whole(payload, message->size), true);
    else
        COPYING(message->size, memcpy(payload, message->data, message->size));
    return stage(self, message->units);
}

static HOT int stage_records(Endpoint *self, uint64_t first, uint64_t count)
{
    const struct sr_record *record = self->codecs[SR_REQUEST]->record;
    char *slot = sr_producer_slot(core_of(self));
    COPYING(count * record->size, sr_record_pack(record, slot, self->columns.data, first, count));
    return stage(self, count);
}

static HOT int encode(Endpoint *self, PyObject *value, bool batched)
{
    return codec_encode(self->codecs[SR_REQUEST], value, batched, &self->columns) ||
           endpoint_check(self);
}

static PyObject *put(Endpoint *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put", 1, 1, 2, {KEY_RECORD, KEY_TIMEOUT}};
    PyObject *values[] = {count == 1 ? args[0] : NULL, Py_None};
    struct timeout timeout;
    struct message message = {0};
    if (((count != 1 || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        parse_timeout(values[1], &timeout) || endpoint_enter_within(self, &ROLE, &timeout))
        return NULL;
    PyObject *helper = self->pickler;
    int failed = self->codecs[SR_REQUEST]
                     ? encode(self, values[0], false) || await_room(self, 1, &timeout) ||
                           stage_records(self, 0, 1)
                     : read_message(self, values[0], &message) ||
                           await_room(self, message.units, &timeout) ||
                           stage_message(self, &message);
    if (!failed)
        sr_producer_commit(core_of(self));
    free_message(helper, &message, !failed);
    failed = failed || check_stream(self);
    endpoint_exit(self);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* A commit after this many bytes lets the consumer start while the producer still copies. */
enum { CHUNK_BYTES = 64 << 10 };

static int put_records(Endpoint *self, PyObject *records, struct timeout *timeout, Py_ssize_t *sent)
{
    if (encode(self, records, true))
        return -1;
    struct sr_producer *p = core_of(self);
    uint64_t chunk = 1 + CHUNK_BYTES / sr_max(p->geometry->unit_bytes, 1);
    for (Py_ssize_t total = self->columns.rows; *sent < total;) {
        uint64_t wanted = sr_min((uint64_t)(total - *sent), chunk);
        p->stride = wanted; /* the last commit may have been a scrap, left over at the wrap */
        if (!sr_producer_has_room(p, wanted) && await_room(self, 1, timeout))
            return -1;
        uint64_t run = sr_min(wanted, sr_producer_run(p));
        if (stage_records(self, (uint64_t)*sent, run))
            return -1;
        sr_producer_commit(p);
        *sent += (Py_ssize_t)run;
    }
    return 0;
}

static int send_messages(Endpoint *self, const struct message *messages, Py_ssize_t total,
                         struct timeout *timeout, Py_ssize_t *sent)
{
    struct sr_producer *p = core_of(self);
    while (*sent < total) {
        if (await_room(self, messages[*sent].units, timeout))
            return -1;
        Py_ssize_t next = *sent;
        uint64_t bytes = 0;
        int failed;
        do
            failed = stage_message(self, &messages[next]);
        while (!failed && (bytes += messages[next].size, ++next < total) && bytes < CHUNK_BYTES &&
               messages[next].units <= sr_producer_room(p));
        if (failed) {
            sr_producer_unstage(p);
            return -1;
        }
        sr_producer_commit(p);
        *sent = next;
    }
    return 0;
}

/* Every message is checked before the first goes in. */
static int put_messages(Endpoint *self, PyObject *values, struct timeout *timeout, Py_ssize_t *sent)
{
    PyObject *helper = self->pickler, *list = parcel_list(values);
    if (!list)
        return -1;
    Py_ssize_t total = PyTuple_Size(list), read = 0;
    struct message *messages = PyMem_Calloc((size_t)total + 1, sizeof *messages);
    int failed = messages ? endpoint_check(self) : (PyErr_NoMemory(), -1);
    for (; !failed && read < total; read++)
        failed = read_message(self, PyTuple_GetItem(list, read), &messages[read]);
    failed = failed || send_messages(self, messages, total, timeout, sent);
    while (read--)
        free_message(helper, &messages[read], read < *sent);
    PyMem_Free(messages);
    Py_DECREF(list);
    return failed;
}

static PyObject *put_many(Endpoint *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put_many", 1, 1, 2, {KEY_RECORDS, KEY_TIMEOUT}};
    PyObject *values[] = {NULL, Py_None};
    struct timeout timeout;
    Py_ssize_t sent = 0;
    if (parse_arguments(&SIGNATURE, args, count, names, values) ||
        parse_timeout(values[1], &timeout) || endpoint_enter_within(self, &ROLE, &timeout))
        return NULL;
    int failed = check_stream(self) || (self->codecs[SR_REQUEST] ? put_records : put_messages)(
                                           self, values[0], &timeout, &sent);
    failed = failed || check_stream(self);
    endpoint_exit(self);
    return parcel_count_sent(failed, sent, &timeout);
}

/* As a loan's size: reserve() was given no nbytes. */
#define UNSIZED UINT64_MAX

static PyObject *lend(Loan *loan)
{
    Endpoint *self = loan->endpoint;
    struct sr_producer *p = core_of(self);
    Codec *codec = self->codecs[SR_REQUEST];
    if ((loan->size == UNSIZED) != (codec != NULL))
        return PyErr_Format(PyExc_TypeError,
                            "reserve() takes nbytes on a bytes ring, and only there");
    loan->units = 1;
    if ((!codec && endpoint_status(self, sr_producer_measure(p, loan->size, &loan->units))) ||
        await_room(self, loan->units, &loan->timeout) || check_stream(self))
        return NULL;
    return codec ? codec_lend(codec, sr_producer_slot(p), true)
                 : segment_bytes(self->segment, sr_producer_frame(p, loan->size), loan->size, true);
}

static int end_loan(Loan *loan, bool clean)
{
    if (!clean)
        return 0;
    if (stage(loan->endpoint, loan->units))
        return -1;
    sr_producer_commit(core_of(loan->endpoint));
    return check_stream(loan->endpoint);
}

static PyObject *reserve(Endpoint *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"reserve", 0, 1, 2, {KEY_NBYTES, KEY_TIMEOUT}};
    static const struct loan_terms TERMS = {&ROLE, lend, end_loan};
    PyObject *values[] = {Py_None, Py_None};
    Py_ssize_t size = -1;
    if (parse_arguments(&SIGNATURE, args, count, names, values) ||
        (values[0] != Py_None && parse_size(values[0], "nbytes", 0, &size)))
        return NULL;
    Loan *loan = loan_new(self, &TERMS, values[1]);
    if (loan)
        loan->size = size < 0 ? UNSIZED : (uint64_t)size;
    return (PyObject *)loan;
}

static PyObject *cancel(Endpoint *self, PyObject *Py_UNUSED(ignored))
{
    if (!self->loan || self->forks != sr_os_forks)
        return PyErr_Format(errors[self->closed ? ERROR_CLOSED : ERROR_MISUSE],
                            "cancel() belongs inside a reserve() block of an open producer");
    ((Loan *)self->loan)->cancelled = true;
    return Py_NewRef(Py_None);
}

static PyObject *seat(Endpoint *self, PyObject *Py_UNUSED(ignored))
{
    return endpoint_seat(self, &ROLE);
}

static PyMethodDef methods[] = {
    {"put", METHOD(put), FAST_KEYWORDS,
     "put($self, record, *, timeout=None)\n--\n\nCheck one record and copy it into the ring."},
    {"put_many", METHOD(put_many), FAST_KEYWORDS,
     "put_many($self, records, *, timeout=None)\n--\n\n"
     "Send records along a leading axis, or a list. Return how many went in."},
    {"reserve", METHOD(reserve), FAST_KEYWORDS,
     "reserve($self, nbytes=None, *, timeout=None)\n--\n\n"
     "Lend the next slot to a with block, and publish it when the block ends."},
    {"cancel", METHOD(cancel), METH_NOARGS,
     "cancel($self)\n--\n\nInside reserve(): publish nothing when the block ends."},
    {"_seat", METHOD(seat), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};

PyType_Spec producer_spec = {"shm_ring._core.Producer", sizeof(Endpoint), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
