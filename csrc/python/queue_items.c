/* A Queue's put, put_many, get and get_many. */
#include "queue.h"

static HOT int send_parcel(Queue *self, const struct parcel *parcel, struct timeout *timeout)
{
    for (;;) {
        Holding *holding = queue_holding(self);
        if (!holding)
            return -1;
        struct sr_region region;
        int status = sr_queue_reserve(holding->core, parcel->size, &region);
        if (!status) {
            parcel_write(parcel, region, false);
            if (sr_queue_commit(holding->core))
                return 0;
        } else if (status != SHM_RING_TIMEOUT) {
            raise_status(status, ERROR_FULL);
            return -1;
        }
        if (queue_await(self, SR_QUEUE_ROOM, timeout))
            return -1;
    }
}

void holding_put_back(Holding *self)
{
    PyObject *type, *error, *traceback, *undelivered = holding_undelivered(self);
    PyErr_Fetch(&type, &error, &traceback);
    for (Py_ssize_t i = 0; i < Py_SIZE(undelivered) && self->core->segment.fd >= 0; i++) {
        struct parcel parcel = {.pieces = PyList_GetItem(undelivered, i)};
        struct sr_region region;
        if (parcel_measure(&parcel) || sr_queue_reserve(self->core, parcel.size, &region))
            continue;
        parcel_write(&parcel, region, false);
        if (sr_queue_commit(self->core))
            sr_queue_task_done(self->core); /* it was counted when it was first put */
    }
    PyList_SetSlice(undelivered, 0, Py_SIZE(undelivered), NULL);
    PyErr_Restore(type, error, traceback);
}

PyObject *queue_put(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put", 1, 3, 3, {KEY_OBJ, KEY_BLOCK, KEY_TIMEOUT}};
    PyObject *values[] = {count == 1 ? args[0] : NULL, Py_True, Py_None};
    struct timeout timeout;
    struct parcel parcel;
    if (((count != 1 || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        !queue_holding(self) || parse_blocking(values[1], values[2], &timeout))
        return NULL;
    /* A put that is polled would else pickle each time, for nothing. */
    if (sr_queue_is_full(self->holding->core) && queue_await(self, SR_QUEUE_ROOM, &timeout))
        return NULL;
    PyObject *helper = self->holding->helper;
    int failed =
        parcel_pack(helper, values[0], UINT64_MAX, &parcel) || send_parcel(self, &parcel, &timeout);
    parcel_free(helper, &parcel, !failed);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Every item is pickled before the first goes in. */
PyObject *queue_put_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put_many", 1, 1, 2, {KEY_ITEMS, KEY_TIMEOUT}};
    PyObject *values[] = {NULL, Py_None}, *items;
    struct timeout timeout;
    if (parse_arguments(&SIGNATURE, args, count, names, values) || !queue_holding(self) ||
        parse_blocking(Py_True, values[1], &timeout) || !(items = parcel_list(values[0])))
        return NULL;
    PyObject *helper = self->holding->helper;
    Py_ssize_t total = PyTuple_Size(items), packed = 0, sent = 0;
    struct parcel *parcels = PyMem_Calloc((size_t)total + 1, sizeof *parcels);
    int failed = parcels ? 0 : (PyErr_NoMemory(), -1);
    for (; !failed && packed < total; packed++)
        failed = parcel_pack(helper, PyTuple_GetItem(items, packed), UINT64_MAX, &parcels[packed]);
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

/* Takes the pieces of the next item. Returns NULL with no exception if there is
 * none; and with no `timeout`, also for one that another getter is copying. */
static HOT PyObject *take(Queue *self, struct timeout *timeout)
{
    for (Holding *holding; (holding = queue_holding(self));) {
        struct sr_queue *q = holding->core;
        PyObject *undelivered = holding_undelivered(holding);
        if (Py_SIZE(undelivered)) {
            PyObject *pieces = Py_NewRef(PyList_GetItem(undelivered, 0));
            PyList_SetSlice(undelivered, 0, 1, NULL);
            return pieces;
        }
        /* Two items in a row mark a stream, which is worth pacing; a request and its reply do not.
         */
        if (timeout && q->getter.streak > 1 && sr_queue_has_caught_up(q))
            sr_endpoint_pace(&holding->pacer);
        struct sr_queue_item item;
        int status = sr_queue_peek(q, &item);
        if (status)
            return status == SHM_RING_TIMEOUT ? NULL : raise_status(status, ERROR_EMPTY);
        if (sr_queue_is_contested(q, &item) && !(timeout && is_past(timeout))) {
            if (!timeout || stand_back())
                return NULL;
            continue;
        }
        PyObject *pieces = parcel_read(item.region, false);
        if (!pieces || sr_queue_take(q, &item))
            return pieces;
        Py_DECREF(pieces);
    }
    return NULL;
}

static HOT PyObject *await_pieces(Queue *self, struct timeout *timeout)
{
    PyObject *pieces;
    while (!(pieces = take(self, timeout)) && !PyErr_Occurred() &&
           !queue_await(self, SR_QUEUE_ITEM, timeout)) {
    }
    return pieces;
}

PyObject *queue_get(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"get", 0, 2, 2, {KEY_BLOCK, KEY_TIMEOUT}};
    PyObject *values[] = {Py_True, Py_None}, *pieces;
    struct timeout timeout;
    if (((count || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        parse_blocking(values[0], values[1], &timeout) || !(pieces = await_pieces(self, &timeout)))
        return NULL;
    Holding *holding = self->holding;
    PyObject *object = parcel_unpack(holding->helper, pieces);
    if (!object && parcel_interrupted(holding->helper))
        PyList_Insert(holding_undelivered(holding), 0, pieces);
    parcel_settle(holding->helper);
    Py_DECREF(pieces);
    return object;
}

/* Unpacks items into `objects`, with their pieces in `taken`, and steals the first pieces. An item
 * that cannot be unpickled ends the list, and is kept for the next call unless it is the first.
 * After any other exception all are kept. */
static int gather(Queue *self, PyObject *pieces, Py_ssize_t most, PyObject *taken,
                  PyObject *objects)
{
    Holding *holding = self->holding;
    for (;;) {
        PyObject *object =
            PyList_Append(taken, pieces) ? NULL : parcel_unpack(holding->helper, pieces);
        bool failed = !object || PyList_Append(objects, object);
        bool spoilt = !object && !parcel_interrupted(holding->helper);
        if (spoilt && Py_SIZE(objects)) {
            PyErr_Clear();
            PyList_Insert(holding_undelivered(holding), 0, pieces);
        } else if (failed && !spoilt) {
            PyList_SetSlice(holding_undelivered(holding), 0, 0, taken);
        }
        Py_XDECREF(object);
        Py_DECREF(pieces);
        if (failed || Py_SIZE(objects) == most)
            return PyErr_Occurred() ? -1 : 0;
        if (!(pieces = take(self, NULL))) {
            PyErr_Clear(); /* nothing was taken, and the next call meets it again */
            return 0;
        }
    }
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
    PyObject *taken = PyList_New(0), *objects = taken ? PyList_New(0) : NULL;
    PyObject *first = objects ? await_pieces(self, &timeout) : NULL;
    if (!first || gather(self, first, most, taken, objects))
        Py_CLEAR(objects);
    if (first)
        parcel_settle(self->holding->helper);
    Py_XDECREF(taken);
    return objects;
}
