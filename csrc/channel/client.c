#include "client.h"

#include <errno.h>
#include <stdlib.h>

enum { NO_SLOT = SR_MAX_SLOTS };

static char *slot_at(const struct sr_client *c, uint32_t slot)
{
    return c->lane + slot * c->geometry->slot_bytes;
}

static void set_state(struct sr_call *call, enum sr_call_state state)
{
    atomic_store_explicit(&call->state, state, memory_order_relaxed);
}

static struct sr_area area_of(const struct sr_client *c, uint32_t slot, enum sr_side side)
{
    return (struct sr_area){c->endpoint.segment, c->endpoint.place.index, slot, side};
}

/* Frees the areas of a slot that the client has back. */
static void free_overflow(struct sr_client *c, uint32_t slot, bool may_have_reply)
{
    if (c->overflowed[slot / 64] & sr_bit(slot))
        sr_overflow_free(area_of(c, slot, SR_REQUEST));
    c->overflowed[slot / 64] &= ~sr_bit(slot);
    if (may_have_reply && c->geometry->has_objects)
        sr_overflow_free(area_of(c, slot, SR_REPLY));
}

static void ring(struct sr_client *c)
{
    uint32_t index = c->endpoint.place.index / c->geometry->plan.readers;
    _Atomic uint64_t *watched = &c->reader->watched[index / 64];
    /* [knock fence] pairs with [unwatch fence], and is the doorbell's [waker fence] too. */
    sr_doorbell_fence();
    if (!(atomic_load_explicit(watched, memory_order_acquire) & sr_bit(index))) {
        /* [knock] */
        atomic_fetch_or(watched, sr_bit(index));
        sr_doorbell_fence();
    }
    if (sr_doorbell_is_due(&c->batcher))
        sr_doorbell_wake(c->batcher.futex, c->batcher.bit);
}

static void set_backlog(struct sr_client *c, bool backlog)
{
    if (c->shows_backlog == backlog)
        return;
    c->shows_backlog = backlog;
    /* [backlog] pairs with [see backlog]: it is cleared only after the slots have been opened. */
    atomic_store_explicit(&c->block->backlog, backlog, memory_order_release);
}

static void leave_room_if_idle(struct sr_client *c)
{
    if (!c->calls && !c->backlog.first && !c->staged)
        sr_room_leave(&c->room);
}

static void dispose(struct sr_endpoint *endpoint)
{
    struct sr_client *c = (struct sr_client *)endpoint;
    sr_backlog_free(&c->backlog);
    if (sr_os_holds(&endpoint->lock))
        sr_room_free(&c->room);
}

static bool has_abandoned(const struct sr_client *c)
{
    for (uint32_t word = 0; word < c->geometry->slot_words; word++)
        if (c->abandoned[word])
            return true;
    return false;
}

/* Those of its requests that are still open are freed when they have been answered. */
static void free_last_holders_objects(struct sr_client *c)
{
    if (!has_abandoned(c)) {
        sr_overflow_free_lane(c->endpoint.segment, c->endpoint.place.index);
        return;
    }
    for (uint32_t slot = 0; slot < c->geometry->slots; slot++) {
        c->overflowed[slot / 64] |= sr_bit(slot);
        if (!(c->abandoned[slot / 64] & sr_bit(slot)))
            free_overflow(c, slot, true);
    }
}

