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

PyObject *queue_put(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"put", 1, 3, 3, {KEY_OBJ, KEY_BLOCK, KEY_TIMEOUT}};
    PyObject *values[] = {count == 1 ? args[0] : NULL, Py_True, Py_None};
    struct timeout timeout;
    struct parcel parcel;
    if (((count != 1 || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        !queue_holding(self) || parse_blocking(values[1], values[2], &timeout))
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

/* Takes the next item, as an entry of `undelivered`. Returns NULL with no exception if there is
 * none; and with no `timeout`, also for one that another getter is copying. */
static HOT PyObject *take(Queue *self, struct timeout *timeout)
{
    for (Holding *holding; (holding = queue_holding(self));) {
        struct sr_queue *q = holding->core;
        PyObject *undelivered = holding_undelivered(holding);
        if (Py_SIZE(undelivered)) {
            PyObject *entry = Py_NewRef(PyList_GetItem(undelivered, 0));
            PyList_SetSlice(undelivered, 0, 1, NULL);
            return entry;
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

static HOT PyObject *await_entry(Queue *self, struct timeout *timeout)
{
    PyObject *entry;
    while (!(entry = take(self, timeout)) && !PyErr_Occurred() &&
           !queue_await(self, SR_QUEUE_ITEM, timeout)) {
    }
    return entry;
}

static void keep_first(Holding *holding, PyObject *entry)
{
    if (entry)
        PyList_Insert(holding_undelivered(holding), 0, entry);
}

/* Steals the entry. After a signal handler's exception it is kept for the next call; after its own
 * it is `spoilt`. */
static HOT PyObject *open_entry(Holding *holding, PyObject *entry, bool *spoilt)
{
    PyObject *object = NULL;
    if (PyTuple_CheckExact(entry))
        object = Py_NewRef(PyTuple_GetItem(entry, 0));
    else if ((*spoilt = PyExceptionInstance_Check(entry)))
        PyErr_SetObject((PyObject *)Py_TYPE(entry), entry);
    else if (!(object = parcel_unpack(holding->helper, entry)) &&
             !(*spoilt = !parcel_interrupted(holding->helper)))
        keep_first(holding, entry);
    parcel_settle(holding->helper);
    Py_DECREF(entry);
    return object;
}

PyObject *queue_get(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"get", 0, 2, 2, {KEY_BLOCK, KEY_TIMEOUT}};
    PyObject *values[] = {Py_True, Py_None};
    struct timeout timeout;
    bool spoilt;
    if (((count || names) && parse_arguments(&SIGNATURE, args, count, names, values)) ||
        parse_blocking(values[0], values[1], &timeout))
        return NULL;
    PyObject *entry = await_entry(self, &timeout);
    return entry ? open_entry(self->holding, entry, &spoilt) : NULL;
}

/* A list was cut short by an exception. One that is an item's own is kept for the next call, and
 * the list goes out. With any other, it is the list that is kept. Steals the list. */
static PyObject *cut_short(Holding *holding, PyObject *list, bool spoilt)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (spoilt) {
        keep_first(holding, error);
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
        return list;
    }
    PyObject *undelivered = holding_undelivered(holding);
    for (Py_ssize_t i = 0; i < Py_SIZE(list); i++) {
        PyObject *entry = PyTuple_Pack(1, PyList_GetItem(list, i));
        if (entry)
            PyList_Insert(undelivered, i, entry);
        Py_XDECREF(entry);
    }
    Py_DECREF(list);
    PyErr_Restore(type, error, traceback);
    return NULL;
}

PyObject *queue_get_many(Queue *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static const struct signature SIGNATURE = {"get_many", 1, 1, 2, {KEY_COUNT, KEY_TIMEOUT}};
    PyObject *values[] = {NULL, Py_None}, *list;
    struct timeout timeout;
    Py_ssize_t most;
    if (parse_arguments(&SIGNATURE, args, count, names, values) ||
        parse_size(values[0], "count", 1, &most) || parse_blocking(Py_True, values[1], &timeout) ||
        !(list = PyList_New(0)))
        return NULL;
    bool spoilt = false;
    for (PyObject *entry = await_entry(self, &timeout); entry;) {
        PyObject *object = open_entry(self->holding, entry, &spoilt);
        bool more = object && !PyList_Append(list, object) && Py_SIZE(list) < most && !self->closed;
        Py_XDECREF(object);
        /* A failure to take one more has taken nothing, and the next call meets it again. */
        if (!(entry = more ? take(self, NULL) : NULL) && more)
            PyErr_Clear();
    }
    if (!PyErr_Occurred())
        return list;
    if (Py_SIZE(list))
        return cut_short(self->holding, list, spoilt);
    Py_DECREF(list);
    return NULL;
}
