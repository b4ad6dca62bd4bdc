/* shm_ring.h on top of the core. These are the only symbols that the extension exports to cffi. */
#pragma GCC visibility push(default)
#include "include/shm_ring.h"
#pragma GCC visibility pop

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "channel/waiter.h"
#include "latest/latest.h"
#include "ring/consumer.h"
#include "ring/producer.h"

struct shm_ring_endpoint {
    struct sr_segment *segment;
    struct sr_endpoint *core;
    int role;
    unsigned forks; /* sr_os_forks in the process that opened it */
    uint64_t seen;  /* of a Latest: the version that it last copied */
    atomic_flag busy;
};

static const char *const ROLES[] = {"producer", "consumer", "client", "Latest"};

static int misuse(const char *what) { return sr_fail(SHM_RING_MISUSE, "%s", what); }

static int enter(shm_ring_endpoint *endpoint, int role, double timeout)
{
    if (!endpoint)
        return misuse("the endpoint is NULL");
    if (endpoint->role != role)
        return sr_fail(SHM_RING_MISUSE, "this call needs a %s, not a %s", ROLES[role],
                       ROLES[endpoint->role]);
    if (!(timeout >= 0 || timeout == SHM_RING_FOREVER))
        return misuse("a timeout is 0 or more seconds, or SHM_RING_FOREVER");
    if (endpoint->forks != sr_os_forks)
        return misuse("this endpoint belongs to the parent process: open another after fork");
    if (atomic_flag_test_and_set_explicit(&endpoint->busy, memory_order_acquire))
        return misuse("another thread is inside this endpoint: open one for each thread");
    return SHM_RING_OK;
}

static int leave(shm_ring_endpoint *endpoint, int status)
{
    atomic_flag_clear_explicit(&endpoint->busy, memory_order_release);
    return status;
}

static int open_latest(const struct sr_segment *segment, struct sr_endpoint **core)
{
    if (segment->geometry.plan.kind == SR_LATEST_OBJECT)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "'%s' holds a Python object, and the C interface needs a record",
                       segment->name);
    return sr_latest_new(segment, core);
}

static bool is_latest(const shm_ring_endpoint *endpoint)
{
    return endpoint && endpoint->role == SHM_RING_LATEST;
}

int shm_ring_open(const char *name, int role, shm_ring_endpoint **out)
{
    static int (*const take_seat[])(const struct sr_segment *, struct sr_endpoint **) = {
        sr_producer_new, sr_consumer_new, sr_client_new, open_latest};
    if (out)
        *out = NULL;
    if (!name || !out || role < SHM_RING_PRODUCER || role > SHM_RING_LATEST)
        return misuse("shm_ring_open needs a name, a role, and a place for the endpoint");
    shm_ring_endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return sr_fail_segment(ENOMEM, "out of memory");
    *endpoint = (shm_ring_endpoint){.role = role, .forks = sr_os_forks, .busy = ATOMIC_FLAG_INIT};
    int status = sr_segment_attach(name, &endpoint->segment);
    int64_t began = sr_os_now();
    if (!status)
        do
            status = take_seat[role](endpoint->segment, &endpoint->core);
        while (status == SHM_RING_NO_SEAT && sr_seat_await(began, SR_NEVER));
    if (status) {
        shm_ring_close(endpoint);
        errno = sr_error_number();
        return status;
    }
    *out = endpoint;
    return SHM_RING_OK;
}

void shm_ring_close(shm_ring_endpoint *endpoint)
{
    if (!endpoint)
        return;
    if (endpoint->core)
        sr_endpoint_free(endpoint->core);
    if (endpoint->segment)
        sr_segment_free(endpoint->segment);
    free(endpoint);
}

const char *shm_ring_error(void) { return sr_error_text(); }

size_t shm_ring_size(const shm_ring_endpoint *endpoint, int side)
{
    if (!endpoint || side < SHM_RING_REQUEST || side > SHM_RING_REPLY)
        return 0;
    const struct sr_geometry *g = &endpoint->segment->geometry;
    return g->framed && side == SHM_RING_RECORD ? g->plan.capacity : g->records[side].size;
}