static int take_seat(const struct sr_segment *segment, struct sr_place place,
                     struct sr_endpoint **endpoint)
{
    const struct sr_geometry *g = &segment->geometry;
    if (g->plan.kind != SR_CHANNEL)
        return sr_fail(SHM_RING_MISUSE, "'%s' is a %s, not a channel", segment->name,
                       sr_kind_name(g->plan.kind));
    int status =
        sr_endpoint_new(segment, place, sizeof(struct sr_client) + sr_flags_bytes(g), endpoint);
    if (status)
        return status;
    struct sr_client *c = (struct sr_client *)*endpoint;
    uint32_t index = c->endpoint.place.index;
    c->endpoint.dispose = dispose;
    c->endpoint.bell.shared = c->endpoint.patient = true;
    c->geometry = g;
    c->block = sr_segment_block(segment, index);
    c->reader = sr_segment_reader(segment, index % g->plan.readers);
    c->lane = sr_segment_lane(segment, index);
    c->batcher = sr_doorbell_of_reader(segment, index % g->plan.readers);
    c->version = -1;
    sr_flags_init(&c->flags, g, c->flag_memory);
    sr_room_init(&c->room, segment, index);
    atomic_store(&c->block->backlog, false);
    for (uint32_t word = 0; word < g->slot_words; word++) {
        c->asked[word] = c->published[word] = atomic_load(&c->block->asked[word]);
        c->withdrawn[word] = atomic_load(&c->block->withdrawn[word]);
        c->taken[word] = c->abandoned[word] = sr_client_open(c, word);
    }
    if (sr_open_slots(c->block))
        ring(c); /* the last holder may have died before it could */
    if (g->has_objects)
        free_last_holders_objects(c);
    return SHM_RING_OK;
}

int sr_client_new(const struct sr_segment *segment, struct sr_endpoint **endpoint)
{
    return take_seat(segment, (struct sr_place){0}, endpoint);
}

int sr_client_new_on(const struct sr_segment *segment, uint32_t batcher,
                     struct sr_endpoint **endpoint)
{
    return take_seat(segment, (struct sr_place){.index = batcher, .keeps_reader = true}, endpoint);
}

int sr_client_adopt_params(struct sr_client *c, const char *params, uint32_t rows)
{
    int status = sr_room_enter(&c->room);
    if (!status && !(status = sr_room_hold_params(&c->room, rows))) {
        memcpy(c->lane + c->geometry->params_at, params,
               rows * c->geometry->records[SR_PARAMS].size);
        sr_flags_adopt_params(&c->flags, rows);
    }
    leave_room_if_idle(c);
    return status;
}

int sr_client_check(const struct sr_client *c, const struct sr_request_head *head)
{
    const struct sr_segment *segment = c->endpoint.segment;
    if (sr_segment_finished(segment))
        return sr_stream_check(segment);
    if (sr_channel_is_closing(segment))
        return sr_fail(SHM_RING_CLOSED, "channel '%s' is closing, and takes no new request",
                       segment->name);
    return sr_has_flags(c->geometry, head) ? sr_flags_check(&c->flags, head) : SHM_RING_OK;
}

bool sr_client_is_behind(const struct sr_client *c)
{
    return c->geometry->stateful && !c->calls && c->abandoned[0] & sr_client_open(c, 0);
}

static void take_back_abandoned(struct sr_client *c)
{
    for (uint32_t word = 0; word < c->geometry->slot_words; word++) {
        uint64_t done = c->abandoned[word] ? c->abandoned[word] & ~sr_client_open(c, word) : 0;
        c->abandoned[word] &= ~done;
        c->taken[word] &= ~done;
        while (done && c->geometry->has_objects)
            free_overflow(c, word * 64 + sr_pop_bit(&done), true);
    }
}

static uint32_t take_free_slot(struct sr_client *c, struct sr_need need)
{
    take_back_abandoned(c);
    for (uint32_t word = 0; word < c->geometry->slot_words; word++) {
        uint64_t vacant = ~c->taken[word];
        if (!vacant)
            continue;
        uint32_t slot = word * 64 + sr_pop_bit(&vacant);
        /* Queued requests count on the room that the first slot has. */
        bool may_shrink = !c->backlog.first;
        if (slot >= c->geometry->slots ||
            !sr_room_fit(&c->room, slot, need, c->sharers.count, may_shrink))
            break;
        c->taken[word] |= sr_bit(slot);
        return slot;
    }
    return NO_SLOT;
}

static void vacate(struct sr_client *c, uint32_t slot, bool answered)
{
    c->call_in[slot] = NULL;
    c->may_ask_again[slot / 64] &= ~sr_bit(slot);
    if (answered) {
        c->taken[slot / 64] &= ~sr_bit(slot);
        free_overflow(c, slot, false);
    } else {
        c->abandoned[slot / 64] |= sr_bit(slot);
    }
}

