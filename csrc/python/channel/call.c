#include "call.h"

#include "../../channel/overflow.h"
#include "../endpoint/turns.h"
#include "objects.h"

static int failure(const struct visit *visit, int status)
{
    return endpoint_status(&visit->seat->endpoint, status);
}

static bool is_timeout(PyObject *name)
{
    return PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "timeout");
}

static PyObject *single_request(PyObject *args, PyObject *keywords)
{
    static const struct signature SIGNATURE = {"client", 1, 1, 2, {KEY_REQUEST, KEY_TIMEOUT}};
    Py_ssize_t given = PyTuple_Size(args), position = 0;
    PyObject *first = given ? PyTuple_GetItem(args, 0) : NULL, *name, *value;
    PyObject *values[] = {first, Py_None};
    while (keywords && PyDict_Next(keywords, &position, &name, &value))
        if (parse_keyword(&SIGNATURE, name, value, given ? 1 : 0, values))
            return NULL;
    if (given != 1 && parse_arguments(&SIGNATURE, &first, given, NULL, values))
        return NULL;
    return Py_NewRef(values[0]);
}

static PyObject *wrong_arguments(Codec *codec, PyObject *args, PyObject *keywords)
{
    PyObject *slice = PyTuple_GetSlice(codec->nodes->keys, codec->positional, PY_SSIZE_T_MAX);
    PyObject *expected = slice ? PySequence_List(slice) : NULL, *name;
    PyObject *got = expected ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0; got && keywords && PyDict_Next(keywords, &at, &name, NULL);)
        if (!is_timeout(name) && PyList_Append(got, name))
            Py_CLEAR(got);
    if (got)
        PyErr_Format(PyExc_TypeError,
                     "expected %zd positional arguments and the keywords %R, as in the example's "
                     "Args; got %zd and %R",
                     codec->positional, expected, PyTuple_Size(args), got);
    Py_XDECREF(slice);
    Py_XDECREF(expected);
    Py_XDECREF(got);
    return NULL;
}

PyObject *request_of(Codec *codec, PyObject *args, PyObject *keywords)
{
    if (codec->positional < 0)
        return single_request(args, keywords);
    Py_ssize_t count = codec->nodes->children, named = keywords ? PyDict_Size(keywords) : 0;
    named -= named && PyDict_GetItemString(keywords, "timeout");
    if (PyTuple_Size(args) != codec->positional || named != count - codec->positional)
        return wrong_arguments(codec, args, keywords);
    PyObject *request = PyDict_New();
    for (Py_ssize_t i = 0; request && i < count; i++) {
        PyObject *key = PyTuple_GetItem(codec->nodes->keys, i);
        PyObject *value =
            i < codec->positional ? PyTuple_GetItem(args, i) : PyDict_GetItem(keywords, key);
        if (!value)
            wrong_arguments(codec, args, keywords);
        if (!value || PyDict_SetItem(request, key, value))
            Py_CLEAR(request);
    }
    return request;
}

static bool is_over(const struct visit *visit, const struct sr_call *call, enum awaited awaited)
{
    const struct sr_client *c = visit->core;
    switch (awaited) {
    case REPLY:
        return call->state == SR_CALL_ENDED || sr_call_is_answered(c, call);
    case CAUGHT_UP:
        return !sr_client_is_behind(c);
    case EMPTY_QUEUE:
        return !c->backlog.first;
    default:
        return !sr_client_has_unanswered(c, visit->client ? &visit->client->sharer : NULL);
    }
}

int call_poll_channel(struct sr_client *c)
{
    struct sr_waiter waiter;
    sr_waiter_begin(&waiter, c, NULL);
    int status = sr_waiter_aim(&waiter);
    if (!status)
        status = sr_waiter_wait(&waiter, 0);
    sr_waiter_end(&waiter);
    sr_client_publish(c);
    return status == SHM_RING_TIMEOUT ? SHM_RING_OK : status;
}

