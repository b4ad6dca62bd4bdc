/* Letting threads into a client, and seating it for the first of them. */
#include "visit.h"

static int take_seat(const struct sr_segment *segment, const long long *settings,
                     struct sr_endpoint **core)
{
    return settings[0] < 0 ? sr_client_new(segment, core)
                           : sr_client_new_on(segment, (uint32_t)settings[0], core);
}

/* What taking a free seat may take, and so is waited for even with no time to spare. */
#define SEATING_TIME (20 * SR_MS)

static const struct role ROLE = {"client", ERROR_TIMEOUT, take_seat};

int raise_client_closed(void)
{
    PyErr_SetString(errors[ERROR_CLOSED], "this client is closed");
    return -1;
}

static bool is_busy(const Endpoint *self)
{
    return self->activity == CALLING && self->forks == sr_os_forks && !self->closed;
}

/* Threads that come together wait for the first of them to take the seat. If there is none, they do
 * not each wait anew for a dying holder. */
static int await_seater(ClientSeat *seat, struct timeout *timeout)
{
    Endpoint *self = &seat->endpoint;
    int64_t began = sr_os_now();
    while (is_busy(self) && !self->core && seat->seater != PyThread_get_thread_ident()) {
        if (sr_os_now() > (int64_t)sr_max(timeout->deadline, began + SEATING_TIME)) {
            PyErr_SetString(errors[ERROR_NO_SEAT],
                            "another thread is still waiting for this client's seat");
            return -1;
        }
        Py_BEGIN_ALLOW_THREADS
        sr_os_nap(200 * SR_US);
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals())
            return -1;
    }
    timeout->deadline = (int64_t)sr_min(timeout->deadline, began + SR_DYING_TIME);
    return 0;
}

static int take_if_need_be(ClientSeat *seat, struct timeout timeout)
{
    Endpoint *self = &seat->endpoint;
    if (await_seater(seat, &timeout))
        return -1;
    if (is_seated(self))
        return 0;
    if (!is_busy(self))
        seat->seater = PyThread_get_thread_ident();
    if (endpoint_enter_within(self, &ROLE, &timeout))
        return -1;
    seat_note_taken(seat);
    endpoint_exit(self);
    return 0;
}

static bool has_seat(const Client *client)
{
    return client->seat && client->seat->listed_forks == sr_os_forks;
}

void client_leave_seat(Client *client, bool failed)
{
    ClientSeat *seat = client->seat;
    if (client_is_seated(client))
        sr_client_remove_sharer(seat_core(seat), &client->sharer);
    client->sharer.number = 0;
    client->seat = NULL;
    if (seat) {
        seat->clients--;
        seat_close_if_unused(seat, failed);
        Py_DECREF((PyObject *)seat);
    }
}

static void move_to(Client *client, ClientSeat *seat)
{
    Py_INCREF((PyObject *)seat);
    seat->clients++;
    client_leave_seat(client, false);
    client->seat = seat;
}

/* Python's _new_seat() may let other threads in, so the choice is made afterwards, all at once. */
static int choose_seat(Client *client)
{
    ClientSeat *spare;
    Segment *segment;
    client_leave_seat(client, false); /* the parent process's */
    PyObject *made = PyObject_CallMethod((PyObject *)client, "_new_seat", NULL);
    int failed =
        !made || !PyArg_ParseTuple(made, "O!O!", client_seat_type, &spare, segment_type, &segment);
    if (!failed && !client->closing && !has_seat(client))
        move_to(client, seat_choose(spare, segment));
    Py_XDECREF(made);
    return failed ? -1 : 0;
}

static int join(Client *client)
{
    struct sr_client *c = seat_core(client->seat);
    uint64_t row_bytes = c->geometry->records[SR_PARAMS].size;
    if (client->params) {
        if (client->params_rows > c->geometry->max_rows ||
            (uint64_t)PyBytes_Size(client->params) != client->params_rows * row_bytes) {
            PyErr_SetString(errors[ERROR_SPEC], "this client's params do not fit its server");
            return -1;
        }
        int status =
            sr_client_adopt_params(c, PyBytes_AsString(client->params), client->params_rows);
        if (endpoint_status(&client->seat->endpoint, status))
            return -1;
    }
    sr_sharers_join(&c->sharers, &client->sharer);
    return 0;
}

/* With no seat free, a client does not insist on its turn if the process has a seat elsewhere. */
static int take_or_share(Client *client, struct timeout timeout)
{
    ClientSeat *seat = (ClientSeat *)Py_NewRef((PyObject *)client->seat), *sibling;
    if (seat_sibling(seat))
        timeout.deadline = sr_os_now();
    int failed = take_if_need_be(seat, timeout);
    if (failed && PyErr_ExceptionMatches(errors[ERROR_NO_SEAT]) && (sibling = seat_sibling(seat))) {
        PyErr_Clear();
        failed = 0;
        if (client->seat == seat && !client->sharer.number)
            move_to(client, sibling);
    }
    Py_DECREF((PyObject *)seat);
    return failed;
}

/* Each step may let in another thread, which may have done the rest, or closed the client. */
static int seat_client(Client *client, struct timeout *timeout)
{
    timeout->deadline = sr_deadline(timeout->seconds);
    if (!client->closing && !has_seat(client) && choose_seat(client))
        return -1;
    if (!client->closing && has_seat(client) && take_or_share(client, *timeout))
        return -1;
    struct versions *versions = versions_new();
    if (!versions)
        return -1;
    int failed = 0;
    if (client->closing || !has_seat(client) || !is_seated(&client->seat->endpoint)) {
        failed = raise_client_closed();
    } else if (!client->sharer.number && !(failed = join(client))) {
        struct versions *parents = client->versions;
        client->versions = versions;
        versions = parents;
    }
    versions_drop(versions);
    return failed;
}

static int enter(struct visit *visit, ClientSeat *seat, Client *client)
{
    Endpoint *self = &seat->endpoint;
    bool wants_it_alone = seat_core(seat)->geometry->stateful && client && !client->closing;
    if (is_busy(self) && !wants_it_alone)
        seat->visitors++;
    else if (endpoint_enter(self, &ROLE))
        return -1;
    else
        seat->visitors = 1;
    visit->client = client;
    visit->seat = (ClientSeat *)Py_NewRef((PyObject *)seat);
    visit->core = seat_core(seat);
    visit->forks = sr_os_forks;
    return 0;
}

int visit_client(struct visit *visit, Client *client)
{
    if (!client_is_seated(client) && seat_client(client, &visit->timeout))
        return -1;
    return enter(visit, client->seat, client);
}

int visit_seat(struct visit *visit, ClientSeat *seat)
{
    return is_seated(&seat->endpoint) ? enter(visit, seat, NULL) : raise_client_closed();
}

void visit_exit(struct visit *visit)
{
    ClientSeat *seat = visit->seat;
    if (is_ours(visit) && !--seat->visitors) {
        endpoint_exit(&seat->endpoint);
        if (!seat->clients)
            seat_close_if_unused(seat, false);
    }
    Py_DECREF((PyObject *)seat);
}

int visit_raise_closed(const struct visit *visit)
{
    if (is_ours(visit) || visit->seat->endpoint.closed || (visit->client && visit->client->closed))
        return raise_client_closed();
    PyErr_SetString(errors[ERROR_CLOSED], "this call on a client began in the parent process");
    return -1;
}