static bool move_reply(struct sr_client *c, struct sr_call *call)
{
    if (!sr_reply_move(&call->moved, &call->head, slot_at(c, call->slot),
                       area_of(c, call->slot, SR_REPLY)))
        return false;
    set_state(call, SR_CALL_MOVED);
    vacate(c, call->slot, true);
    return true;
}

static uint32_t take_slot(struct sr_client *c, struct sr_need need)
{
    uint32_t slot = take_free_slot(c, need);
    for (uint32_t word = 0; slot == NO_SLOT && word < c->geometry->slot_words; word++)
        for (uint64_t answered = c->taken[word] & ~sr_client_open(c, word);
             answered && slot == NO_SLOT;) {
            struct sr_call *call = c->call_in[word * 64 + sr_pop_bit(&answered)];
            if (call && !call->readers && move_reply(c, call))
                slot = take_free_slot(c, need);
        }
    return slot;
}

static void set_withdrawn(struct sr_client *c, uint32_t slot, bool withdrawn)
{
    uint64_t *bits = &c->withdrawn[slot / 64];
    *bits = withdrawn ? *bits | sr_bit(slot) : *bits & ~sr_bit(slot);
    /* [withdraw] pairs with [heed]. Relaxed is enough: the bit guards no other data, a fence
     * follows its setting, and [ask] follows its clearing. */
    atomic_store_explicit(&c->block->withdrawn[slot / 64], *bits, memory_order_relaxed);
}

static void stage(struct sr_client *c, uint32_t slot, struct sr_call *call, uint64_t sharer)
{
    if (c->withdrawn[slot / 64] & sr_bit(slot)) {
        /* [renew]: the bit was about the slot's last request. */
        set_withdrawn(c, slot, false);
    }
    c->asked[slot / 64] ^= sr_bit(slot);
    c->staged_slots[c->staged++] = (uint8_t)slot;
    c->sharer_in[slot] = sharer;
    if (!call) {
        vacate(c, slot, false);
        return;
    }
    c->call_in[slot] = call;
    if (call->blocking || (call->sharer && call->sharer->calls == 1 && c->sharers.count > 1))
        c->may_ask_again[slot / 64] |= sr_bit(slot);
    call->slot = slot;
    call->queued = NULL;
    set_state(call, SR_CALL_SENT);
}

/* Returns SHM_RING_OK, an error, or SHM_RING_TIMEOUT if the request is to wait until this seat's
 * other requests have given their memory back. */
static int write_overflow(struct sr_client *c, uint32_t slot, const struct sr_queued *queued)
{
    bool has_others = false;
    for (uint32_t word = 0; word < c->geometry->slot_words; word++)
        has_others |= c->overflowed[word] != 0;
    if (has_others && !sr_room_can_spare(&c->room, 2 * queued->overflow))
        return SHM_RING_TIMEOUT;
    char *base;
    int status = sr_overflow_map_to_write(area_of(c, slot, SR_REQUEST), queued->overflow, &base);
    if (status)
        return status;
    memcpy(base, queued->slot + queued->need.request, queued->overflow);
    sr_os_unmap(base, queued->overflow);
    c->overflowed[slot / 64] |= sr_bit(slot);
    return SHM_RING_OK;
}

/* Large objects that have been answered need not wait for their callers to give up their memory. */
static void free_answered_overflow(struct sr_client *c)
{
    for (uint32_t word = 0; word < c->geometry->slot_words; word++)
        for (uint64_t answered = c->overflowed[word] & ~sr_client_open(c, word); answered;) {
            uint32_t slot = word * 64 + sr_pop_bit(&answered);
            struct sr_call *call = c->call_in[slot];
            free_overflow(c, slot, false);
            if (call && !call->readers)
                move_reply(c, call);
        }
}