static void name_dtype(const struct sr_field *field, char *name, size_t room)
{
    const char *family = field->kind == 'i'   ? "int"
                         : field->kind == 'u' ? "uint"
                         : field->kind == 'f' ? "float"
                                              : "complex";
    if (field->kind == 'b')
        snprintf(name, room, "bool");
    else
        snprintf(name, room, "%s%d", family, 8 * field->item_bytes);
}

static int not_fixed(const struct sr_segment *segment)
{
    return sr_fail(SHM_RING_SPEC_ERROR,
                   "the request of '%s' is ragged, and the C interface needs a fixed shape",
                   segment->name);
}

int shm_ring_check(const shm_ring_endpoint *endpoint, int side, const char *field,
                   const char *dtype, size_t offset, size_t size)
{
    if (!endpoint || !field || !dtype || side < SHM_RING_REQUEST || side > SHM_RING_REPLY)
        return misuse("shm_ring_check needs an endpoint, a side, a field and a dtype");
    const struct sr_record *record = &endpoint->segment->geometry.records[side];
    if (record->arrays || record->texts)
        return not_fixed(endpoint->segment);
    for (uint32_t i = 0; i < record->count; i++) {
        struct sr_span span = record->spans[i];
        char actual[24];
        if (strcmp(record->fields[i].name, field))
            continue;
        name_dtype(&record->fields[i], actual, sizeof actual);
        if (!strcmp(actual, dtype) && span.offset == offset && span.size == size)
            return SHM_RING_OK;
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "field '%s': expected %zu bytes of %s at offset %zu, got "
                       "%zu bytes of %s at offset %zu",
                       field, (size_t)span.size, actual, (size_t)span.offset, size, dtype, offset);
    }
    return sr_fail(SHM_RING_SPEC_ERROR, "the record has no field '%s'", field);
}

static int wrong_size(size_t expected, size_t size)
{
    return sr_fail(SHM_RING_SPEC_ERROR, "expected a record of %zu bytes, got %zu", expected, size);
}

static int put(struct sr_producer *p, const void *data, size_t size, double timeout)
{
    const struct sr_geometry *g = p->geometry;
    uint64_t units = 1;
    int status = g->framed ? sr_producer_measure(p, size, &units) : SHM_RING_OK;
    if (status)
        return status;
    if (!g->framed && size != g->unit_bytes)
        return wrong_size(g->unit_bytes, size);
    if (!sr_producer_begin(p, units)) {
        int64_t deadline = sr_deadline(timeout);
        while ((status = sr_producer_wait(p, units, deadline)) == SR_AGAIN) {
        }
    }
    if (status || (status = sr_stream_check(p->endpoint.segment)))
        return status;
    char *payload = g->framed ? sr_producer_frame(p, size) : sr_producer_slot(p);
    if (size)
        memcpy(payload, data, size);
    sr_producer_stage(p, units);
    sr_producer_commit(p);
    /* If the stream was finished meanwhile, the consumer may have left without this one. */
    return sr_stream_check(p->endpoint.segment);
}

static int put_latest(struct sr_latest *l, const void *data, size_t size, double timeout)
{
    const struct sr_segment *segment = l->endpoint.segment;
    if (size != segment->geometry.records[SR_REQUEST].size)
        return wrong_size(segment->geometry.records[SR_REQUEST].size, size);
    int64_t deadline = sr_deadline(timeout);
    char *buffer;
    int status;
    while ((status = sr_latest_claim(l, size, &buffer)) == SR_AGAIN)
        if ((status = sr_latest_await_turn(l, deadline)) > SHM_RING_OK)
            return status;
    if (status)
        return status;
    if (size)
        memcpy(buffer, data, size);
    sr_latest_publish(l);
    return sr_stream_check(segment);
}