/* The scheduler knows a call by a capsule, which has this name for as long as the wait lasts. */
static const char AWAITED[] = "awaited call";

bool call_is_still_awaited(const struct sr_client *c, PyObject *capsule)
{
    if (PyCapsule_GetName(capsule) != AWAITED)
        return false;
    const struct sr_call *call = PyCapsule_GetPointer(capsule, AWAITED);
    const Client *client = PyCapsule_GetContext(capsule);
    return !client->closed && call->state != SR_CALL_ENDED && !sr_call_is_answered(c, call);
}

static int await_reply(struct visit *visit, const struct sr_call *call)
{
    PyObject *capsule = PyCapsule_New((void *)call, AWAITED, NULL);
    if (!capsule)
        return -1;
    PyCapsule_SetContext(capsule, visit->client);
    int failed = turn_await_reply((PyObject *)visit->seat, capsule, visit->timeout.deadline);
    PyCapsule_SetName(capsule, NULL);
    Py_DECREF(capsule);
    return failed;
}

/* Lets other greenlets run until the wait is over, or its time is up. */
static int wait_in_turns(struct visit *visit, const struct sr_call *call, enum awaited awaited)
{
    struct turn turn = {0};
    int64_t deadline = visit->timeout.deadline;
    while (sr_os_now() < deadline) {
        Endpoint *seat = &visit->seat->endpoint;
        int failed = call
                         ? await_reply(visit, call)
                         : turn_pass(&turn, (PyObject *)seat->segment, &seat->core->bell, deadline);
        if (failed || (!is_ours(visit) && visit_check(visit)))
            return -1;
        if (is_over(visit, call, awaited))
            break;
        if (visit_check(visit))
            return -1;
        int status = call_poll_channel(visit->core);
        if (is_over(visit, call, awaited))
            break;
        if (status)
            return failure(visit, status);
    }
    return 0;
}

/* What has come is delivered even if the client has been closed since: close() waited for it. */
int call_wait(struct visit *visit, const struct sr_call *call, enum awaited awaited)
{
    struct timeout *timeout = &visit->timeout;
    struct sr_waiter waiter;
    int status = SHM_RING_OK;
    if (is_over(visit, call, awaited))
        return 0;
    if (!timeout->deadline)
        timeout->deadline = sr_deadline(timeout->seconds);
    if (waits_in_turns(timeout)) {
        if (wait_in_turns(visit, call, awaited))
            return -1;
        if (is_over(visit, call, awaited))
            return 0;
    }
    sr_waiter_begin(&waiter, visit->core, call);
    while (status <= SHM_RING_OK) {
        if (PyErr_CheckSignals() || (!is_ours(visit) && visit_check(visit)))
            return -1;
        if ((status = sr_waiter_aim(&waiter)) || is_over(visit, call, awaited))
            break;
        if (visit_check(visit))
            return -1;
        /* A poll cannot block, and retaking the GIL beside a busy thread costs milliseconds. */
        PyThreadState *thread = timeout->seconds == 0 ? NULL : PyEval_SaveThread();
        status = sr_waiter_wait(&waiter, timeout->deadline);
        if (thread)
            PyEval_RestoreThread(thread);
        if (!status && is_over(visit, call, awaited))
            break;
    }
    sr_waiter_end(&waiter);
    if (!status)
        return 0;
    if (status == SHM_RING_TIMEOUT)
        status = sr_waiter_give_up(&waiter);
    return visit_check(visit) || failure(visit, status) ? -1 : 0;
}

int call_wait_for_all(struct visit *visit)
{
    if (!call_wait(visit, NULL, ALL_REPLIES))
        return 0;
    static const enum error ENDINGS[] = {ERROR_TIMEOUT, ERROR_CLOSED, ERROR_PEER_DIED,
                                         ERROR_SEGMENT};
    for (size_t i = 0; i < sizeof ENDINGS / sizeof *ENDINGS; i++)
        if (PyErr_ExceptionMatches(errors[ENDINGS[i]])) {
            PyErr_Clear();
            return 0;
        }
    return -1;
}