/* Answers a request that cannot be sent with the core's last error. */
static bool refuse(struct sr_client *c, struct sr_queued *queued)
{
    struct sr_call *call = queued->call;
    if (call) {
        if (!sr_reply_make_error(&call->moved, (struct sr_reply_head){.epoch = c->flags.epoch}))
            return false;
        call->queued = NULL;
        set_state(call, SR_CALL_MOVED);
        struct sr_doorbell own = c->endpoint.bell;
        sr_doorbell_ring(&own); /* another thread may be waiting for it */
    }
    sr_backlog_remove(&c->backlog, queued);
    return true;
}

static void stage_queued(struct sr_client *c)
{
    while (c->backlog.first) {
        struct sr_queued *queued = sr_backlog_next(&c->backlog);
        if (queued->overflow)
            free_answered_overflow(c);
        uint32_t slot = take_slot(c, queued->need);
        if (slot == NO_SLOT)
            return;
        int status = queued->overflow ? write_overflow(c, slot, queued) : SHM_RING_OK;
        if (status) {
            vacate(c, slot, true);
            if (status == SHM_RING_TIMEOUT || !refuse(c, queued))
                return;
            continue;
        }
        memcpy(slot_at(c, slot), queued->slot, queued->need.request);
        stage(c, slot, queued->call, queued->sharer);
        sr_backlog_remove(&c->backlog, queued);
    }
}

/* Tells the batcher how many threads and sharers have been answered, and are yet to ask again. */
static void announce_coming(struct sr_client *c)
{
    uint64_t coming = 0;
    for (uint32_t word = 0; (c->calls > 1 || c->sharers.count > 1) && word < SR_SLOT_WORDS; word++)
        for (uint64_t bits = c->may_ask_again[word] & ~sr_client_open(c, word); bits;) {
            const struct sr_call *call = c->call_in[word * 64 + sr_pop_bit(&bits)];
            coming += call->blocking || call->sharer->calls == 1;
        }
    if (c->sharers.idle) {
        uint64_t wait = atomic_load_explicit(&c->reader->max_wait, memory_order_relaxed);
        int64_t since = c->last_asked_at - SR_ACTIVE_TIME - (int64_t)sr_min(wait, INT64_MAX / 2);
        coming += sr_sharers_idle_since(&c->sharers, since);
    }
    atomic_store_explicit(&c->block->coming, (uint32_t)sr_min(coming, SR_MAX_SLOTS - 1),
                          memory_order_relaxed);
}

static void open_staged_slots(struct sr_client *c)
{
    announce_coming(c);
    /* One store for each run of slots in a word, so that none shows before an earlier one. */
    for (uint32_t i = 0; i < c->staged; i++) {
        uint32_t word = c->staged_slots[i] / 64u;
        c->published[word] ^= sr_bit(c->staged_slots[i]);
        if (i + 1 < c->staged && c->staged_slots[i + 1] / 64u == word)
            continue;
        /* [ask] pairs with [notice]: the requests are visible before the bits that open them. */
        atomic_store_explicit(&c->block->asked[word], c->published[word], memory_order_release);
    }
    c->staged = 0;
    ring(c);
}

void sr_client_publish(struct sr_client *c)
{
    stage_queued(c);
    if (c->staged)
        open_staged_slots(c);
    set_backlog(c, c->backlog.first);
    leave_room_if_idle(c);
}

void sr_client_publish_later(struct sr_client *c) { set_backlog(c, true); }

/* Gives the call a slot, or else private memory in which to wait for one. An object that no slot
 * has room for always starts in private memory, as it goes on to the area of the slot that it gets.
 */
