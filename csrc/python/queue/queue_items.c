/* A Queue's put, put_many, get and get_many. */
#include "queue.h"

#include "claims.h"

static HOT int send_parcel(Queue *self, const struct parcel *parcel, struct timeout *timeout)
{
    for (;;) {
        Attachment *attachment = queue_attachment(self);
        if (!attachment)
            return -1;
        struct sr_region region;
        int status = sr_queue_reserve(attachment->core, parcel->size, &region);
        if (!status) {
            parcel_write(parcel, region, false);
            if (sr_queue_commit(attachment->core))
                return 0;
        } else if (status != SHM_RING_TIMEOUT) {
            raise_status(status, ERROR_FULL);
            return -1;
        }
        if (queue_await(self, SR_QUEUE_ROOM, timeout))
            return -1;
    }
}

PyObject *queue_put(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put", 1, 3, 3, {KEY_OBJ, KEY_BLOCK, KEY_TIMEOUT}};
    PyObject *values[] = {count == 1 ? args[0] : NULL, Py_True, Py_None};
    struct timeout timeout;
    struct parcel parcel;
    if (((count != 1 || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        !queue_attachment(self) || parse_blocking(values[1], values[2], &timeout))
        return NULL;
    /* A put that is polled would else pickle each time, for nothing. */
    if (sr_queue_is_full(self->attachment->core) && queue_await(self, SR_QUEUE_ROOM, &timeout))
        return NULL;
    PyObject *helper = self->attachment->helper;
    int failed = parcel_pack(helper, values[0], &parcel) || send_parcel(self, &parcel, &timeout);
    parcel_free(helper, &parcel, !failed);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Every item is pickled before the first goes in. */
PyObject *queue_put_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put_many", 1, 1, 2, {KEY_ITEMS, KEY_TIMEOUT}};
    PyObject *values[] = {NULL, Py_None}, *items;
    struct timeout timeout;
    if (parse_arguments(&SIGNATURE, args, count, names, values) || !queue_attachment(self) ||
        parse_blocking(Py_True, values[1], &timeout) || !(items = parcel_list(values[0])))
        return NULL;
    PyObject *helper = self->attachment->helper;
    Py_ssize_t total = PyTuple_Size(items), packed = 0, sent = 0;
    struct parcel *parcels = PyMem_Calloc((size_t)total + 1, sizeof *parcels);
    int failed = parcels ? 0 : (PyErr_NoMemory(), -1);
    for (; !failed && packed < total; packed++)
        failed = parcel_pack(helper, PyTuple_GetItem(items, packed), &parcels[packed]);
    while (!failed && sent < total && !(failed = send_parcel(self, &parcels[sent], &timeout)))
        sent++;
    while (packed--)
        parcel_free(helper, &parcels[packed], packed < sent);
    PyMem_Free(parcels);
    Py_DECREF(items);
    return parcel_count_sent(failed, sent, &timeout);
}

static bool is_past(struct timeout *timeout)
{
    if (!timeout->deadline)
        timeout->deadline = sr_deadline(timeout->seconds);
    return sr_os_now() >= timeout->deadline;
}

static int stand_back(void)
{
    Py_BEGIN_ALLOW_THREADS
    sr_os_nap(100 * SR_US);
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals();
}

static PyObject *allocate_tensors(Attachment *attachment, struct sr_region region)
{
    PyObject *sizes = parcel_tensor_sizes(region);
    PyObject *tensors =
        sizes ? PyObject_CallMethodObjArgs(attachment->helper, members[ALLOCATE], sizes, NULL)
              : NULL;
    Py_XDECREF(sizes);
    return tensors;
}

/* One who wants to know which item it took, and who may have to claim it first. */
struct taker {
    Claims *claims;
    uint32_t worker;
    unsigned long long ticket, size;
};

static HOT bool commit_take(struct sr_queue *q, const struct sr_queue_item *item,
                            struct taker *taker)
{
    if (taker) {
        taker->ticket = item->ticket;
        taker->size = item->region.size;
    }
    if (!taker || !taker->claims)
        return sr_queue_take(q, item);
    bool won = claims_claim(taker->claims, item->ticket, taker->worker);
    sr_queue_take(q, item);
    return won;
}

/* Takes the next item, in a form of `undelivered`. Returns NULL with no exception if there is
 * none; and with no `timeout`, also for one that another getter is copying. With no place for
 * `tensors`, it runs no Python code. */
static HOT PyObject *take(Queue *self, struct timeout *timeout, PyObject **tensors,
                          struct taker *taker)
{
    for (Attachment *attachment; (attachment = queue_attachment(self));) {
        struct sr_queue *q = attachment->core;
        PyObject *undelivered = pop_undelivered(attachment);
        if (undelivered)
            return undelivered;
        /* Two items in a row mark a stream, which is worth pacing; a request and its reply do not.
         */
        if (timeout && q->getter.streak > 1 && sr_queue_has_caught_up(q))
            sr_endpoint_pace(&attachment->pacer);
        struct sr_queue_item item;
        int status = sr_queue_peek(q, &item);
        if (status)
            return status == SHM_RING_TIMEOUT ? NULL : raise_status(status, ERROR_EMPTY);
        if (sr_queue_is_contested(q, &item) && !(timeout && is_past(timeout))) {
            if (!timeout || stand_back())
                return NULL;
            continue;
        }
        if (item.region.size >= LONG_COPY_BYTES && tensors && !*tensors) {
            *tensors = allocate_tensors(attachment, item.region);
            if (PyErr_Occurred())
                return NULL;
            if (*tensors)
                continue; /* Python code has run */
        }
        PyObject *pieces = parcel_read(item.region, tensors ? *tensors : NULL, false);
        if (!pieces || commit_take(q, &item, taker))
            return pieces;
        Py_DECREF(pieces);
    }
    return NULL;
}

static HOT PyObject *await_item(Queue *self, struct timeout *timeout, struct taker *taker)
{
    PyObject *item, *tensors = NULL;
    while (!(item = take(self, timeout, &tensors, taker)) && !PyErr_Occurred() &&
           !queue_await(self, SR_QUEUE_ITEM, timeout)) {
    }
    Py_XDECREF(tensors);
    return item;
}

/* Returns the object of an item, which it steals. If it cannot be unpickled it is `spoilt`, and is
 * dropped unless `keep_spoilt`. After any other exception it is kept for the next call. */
static HOT PyObject *unpack(Attachment *attachment, struct unpacker *unpacker, PyObject *item,
                            bool keep_spoilt, bool *spoilt)
{
    PyObject *object = PyTuple_CheckExact(item) ? Py_NewRef(PyTuple_GetItem(item, 0))
                                                : parcel_unpack(unpacker, item);
    *spoilt = !object && !unpacker_was_interrupted(unpacker);
    if (!object && (keep_spoilt || !*spoilt))
        PyList_Append(attachment_undelivered(attachment), item);
    Py_DECREF(item);
    return object;
}

static void keep_object(Attachment *attachment, PyObject *object)
{
    PyObject *item = PyTuple_Pack(1, object);
    if (item)
        PyList_Append(attachment_undelivered(attachment), item);
    Py_XDECREF(item);
}

/* Python runs a signal handler that is due as soon as a call returns, and drops the result if it
 * raises. So a get runs the handlers itself, as its last step. One of them may close the queue, and
 * therefore the get counts as a user until it has handed its item over or kept it. */
PyObject *queue_get(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"get", 0, 2, 2, {KEY_BLOCK, KEY_TIMEOUT}};
    PyObject *values[] = {Py_True, Py_None}, *item;
    struct timeout timeout;
    if (((count || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        parse_blocking(values[0], values[1], &timeout) ||
        !(item = await_item(self, &timeout, NULL)))
        return NULL;
    Attachment *attachment = self->attachment;
    struct unpacker unpacker = {.helper = attachment->helper};
    bool spoilt;
    attachment->users++;
    PyObject *object = unpack(attachment, &unpacker, item, false, &spoilt);
    unpacker_finish(&unpacker, !object && !spoilt);
    if (object && PyErr_CheckSignals()) {
        keep_object(attachment, object);
        Py_CLEAR(object);
    }
    attachment_drop_user(attachment);
    return object;
}

/* Unpacks `item` and those after it into `objects`. One that cannot be unpickled ends the list, and
 * is kept for the next call unless it is the first. */
static int gather(Queue *self, PyObject *item, Py_ssize_t most, PyObject *objects)
{
    struct unpacker unpacker = {.helper = self->attachment->helper};
    bool failed, spoilt;
    do {
        PyObject *object = unpack(self->attachment, &unpacker, item, Py_SIZE(objects), &spoilt);
        failed = !object || PyList_Append(objects, object);
        unpacker_finish(&unpacker, failed && (!spoilt || Py_SIZE(objects)));
        Py_XDECREF(object);
    } while (!failed && Py_SIZE(objects) < most && (item = take(self, NULL, NULL, NULL)));
    if (failed && !(spoilt && Py_SIZE(objects)))
        return -1;
    PyErr_Clear(); /* the next call meets it again */
    return 0;
}

PyObject *queue_get_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"get_many", 1, 1, 2, {KEY_COUNT, KEY_TIMEOUT}};
    PyObject *values[] = {NULL, Py_None};
    struct timeout timeout;
    Py_ssize_t most;
    if (parse_arguments(&SIGNATURE, args, count, names, values) ||
        parse_size(values[0], "count", 1, &most) || parse_blocking(Py_True, values[1], &timeout))
        return NULL;
    PyObject *objects = PyList_New(0), *first = objects ? await_item(self, &timeout, NULL) : NULL;
    if (!first) {
        Py_XDECREF(objects);
        return NULL;
    }
    Attachment *attachment = self->attachment;
    attachment->users++;
    if (gather(self, first, most, objects) || PyErr_CheckSignals()) {
        for (Py_ssize_t left = Py_SIZE(objects); left--;)
            keep_object(attachment, PyList_GetItem(objects, left));
        Py_CLEAR(objects);
    }
    attachment_drop_user(attachment);
    return objects;
}

/* What follows is for pools, which must know whose task an item is even if it cannot be unpickled.
 * Their queues have no bound, and no signal handler's exception is to be survived. */

PyObject *queue_put_wrapped(Queue *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected a value and a function");
    if (!queue_attachment(self))
        return NULL;
    PyObject *helper = self->attachment->helper, *result = NULL;
    struct timeout timeout = {.seconds = -1};
    struct parcel parcel;
    if (!parcel_pack_wrapped(helper, args[0], args[1], &parcel))
        result = Py_BuildValue("KO", (unsigned long long)parcel.size,
                               parcel.references ? parcel.references : Py_None);
    if (result && send_parcel(self, &parcel, &timeout))
        Py_CLEAR(result);
    parcel_free(helper, &parcel, result);
    return result;
}

PyObject *queue_take_packed(Queue *self, PyObject *const *args, Py_ssize_t count)
{
    struct timeout timeout;
    struct taker taker = {0};
    if (count != 1 && (count != 3 || !Py_IS_TYPE(args[1], claims_type)))
        return PyErr_Format(PyExc_TypeError, "expected a timeout, and maybe Claims and a worker");
    taker.claims = count == 3 ? (Claims *)args[1] : NULL;
    if (parse_blocking(Py_True, args[0], &timeout) ||
        (taker.claims && parse_index(args[2], taker.claims->workers, &taker.worker)))
        return NULL;
    PyObject *pieces = await_item(self, &timeout, &taker);
    if (pieces)
        return Py_BuildValue("KKN", taker.ticket, taker.size, pieces);
    if (!PyErr_ExceptionMatches(errors[ERROR_EMPTY]))
        return NULL;
    PyErr_Clear();
    return Py_NewRef(Py_None);
}

PyObject *queue_unpack(Queue *self, PyObject *pieces)
{
    if (!queue_bound_attachment(self))
        return NULL;
    struct unpacker unpacker = {.helper = self->attachment->helper};
    PyObject *object = parcel_unpack(&unpacker, pieces);
    unpacker_finish(&unpacker, false);
    return object;
}