static int encode(struct visit *visit, Codec *codec, PyObject *value, struct columns *columns,
                  struct sr_request_head *head, uint64_t *size)
{
    uint32_t most = visit->core->geometry->plan.rows;
    if (codec_takes_nothing(codec)) {
        head->rows = 1;
        return 0;
    }
    if (codec_encode(codec, value, most, columns) || visit_check(visit))
        return -1;
    if (most && columns->rows > most) {
        PyErr_Format(errors[ERROR_SPEC], "expected at most rows=%u rows, got %zd", most,
                     (Py_ssize_t)columns->rows);
        return -1;
    }
    struct sr_extent extent = {most ? (uint32_t)columns->rows : 1,
                               codec->record->arrays ? (uint32_t)columns->length : 0};
    *size = sr_payload_measure(codec->record, extent, columns->data, &head->length);
    head->rows = extent.rows;
    head->length = codec->record->arrays ? extent.length : head->length;
    return 0;
}

/* An event loop that sent all of its calls at once would then stand idle until their replies. In
 * two halves, its tasks work on one while the model runs on the other. */
static bool is_half_a_burst(const struct sr_client *c)
{
    enum { LEAST_HALF = 32 };
    return c->staged >= LEAST_HALF && c->staged == (c->calls + 1) / 2;
}

/* The client keeps a copy of all its params, for when it is pickled or its process forks. */
static int remember_params(struct visit *visit, const struct sr_call *call)
{
    const struct sr_client *c = visit->core;
    uint32_t rows = (uint32_t)sr_max(c->flags.params_rows, call->head.rows);
    uint64_t size = rows * c->geometry->records[SR_PARAMS].size;
    PyObject *params = PyBytes_FromStringAndSize(call->request, (Py_ssize_t)size);
    if (!params)
        return -1;
    Py_XDECREF(visit->client->params);
    visit->client->params = params;
    visit->client->params_rows = rows;
    return 0;
}

/* With state or params, the one slot may still hold a request that was given up on. */
static int await_turn(struct visit *visit, const struct sr_request_head *head,
                      enum delivery delivery)
{
    if (failure(visit, sr_client_check(visit->core, head)))
        return -1;
    if (delivery == STAGED || !visit->core->geometry->stateful)
        return 0;
    return call_wait(visit, NULL, CAUGHT_UP) || visit_check_open(visit) ? -1 : 0;
}

/* The request is a value with its codec, or a parcel, or nothing. */
static int fill(struct visit *visit, struct sr_call *call, struct sr_request_head head,
                Codec *codec, PyObject *value, struct columns *columns, const struct parcel *parcel,
                enum delivery delivery, make_way_function make_way)
{
    uint64_t size = parcel ? SR_OBJECT_HEAD + parcel->size : 0;
    head.rows = visit->core->geometry->max_rows;
    if ((codec && encode(visit, codec, value, columns, &head, &size)) || visit_check_open(visit) ||
        (visit->seat->current && make_way(visit->seat->current)) ||
        await_turn(visit, &head, delivery) ||
        failure(visit, sr_call_begin(visit->core, call, head, size)))
        return -1;
    if (parcel)
        object_write(parcel, call->request);
    if (codec)
        COPYING(size, sr_payload_pack(codec->record, call->request,
                                      (struct sr_extent){head.rows, head.length}, columns->data, 0,
                                      head.length));
    if (visit_check_open(visit) ||
        (head.operation == SR_SET_PARAMS && remember_params(visit, call)))
        return -1;
    call->sharer = &visit->client->sharer;
    call->blocking = delivery == BLOCKING;
    if (parcel && parcel->references && PyList_Size(parcel->references))
        call->held = Py_NewRef(parcel->references);
    sr_call_send(visit->core, call);
    if ((delivery != STAGED && delivery != IN_TURN) || is_half_a_burst(visit->core))
        sr_client_publish(visit->core);
    else
        sr_client_publish_later(visit->core);
    return 0;
}

