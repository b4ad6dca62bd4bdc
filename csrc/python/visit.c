/* Letting threads into a client, and seating it for the first of them. */
#include "client.h"

static int take_seat(const struct sr_segment *segment, const long long *Py_UNUSED(settings),
                     struct sr_endpoint **core)
{
    return sr_client_new(segment, core);
}

/* What taking a free seat may take, and so is waited for even with no time to spare. */
#define SEATING_TIME (20 * SR_MS)

static const struct role ROLE = {"client", ERROR_TIMEOUT, take_seat};

static bool is_busy(const Endpoint *self)
{
    return self->activity == CALLING && self->forks == sr_os_forks && !self->closed;
}

static int seat_first(Client *client, struct timeout *timeout)
{
    struct versions *versions = versions_new();
    if (!versions)
        return -1;
    if (!is_busy(&client->endpoint))
        client->seater = PyThread_get_thread_ident();
    if (endpoint_enter_within(&client->endpoint, &ROLE, timeout)) {
        versions_drop(versions);
        return -1;
    }
    versions_drop(client->versions);
    client->versions = versions;
    client->current = NULL;
    client->pumping = false;
    return 0;
}

/* Threads that come together wait for the first of them to take the seat. If there is none, they do
 * not each wait anew for a dying holder. */
static int await_seater(Client *client, struct timeout *timeout)
{
    Endpoint *self = &client->endpoint;
    int64_t began = sr_os_now();
    while (is_busy(self) && !self->core && client->seater != PyThread_get_thread_ident()) {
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

int client_enter(struct visit *visit, Client *client)
{
    Endpoint *self = &client->endpoint;
    struct timeout for_seat = visit->timeout;
    if (!is_seated(self)) {
        for_seat.deadline = visit->timeout.deadline = sr_deadline(for_seat.seconds);
        if (await_seater(client, &for_seat))
            return -1;
    }
    if (is_seated(self) && is_busy(self) && !self->segment->core->geometry.flagged)
        client->users++;
    else if (is_seated(self) ? endpoint_enter(self, &ROLE) : seat_first(client, &for_seat))
        return -1;
    else
        client->users = 1;
    visit->client = client;
    visit->core = (struct sr_client *)self->core;
    visit->forks = sr_os_forks;
    return 0;
}

void client_exit(struct visit *visit)
{
    if (is_ours(visit) && !--visit->client->users)
        endpoint_exit(&visit->client->endpoint);
}

int client_check(const struct visit *visit)
{
    Endpoint *self = &visit->client->endpoint;
    return self->closed || !is_ours(visit) ? endpoint_raise_closed(self) : 0;
}
