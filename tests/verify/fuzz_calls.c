/* A channel's client and batcher, with methods, ragged fields, objects and several calls at once.
 */
#include "fuzz.h"

enum { CLIENTS = 3, CALLS = 4, SHARERS = 2 };

static struct caller {
    const struct sr_client *client;
    struct sr_call calls[CALLS];
    struct sr_sharer sharers[SHARERS];
} callers[CLIENTS];

static char *new_texts(uint32_t rows, uint32_t max)
{
    char *column = malloc(rows * (sizeof max + sr_min(max, 40)) + 1), *end = column;
    for (uint32_t size; rows--; end += sizeof size + size) {
        size = (uint32_t)draw(sr_min(max, 40) + 1);
        memcpy(end, &size, sizeof size);
        memset(end + sizeof size, 'a', size);
    }
    return column;
}

static char **new_columns(const struct sr_record *record, uint32_t rows, uint32_t length)
{
    char **columns = calloc(record->count + 1, sizeof *columns);
    for (uint32_t i = 0; i < record->count; i++)
        columns[i] = sr_field_is_text(&record->fields[i])
                         ? new_texts(rows, record->fields[i].max)
                         : calloc(rows, record->spans[i].size + record->spans[i].item * length);
    return columns;
}

static void free_columns(char **columns)
{
    for (char **column = columns; *column; column++)
        free(*column);
    free(columns);
}

static void read_payload(const struct sr_record *record, const char *payload,
                         struct sr_extent extent)
{
    char **columns = new_columns(record, extent.rows, extent.length);
    sr_payload_unpack(record, payload, extent, columns, 0, extent.length);
    free_columns(columns);
}

static struct caller *caller_of(struct sr_client *c)
{
    struct caller *vacant = NULL;
    for (struct caller *caller = callers; caller < callers + CLIENTS; caller++) {
        if (caller->client == c)
            return caller;
        vacant = caller->client ? vacant : caller;
    }
    vacant->client = c;
    for (int i = 0; i < SHARERS; i++)
        sr_sharers_join(&c->sharers, &vacant->sharers[i]);
    if (c->geometry->records[SR_PARAMS].count && draw(2)) {
        char *params = calloc(1, c->geometry->records[SR_PARAMS].size + 1);
        ok(sr_client_adopt_params(c, params, 1));
        free(params);
    }
    return vacant;
}

void end_calls(struct sr_endpoint *endpoint)
{
    struct sr_client *c = (struct sr_client *)endpoint;
    for (struct caller *caller = callers; caller < callers + CLIENTS; caller++)
        if (caller->client == c) {
            for (int i = 0; i < CALLS; i++)
                sr_call_end(c, &caller->calls[i], draw(2));
            for (struct sr_sharer *one = caller->sharers; one < caller->sharers + SHARERS; one++) {
                if (sr_client_has_unanswered(c, one))
                    sr_client_drop_queued(c, one);
                sr_client_remove_sharer(c, one);
            }
            CHECK(!c->sharers.count && !c->sharers.idle);
            caller->client = NULL;
        }
}

/* Whether the lane has memory behind these bytes. */
static void check_allocated(const struct sr_client *c, const char *start, uint64_t size)
{
    uint64_t at = (uint64_t)(start - c->lane), slot = at / c->geometry->slot_bytes;
    uint64_t end = at % c->geometry->slot_bytes + size, reply_at = c->geometry->reply_head_at;
    if (at >= c->geometry->params_at)
        CHECK(at + size <= c->geometry->params_at + c->room.params_bytes);
    else if (end - size <= c->geometry->request_at)
        CHECK(end <= c->room.held[slot].request);
    else
        CHECK(end <= reply_at + c->room.held[slot].reply);
}

static void read_last_byte(const char *start, uint64_t size)
{
    if (size)
        (void)*(const volatile char *)(start + size - 1);
}

static void collect(struct sr_client *c, struct sr_call *one)
{
    const struct sr_record *record = &c->geometry->records[sr_reply_side(&one->head)];
    struct sr_extent extent = {one->head.rows, record->arrays ? one->head.length : 0};
    const char *reply;
    if (!ok(await_answer(c, one, 0, NULL)))
        return;
    int status = sr_call_collect(c, one, &reply);
    if (status != SHM_RING_MISUSE && ok(status) && one->head.operation != SR_SET_PARAMS) {
        uint64_t size = sr_payload_offset(record, extent, record->count);
        if (record->is_object) {
            size = SR_OBJECT_HEAD + sr_min(sr_object_size(reply), one->object_bytes);
            read_last_byte(reply, size);
        }
        if (!one->moved.data) {
            check_in_lane(c->endpoint.place.index, reply, size);
            check_allocated(c, reply, size);
        }
        read_payload(record, reply, extent);
        tally.deliveries += damaged;
    }
    sr_call_end(c, one, false);
}