static int send_object(struct visit *visit, struct sr_call *call, struct sr_request_head head,
                       PyObject *value, enum delivery delivery, make_way_function make_way)
{
    struct parcel parcel;
    int failed = object_pack(value, &parcel) || visit_check(visit) ||
                 fill(visit, call, head, NULL, NULL, NULL, &parcel, delivery, make_way);
    object_free(&parcel, !failed);
    return failed || (!is_ours(visit) && visit_check(visit)) ? -1 : 0;
}

/* Each call has columns of its own, since converting a value can let another thread in. */
int call_send(struct visit *visit, struct sr_call *call, struct sr_request_head head,
              PyObject *value, enum delivery delivery, make_way_function make_way)
{
    enum { FEW = 8 };
    char *data[FEW];
    PyObject *owners[FEW] = {0};
    union scalar scalars[FEW];
    uint32_t side = head.operation == SR_CALL ? sr_request_side(head.method) : SR_PARAMS;
    Codec *codec =
        head.operation == SR_GET_STATE ? NULL : endpoint_codec(&visit->seat->endpoint, side);
    if (codec && codec->record->is_object)
        return send_object(visit, call, head, value, delivery, make_way);
    uint32_t count = codec ? codec->record->count : 0;
    struct columns columns = {.count = count, .data = data, .owners = owners, .scalars = scalars};
    if (count > FEW)
        columns = (struct columns){0};
    int failed = (count > FEW && columns_init(&columns, count)) ||
                 fill(visit, call, head, codec, value, &columns, NULL, delivery, make_way);
    (count > FEW ? columns_free : columns_release)(&columns);
    return failed || (!is_ours(visit) && visit_check(visit)) ? -1 : 0;
}

/* With rows=, a reply has its request's rows. A call with no arguments has none to give it. */
static bool has_leading_axis(const struct visit *visit, const struct sr_request_head *head)
{
    Codec *request = endpoint_codec(&visit->seat->endpoint, sr_request_side(head->method));
    return visit->core->geometry->plan.rows && !codec_takes_nothing(request);
}

PyObject *call_collect(struct visit *visit, struct sr_call *call, int64_t *version)
{
    struct sr_client *c = visit->core;
    const char *payload;
    if (failure(visit, sr_call_collect(c, call, &payload)))
        return NULL;
    *version = c->version;
    if (call->head.operation == SR_SET_PARAMS)
        return Py_NewRef(Py_None);
    Codec *codec = (Codec *)Py_NewRef(
        (PyObject *)endpoint_codec(&visit->seat->endpoint, sr_reply_side(&call->head)));
    struct sr_extent extent = {call->head.rows, call->head.length};
    bool batched = has_leading_axis(visit, &call->head);
    call->readers++;
    PyObject *reply = codec->record->is_object
                          ? object_read_reply(payload, call->object_bytes)
                          : codec_decode_payload(codec, payload, extent, batched);
    call->readers--;
    Py_DECREF((PyObject *)codec);
    /* A handler that raised just after the return would lose, unseen, a reply that has advanced the
     * state. So those that are due run here, after the copy, which is what takes time. */
    if (reply && is_ours(visit) && c->geometry->stateful && PyErr_CheckSignals())
        Py_CLEAR(reply);
    if (reply && !is_ours(visit) && visit_check(visit))
        Py_CLEAR(reply);
    call->reply_lost = !reply;
    return reply;
}

void call_end(struct visit *visit, struct sr_call *call)
{
    if (is_ours(visit))
        sr_call_end(visit->core, call, false);
    else
        sr_call_forget(call);
    if (call->held)
        object_release_request(call, visit->forks != sr_os_forks);
}