static int find_place(struct sr_client *c, struct sr_call *call, uint64_t size)
{
    const struct sr_geometry *g = c->geometry;
    const struct sr_record *record = sr_request_record(g, call->head.method);
    uint64_t overflow = 0;
    if (record->is_object && size > sr_object_room(record)) {
        overflow = size - SR_OBJECT_HEAD;
        size = SR_OBJECT_HEAD;
    }
    struct sr_need need = {
        .request = g->request_at + (call->head.operation == SR_CALL ? size : 0),
        .reply =
            sizeof(struct sr_reply_head) + sr_max(sr_reply_bytes(g, &call->head), SR_ERROR_BYTES),
    };
    call->slot = c->backlog.first || overflow ? NO_SLOT : take_slot(c, need);
    if (call->slot != NO_SLOT) {
        call->request = slot_at(c, call->slot) + g->request_at;
        return SHM_RING_OK;
    }
    int status = sr_room_guarantee(&c->room, need);
    if (status)
        return status;
    if (!(call->queued = malloc(sizeof *call->queued + need.request + overflow)))
        return sr_fail_segment(ENOMEM, "out of memory");
    *call->queued = (struct sr_queued){.call = call, .need = need, .overflow = overflow};
    call->request = call->queued->slot + g->request_at;
    return SHM_RING_OK;
}

int sr_call_begin(struct sr_client *c, struct sr_call *call, struct sr_request_head head,
                  uint64_t size)
{
    bool sets_params = head.operation == SR_SET_PARAMS;
    *call = (struct sr_call){.head = head};
    int status = sr_room_enter(&c->room);
    if (!status && sets_params)
        status = sr_room_hold_params(&c->room, head.rows);
    if (status || (status = find_place(c, call, size))) {
        leave_room_if_idle(c);
        return status;
    }
    if (sets_params)
        call->request = c->lane + c->geometry->params_at;
    set_state(call, SR_CALL_FILLING);
    c->calls++;
    return SHM_RING_OK;
}

void sr_call_send(struct sr_client *c, struct sr_call *call)
{
    struct sr_queued *queued = call->queued;
    char *slot = queued ? queued->slot : slot_at(c, call->slot);
    uint64_t sharer = call->sharer ? call->sharer->number : 0;
    if (call->sharer)
        sr_sharers_begin_call(&c->sharers, call->sharer);
    if (sr_has_flags(c->geometry, &call->head))
        sr_flags_send(&c->flags, &call->head, sr_slot_flags(slot));
    call->head.asked_at = c->last_asked_at = (int64_t)sr_max(sr_os_now(), c->last_asked_at + 1);
    call->head.epoch = c->flags.epoch;
    call->head.params_rows = c->flags.params_rows;
    memcpy(slot, &call->head, sizeof call->head);
    if (!queued) {
        stage(c, call->slot, call, sharer);
        return;
    }
    queued->sharer = sharer;
    sr_backlog_add(&c->backlog, queued, call->sharer);
    set_state(call, SR_CALL_QUEUED);
    set_backlog(c, true);
}

/* Brings a reply that is an object into one piece, and notes how large it can be. */
static int fetch_object(struct sr_client *c, struct sr_call *call)
{
    const struct sr_record *record = &c->geometry->records[sr_reply_side(&call->head)];
    if (!record->is_object)
        return SHM_RING_OK;
    if (!call->moved.data && !call->readers &&
        sr_reply_overflows(c->geometry, &call->head, slot_at(c, call->slot)) &&
        !move_reply(c, call))
        return sr_fail_segment(ENOMEM, "out of memory");
    call->object_bytes = sr_max(call->moved.overflow, sr_object_room(record) - SR_OBJECT_HEAD);
    return SHM_RING_OK;
}

int sr_call_collect(struct sr_client *c, struct sr_call *call, const char **reply)
{
    int status = c->geometry->has_objects ? fetch_object(c, call) : SHM_RING_OK;
    if (status)
        return status;
    const char *at =
        call->moved.data ? call->moved.data : slot_at(c, call->slot) + c->geometry->reply_head_at;
    struct sr_reply_head head = *(const volatile struct sr_reply_head *)at;
    *reply = at + sizeof head;
    if (head.error_bytes >= SR_ERROR_BYTES)
        return sr_damaged(c->endpoint.segment->name, "a reply's length is out of range");
    /* It stays uncollected, so that it ends as any call does whose time is up. */
    if ((call->passed_over = head.passed_over))
        return sr_fail(SHM_RING_TIMEOUT, "'%s' is too busy to reply in time",
                       c->endpoint.segment->name);
    bool settles = !call->collected && sr_has_flags(c->geometry, &call->head);
    call->collected = true;
    status = settles ? sr_flags_settle(&c->flags, &call->head, &head) : SHM_RING_OK;
    if (status)
        return status;
    if (head.error_bytes)
        return sr_fail(SHM_RING_REMOTE_ERROR, "%.*s", (int)head.error_bytes, *reply);
    if (call->head.operation == SR_CALL)
        c->version = (int64_t)head.version;
    return SHM_RING_OK;
}