int shm_ring_put(shm_ring_endpoint *endpoint, const void *data, size_t size, double timeout)
{
    if (size && !data)
        return misuse("the data is NULL");
    int status =
        enter(endpoint, is_latest(endpoint) ? SHM_RING_LATEST : SHM_RING_PRODUCER, timeout);
    if (status)
        return status;
    if (is_latest(endpoint))
        return leave(endpoint, put_latest((struct sr_latest *)endpoint->core, data, size, timeout));
    return leave(endpoint, put((struct sr_producer *)endpoint->core, data, size, timeout));
}

static int get(struct sr_consumer *c, void *data, size_t room, size_t *size, double timeout)
{
    struct sr_message message;
    int status = SHM_RING_OK;
    if (!sr_consumer_begin(c)) {
        int64_t deadline = sr_deadline(timeout);
        while ((status = sr_consumer_wait(c, deadline)) == SR_AGAIN) {
        }
    }
    if (status || (status = sr_consumer_head(c, &message)))
        return status;
    if (message.is_spilled)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "the next object is larger than the capacity of ring '%s', and only Python "
                       "can receive it",
                       c->endpoint.segment->name);
    if (size)
        *size = message.size;
    if (message.size > room)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "the next message has %zu bytes, and there is room for "
                       "%zu",
                       (size_t)message.size, room);
    if (message.size)
        memcpy(data, message.data, message.size);
    sr_consumer_advance(c, message.units);
    sr_consumer_release(c);
    return SHM_RING_OK;
}

static int copy_latest(shm_ring_endpoint *endpoint, void *data, size_t room, int64_t deadline)
{
    struct sr_latest *l = (struct sr_latest *)endpoint->core;
    size_t size = shm_ring_size(endpoint, SHM_RING_RECORD);
    if (size > room)
        return sr_fail(SHM_RING_SPEC_ERROR, "the value has %zu bytes, and there is room for %zu",
                       size, room);
    return sr_latest_copy(l, data, &endpoint->seen, deadline);
}

static int get_latest(shm_ring_endpoint *endpoint, void *data, size_t room, size_t *size,
                      double timeout)
{
    struct sr_latest *l = (struct sr_latest *)endpoint->core;
    int status = SHM_RING_OK;
    if (size)
        *size = shm_ring_size(endpoint, SHM_RING_RECORD);
    int64_t deadline = sr_deadline(timeout);
    if (sr_latest_version(l) <= endpoint->seen) {
        while ((status = sr_latest_wait(l, endpoint->seen, deadline)) == SR_AGAIN) {
        }
    }
    return status ? status : copy_latest(endpoint, data, room, deadline);
}

int shm_ring_get(shm_ring_endpoint *endpoint, void *data, size_t room, size_t *size, double timeout)
{
    if (room && !data)
        return misuse("the data is NULL");
    int status =
        enter(endpoint, is_latest(endpoint) ? SHM_RING_LATEST : SHM_RING_CONSUMER, timeout);
    if (status)
        return status;
    if (is_latest(endpoint))
        return leave(endpoint, get_latest(endpoint, data, room, size, timeout));
    return leave(endpoint, get((struct sr_consumer *)endpoint->core, data, room, size, timeout));
}

int shm_ring_peek(shm_ring_endpoint *endpoint, void *data, size_t room)
{
    if (room && !data)
        return misuse("the data is NULL");
    int status = enter(endpoint, SHM_RING_LATEST, 0);
    if (status)
        return status;
    status = sr_latest_check_after((struct sr_latest *)endpoint->core, endpoint->seen);
    return leave(endpoint, status ? status : copy_latest(endpoint, data, room, SR_NEVER));
}

int shm_ring_expect(shm_ring_endpoint *endpoint, size_t producers)
{
    int status = producers ? enter(endpoint, SHM_RING_CONSUMER, 0) : misuse("expect 1 or more");
    if (status)
        return status;
    endpoint->core->next_probe = 0; /* they may all have closed already */
    return leave(endpoint, sr_consumer_expect((struct sr_consumer *)endpoint->core, producers));
}