static void send_one(struct sr_client *c, struct sr_call *one)
{
    const struct sr_geometry *g = c->geometry;
    struct sr_request_head head = {.rows = g->plan.rows ? (uint32_t)draw(g->plan.rows + 1) : 1};
    if (g->records[SR_PARAMS].count && !draw(4))
        head.operation = SR_SET_PARAMS;
    else if (g->records[SR_STATE].count && !draw(4))
        head.operation = SR_GET_STATE;
    else
        head.method = (uint8_t)draw(g->plan.methods + 1);
    const struct sr_record *record = head.operation == SR_SET_PARAMS
                                         ? &g->records[SR_PARAMS]
                                         : sr_request_record(g, head.method);
    int status = sr_client_check(c, &head);
    if (status == SHM_RING_MISUSE) /* it has given up on a request, or its state was lost */
        CHECK(!sr_flags_reset(&c->flags, NULL, 0));
    else if (!ok(status) || !record->count)
        return;
    struct sr_extent extent = {head.rows,
                               (uint32_t)draw(sr_min(record->max_length, draw(8) ? 50 : 2000) + 1)};
    char **columns = new_columns(record, extent.rows, extent.length);
    uint64_t size = sr_payload_measure(record, extent, columns, &head.length);
    head.length = record->arrays ? extent.length : head.length;
    bool began = ok(sr_call_begin(c, one, head, size));
    if (began && head.operation != SR_GET_STATE) {
        if (!one->queued) {
            check_in_lane(c->endpoint.place.index, one->request, size);
            check_allocated(c, one->request,
                            head.operation == SR_CALL ? size : head.rows * record->size);
        }
        sr_payload_pack(record, one->request, extent, columns, 0, extent.length);
        if (record->is_object && size >= SR_OBJECT_HEAD)
            memcpy(one->request, &(uint64_t){size - SR_OBJECT_HEAD}, SR_OBJECT_HEAD);
    }
    free_columns(columns);
    if (!began)
        return;
    one->sharer = &caller_of(c)->sharers[draw(SHARERS)];
    sr_call_send(c, one);
    if (draw(4))
        sr_client_publish(c);
    else
        sr_client_publish_later(c);
}

/* Far more calls than there are slots, none published, while rubbish says that they are answered.
 */
static void flood(struct sr_client *c)
{
    for (int i = 0; i < 2 * SR_MAX_SLOTS && !c->backlog.first; i++) {
        struct sr_call one;
        if (!ok(sr_call_begin(c, &one, (struct sr_request_head){.rows = 1}, 0)))
            return;
        sr_call_send(c, &one);
        sr_call_end(c, &one, true);
        atomic_store(&c->block->answered[0], c->asked[0]);
        CHECK(c->staged <= c->geometry->slots);
    }
}

void call(struct sr_client *c)
{
    struct sr_call *one = caller_of(c)->calls + (c->geometry->stateful ? 0 : draw(CALLS));
    /* With three slots at most, some calls wait for one. */
    c->room.grow_after = c->room.held[2].request ? SR_NEVER : 0;
    if (damaged && !draw(200))
        flood(c);
    else if (one->state == SR_CALL_ENDED)
        send_one(c, one);
    else if (draw(8))
        collect(c, one);
    else
        sr_call_end(c, one, draw(2));
}

static void run_controls(struct sr_batcher *b)
{
    const struct sr_geometry *g = b->geometry;
    while (b->controls.first) {
        struct sr_control control = sr_batcher_control(b);
        CHECK(control.rows <= g->max_rows);
        if (control.operation == SR_SET_PARAMS) {
            check_in_lane(b->controls.first->caller->index, control.params,
                          control.rows * g->records[SR_PARAMS].size);
            read_payload(&g->records[SR_PARAMS], control.params,
                         (struct sr_extent){.rows = control.rows});
        }
        char **state = new_columns(&g->records[SR_STATE], control.rows, 0);
        sr_batcher_answer_control(b, state);
        free_columns(state);
    }
}