void sr_call_forget(struct sr_call *call)
{
    if (call->state == SR_CALL_FILLING)
        free(call->queued);
    free(call->moved.data);
    call->moved.data = NULL;
    set_state(call, SR_CALL_ENDED);
}

/* A control request is never withdrawn: the row flags already count on it. */
static void withdraw(struct sr_client *c, const struct sr_call *call)
{
    if (call->head.operation != SR_CALL || sr_call_is_answered(c, call))
        return;
    set_withdrawn(c, call->slot, true);
    /* [withdraw fence] is the ring's: the bit is out before the caller hears that it gave up. */
    ring(c);
}

void sr_call_end(struct sr_client *c, struct sr_call *call, bool deliver)
{
    enum sr_call_state state = call->state;
    if (state == SR_CALL_ENDED)
        return;
    bool was_sent = state != SR_CALL_FILLING;
    bool withdraws = state == SR_CALL_SENT && !call->collected && !deliver;
    /* A withdrawal may come too late, and the client cannot tell, so the state is in doubt. */
    if (was_sent && (!call->collected || call->reply_lost) &&
        sr_has_flags(c->geometry, &call->head))
        sr_flags_take_back(&c->flags, &call->head, state != SR_CALL_QUEUED || deliver);
    if (withdraws)
        withdraw(c, call);
    if (state == SR_CALL_QUEUED && deliver)
        call->queued->call = NULL;
    else if (state == SR_CALL_QUEUED)
        sr_backlog_remove(&c->backlog, call->queued);
    else if (state != SR_CALL_MOVED && !call->queued)
        vacate(c, call->slot, !was_sent || call->collected);
    if (c->geometry->has_objects)
        take_back_abandoned(c);
    if (was_sent && call->sharer)
        sr_sharers_end_call(&c->sharers, call->sharer, call->collected);
    sr_call_forget(call);
    c->calls--;
    if (c->backlog.first || state == SR_CALL_QUEUED || withdraws)
        sr_client_publish(c);
    leave_room_if_idle(c);
}

static bool is_of(uint64_t number, const struct sr_sharer *sharer)
{
    return number && (!sharer || number == sharer->number);
}

bool sr_client_has_unanswered(const struct sr_client *c, const struct sr_sharer *sharer)
{
    for (uint32_t word = 0; word < c->geometry->slot_words; word++)
        for (uint64_t open = sr_client_open(c, word) & ~c->withdrawn[word]; open;)
            if (is_of(c->sharer_in[word * 64 + sr_pop_bit(&open)], sharer))
                return true;
    return sharer ? sharer->queued : c->backlog.first != NULL;
}

void sr_client_drop_queued(struct sr_client *c, const struct sr_sharer *sharer)
{
    for (struct sr_queued *queued = c->backlog.first, *next; queued && (!sharer || sharer->queued);
         queued = next) {
        next = queued->next;
        if (!queued->call && is_of(queued->sharer, sharer))
            sr_backlog_remove(&c->backlog, queued);
    }
    sr_client_publish(c);
}

void sr_client_remove_sharer(struct sr_client *c, struct sr_sharer *sharer)
{
    sr_backlog_disown(&c->backlog, sharer);
    sr_sharers_leave(&c->sharers, sharer);
    if (atomic_load_explicit(&c->block->coming, memory_order_relaxed)) {
        announce_coming(c); /* a batch may be waiting for it */
        ring(c);
    }
}