int shm_ring_finish(shm_ring_endpoint *endpoint)
{
    if (!endpoint)
        return misuse("the endpoint is NULL");
    sr_stream_finish(endpoint->segment);
    return SHM_RING_OK;
}

/* Waits for the call's reply; or without a call, until the client is no longer behind. */
static int await_reply(struct sr_client *c, const struct sr_call *call, int64_t deadline)
{
    struct sr_waiter waiter;
    int status = SHM_RING_OK;
    sr_waiter_begin(&waiter, c, call);
    while (status <= SHM_RING_OK && !(status = sr_waiter_aim(&waiter)) &&
           (call ? !sr_call_is_answered(c, call) : sr_client_is_behind(c)))
        status = sr_waiter_wait(&waiter, deadline);
    sr_waiter_end(&waiter);
    return status == SHM_RING_TIMEOUT ? sr_waiter_give_up(&waiter) : status;
}

static int call(struct sr_client *c, const void *request, size_t request_size, void *reply,
                size_t reply_size, double timeout)
{
    const struct sr_geometry *g = c->geometry;
    if (!g->records[SR_REQUEST].count)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "'%s' serves only methods, and the C interface needs a plain call",
                       c->endpoint.segment->name);
    if (g->records[SR_REQUEST].arrays || g->records[SR_REQUEST].texts)
        return not_fixed(c->endpoint.segment);
    if (g->records[SR_REPLY].is_object)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "'%s' replies with objects, and the C interface needs a fixed shape",
                       c->endpoint.segment->name);
    size_t request_row = g->records[SR_REQUEST].size, reply_row = g->records[SR_REPLY].size;
    size_t rows = !g->plan.rows ? 1
                  : request_row ? request_size / request_row
                                : reply_size / sr_max(reply_row, 1);
    if (rows > g->max_rows || request_size != rows * request_row || reply_size != rows * reply_row)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "expected %zu bytes of request and %zu of reply for each "
                       "of %s%u rows, got %zu and %zu",
                       request_row, reply_row, g->plan.rows ? "up to " : "", g->max_rows,
                       request_size, reply_size);
    int64_t deadline = sr_deadline(timeout);
    struct sr_request_head head = {.operation = SR_CALL, .rows = (uint32_t)rows};
    struct sr_call one;
    const char *answer;
    int status = sr_client_check(c, &head);
    if (status || (sr_client_is_behind(c) && (status = await_reply(c, NULL, deadline))) ||
        (status = sr_call_begin(c, &one, head, request_size)))
        return status;
    if (request_size)
        memcpy(one.request, request, request_size);
    sr_call_send(c, &one);
    if (!(status = await_reply(c, &one, deadline)) &&
        !(status = sr_call_collect(c, &one, &answer)) && reply_size)
        memcpy(reply, answer, reply_size);
    sr_call_end(c, &one, false);
    return status;
}

int shm_ring_call(shm_ring_endpoint *endpoint, const void *request, size_t request_size,
                  void *reply, size_t reply_size, double timeout)
{
    if ((request_size && !request) || (reply_size && !reply))
        return misuse("the request or the reply is NULL");
    int status = enter(endpoint, SHM_RING_CLIENT, timeout);
    if (status)
        return status;
    struct sr_client *c = (struct sr_client *)endpoint->core;
    return leave(endpoint, call(c, request, request_size, reply, reply_size, timeout));
}

int shm_ring_reset(shm_ring_endpoint *endpoint, const void *mask, size_t rows)
{
    int status = enter(endpoint, SHM_RING_CLIENT, 0);
    if (status)
        return status;
    struct sr_client *c = (struct sr_client *)endpoint->core;
    return leave(endpoint, sr_flags_reset(&c->flags, mask, rows));
}

int64_t shm_ring_version(const shm_ring_endpoint *endpoint)
{
    if (is_latest(endpoint))
        return (int64_t)endpoint->seen;
    bool client = endpoint && endpoint->role == SHM_RING_CLIENT;
    return client ? ((const struct sr_client *)endpoint->core)->version : -1;
}