static void read_texts(const struct sr_geometry *g, const struct sr_request *request)
{
    const struct sr_record *record = sr_request_record(g, request->head.method);
    const char *cursor = request->slot + g->request_at +
                         sr_payload_offset(record, sr_request_extent(request), record->count);
    for (uint32_t i = 0, size; i < record->count; i++)
        for (uint32_t row = 0; sr_field_is_text(&record->fields[i]) && row < request->head.rows;
             row++)
            sr_payload_next_text(&cursor, record->fields[i].max, &size);
    bool in_its_slot = cursor <= request->slot + g->reply_head_at;
    CHECK(in_its_slot);
}

/* Reads the request, and writes the reply, if they are objects. */
static void use_objects(const struct sr_batcher *b, const struct sr_request *request)
{
    const struct sr_record *record = sr_request_record(b->geometry, request->head.method);
    uint64_t size = record->is_object ? sr_object_size(request->slot + b->geometry->request_at) : 0;
    char *base;
    if (size && !sr_object_fits(record, size) &&
        !sr_overflow_map_to_read(sr_batcher_area(b, request, SR_REQUEST), size, &base)) {
        read_last_byte(base, size);
        sr_os_unmap(base, size);
    }
    if (!record[SR_REPLY].is_object)
        return;
    size = draw(60);
    memcpy(request->slot + b->geometry->reply_at, &size, SR_OBJECT_HEAD);
    if (!sr_object_fits(record + SR_REPLY, size)) {
        CHECK(!sr_overflow_map_to_write(sr_batcher_area(b, request, SR_REPLY), size, &base));
        memset(base, 'a', size);
        sr_os_unmap(base, size);
    }
}

static void run_batch(struct sr_batcher *b)
{
    const struct sr_geometry *g = b->geometry;
    uint64_t most = b->settings.max_batch;
    struct sr_batch batch = {.positions = calloc(most, sizeof(int64_t)), .flags = malloc(most)};
    sr_batcher_choose(b, &batch);
    uint32_t rows = (uint32_t)batch.members.rows;
    CHECK(rows > 0 && rows <= most && batch.method <= g->plan.methods);
    for (struct sr_request *r = batch.members.first; r && !damaged; r = r->next) {
        bool withdrawn = r->caller->block->withdrawn[r->index / 64] & sr_bit(r->index);
        CHECK(!withdrawn);
    }
    const struct sr_record *record = sr_request_record(g, batch.method);
    uint32_t length = record->arrays ? batch.length : 0;
    CHECK(record->count && length <= record->max_length);
    char **requests = new_columns(record, rows, length),
         **replies = new_columns(record + SR_REPLY, rows, length);
    sr_batcher_gather(b, &batch, requests);
    for (uint64_t row = 0; row < rows; row++)
        CHECK((uint64_t)batch.positions[row] < (uint64_t)g->plan.lanes * g->max_rows);
    if (damaged && !draw(4))
        scribble(b->endpoint.segment);
    for (struct sr_request *request = batch.members.first; request; request = request->next) {
        read_texts(g, request);
        use_objects(b, request);
    }
    if (draw(4))
        sr_batcher_scatter(b, &batch, replies, 0);
    else if (!sr_batcher_split(b, &batch))
        sr_batcher_fail(b, &batch, "no", draw(3));
    free_columns(requests);
    free_columns(replies);
    free(batch.positions);
    free(batch.flags);
}

void answer(struct sr_batcher *b)
{
    const struct sr_segment *segment = b->endpoint.segment;
    if (!ok(sr_batcher_wait(b, 0)))
        return;
    /* Only a server, which has a weight store, looks for updates. Any other batcher would spin. */
    bool has_work = b->due || b->controls.first || segment->geometry.plan.store_bytes;
    CHECK(has_work);
    /* Real times are too short to make it group, and would make a case differ from run to run. */
    for (uint32_t method = 0; method <= segment->geometry.plan.methods; method++) {
        b->groupers[method] = (struct sr_grouper){0};
        for (uint64_t items = draw(4); items; items--)
            sr_grouper_observe(&b->groupers[method], items, (int64_t)items * SR_MS);
    }
    sr_batcher_adopt(b, atomic_load(&segment->header->posted), draw(3));
    if (b->due) /* as in the binding, it leaves right after the scan */
        run_batch(b);
    run_controls(b);
}
