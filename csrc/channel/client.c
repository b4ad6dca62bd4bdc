#include "client.h"

#include <errno.h>
#include <stdlib.h>

#include "flags.h"

enum { NO_SLOT = SR_MAX_SLOTS };

/* A client can do without more slots, so it leaves this much of /dev/shm to those who cannot. */
#define RESERVE_BYTES (UINT64_C(16) << 20)
#define GROWTH_PAUSE (1000 * SR_MS)

static char *slot_at(const struct sr_client *c, uint32_t slot)
{
    return c->lane + slot * c->geometry->slot_bytes;
}

static uint64_t lane_offset(const struct sr_client *c)
{
    return (uint64_t)(c->lane - sr_segment_at(c->endpoint.segment, 0));
}

static void set_state(struct sr_call *call, enum sr_call_state state)
{
    atomic_store_explicit(&call->state, state, memory_order_relaxed);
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

static void dispose(struct sr_endpoint *endpoint)
{
    struct sr_client *c = (struct sr_client *)endpoint;
    const struct sr_geometry *g = c->geometry;
    for (struct sr_parcel *parcel = c->first_parcel, *next; parcel; parcel = next) {
        next = parcel->next;
        free(parcel);
    }
    if (g->slots > 1 && sr_os_holds(&endpoint->lock) && !sr_open_slots(c->block))
        sr_os_deallocate(endpoint->segment->fd, lane_offset(c) + g->opening_bytes,
                         g->lane_bytes - g->opening_bytes);
}

int sr_client_new(const struct sr_segment *segment, struct sr_endpoint **endpoint)
{
    const struct sr_geometry *g = &segment->geometry;
    if (g->plan.kind != SR_CHANNEL)
        return sr_fail(SHM_RING_MISUSE, "'%s' is a ring, not a channel", segment->name);
    size_t flags = g->flagged ? g->max_rows : 0;
    int status = sr_endpoint_new(segment, (struct sr_place){0},
                                 sizeof(struct sr_client) + 2 * flags, endpoint);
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
    c->allocated = 1;
    c->version = -1;
    /* Nothing of the seat's last holder reaches this one. */
    memset(c->flags, SR_ROW_RESET | SR_ROW_DEFAULT_PARAMS, flags);
    for (uint32_t word = 0; word < g->slot_words; word++) {
        c->asked[word] = c->published[word] = atomic_load(&c->block->asked[word]);
        c->taken[word] = c->abandoned[word] = sr_client_open(c, word);
    }
    if (sr_client_is_behind(c))
        ring(c); /* it may have died before it could */
    return SHM_RING_OK;
}

bool sr_client_is_behind(const struct sr_client *c)
{
    for (uint32_t word = 0; !c->calls && word < c->geometry->slot_words; word++)
        if (c->abandoned[word] && c->abandoned[word] & sr_client_open(c, word))
            return true;
    return false;
}

static bool grow(struct sr_client *c, uint32_t slots)
{
    uint64_t slot_bytes = c->geometry->slot_bytes, size = (slots - c->allocated) * slot_bytes;
    int fd = c->endpoint.segment->fd;
    if (sr_os_now() < c->grow_after)
        return false;
    if (sr_os_free_bytes(fd) >= RESERVE_BYTES + size &&
        !sr_os_allocate(fd, lane_offset(c) + c->allocated * slot_bytes, size))
        c->allocated = slots;
    else
        c->grow_after = sr_os_now() + GROWTH_PAUSE;
    return c->allocated == slots;
}

static uint32_t take_free_slot(struct sr_client *c)
{
    for (uint32_t word = 0; word < c->geometry->slot_words; word++) {
        uint64_t done = c->abandoned[word] ? c->abandoned[word] & ~sr_client_open(c, word) : 0;
        c->abandoned[word] &= ~done;
        c->taken[word] &= ~done;
        uint64_t vacant = ~c->taken[word];
        if (!vacant)
            continue;
        uint32_t slot = word * 64 + sr_pop_bit(&vacant);
        if (slot >= c->geometry->slots || (slot >= c->allocated && !grow(c, slot + 1)))
            break;
        c->taken[word] |= sr_bit(slot);
        return slot;
    }
    return NO_SLOT;
}

static void vacate(struct sr_client *c, uint32_t slot, bool answered)
{
    c->call_in[slot] = NULL;
    c->blocking[slot / 64] &= ~sr_bit(slot);
    if (answered)
        c->taken[slot / 64] &= ~sr_bit(slot);
    else
        c->abandoned[slot / 64] |= sr_bit(slot);
}

/* The copy is as long as its own head says, whatever happens to the slot's meanwhile. */
static bool move_reply(struct sr_client *c, struct sr_call *call)
{
    const char *from = slot_at(c, call->slot) + c->geometry->reply_head_at;
    const struct sr_record *record = &c->geometry->records[sr_reply_side(&call->head)];
    struct sr_reply_head head = *(const volatile struct sr_reply_head *)from;
    struct sr_extent extent = {call->head.rows, call->head.length};
    uint64_t size = head.error_bytes ? sr_min(head.error_bytes, SR_ERROR_BYTES)
                                     : sr_payload_offset(record, extent, record->count);
    if (!(call->moved = malloc(sizeof head + size)))
        return false;
    memcpy(call->moved, &head, sizeof head);
    memcpy(call->moved + sizeof head, from + sizeof head, size);
    set_state(call, SR_CALL_MOVED);
    vacate(c, call->slot, true);
    return true;
}

static uint32_t take_slot(struct sr_client *c)
{
    uint32_t slot = take_free_slot(c);
    for (uint32_t word = 0; slot == NO_SLOT && word < c->geometry->slot_words; word++)
        for (uint64_t answered = c->taken[word] & ~sr_client_open(c, word); answered;) {
            struct sr_call *call = c->call_in[word * 64 + sr_pop_bit(&answered)];
            if (call && !call->readers && move_reply(c, call))
                return take_free_slot(c);
        }
    return slot;
}

static void stage(struct sr_client *c, uint32_t slot, struct sr_call *call)
{
    c->asked[slot / 64] ^= sr_bit(slot);
    c->staged_slots[c->staged++] = (uint8_t)slot;
    if (!call) {
        vacate(c, slot, false);
        return;
    }
    c->call_in[slot] = call;
    c->blocking[slot / 64] |= call->blocking ? sr_bit(slot) : 0;
    call->slot = slot;
    call->parcel = NULL;
    set_state(call, SR_CALL_SENT);
}

static void drop_parcel(struct sr_client *c, struct sr_parcel *parcel)
{
    *(parcel->previous ? &parcel->previous->next : &c->first_parcel) = parcel->next;
    *(parcel->next ? &parcel->next->previous : &c->last_parcel) = parcel->previous;
    free(parcel);
}

static void stage_parcels(struct sr_client *c)
{
    for (uint32_t slot; c->first_parcel && (slot = take_slot(c)) != NO_SLOT;) {
        struct sr_parcel *parcel = c->first_parcel;
        memcpy(slot_at(c, slot), parcel->slot, parcel->size);
        stage(c, slot, parcel->call);
        drop_parcel(c, parcel);
    }
}

void sr_client_publish(struct sr_client *c)
{
    stage_parcels(c);
    if (!c->staged)
        return;
    int coming = 0;
    for (uint32_t word = 0; c->calls > 1 && word < c->geometry->slot_words; word++)
        coming += __builtin_popcountll(c->blocking[word] & ~sr_client_open(c, word));
    atomic_store_explicit(&c->block->coming, (uint32_t)coming, memory_order_relaxed);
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

int sr_call_begin(struct sr_client *c, struct sr_call *call, struct sr_request_head head,
                  uint64_t size)
{
    const struct sr_geometry *g = c->geometry;
    *call = (struct sr_call){.head = head, .slot = c->first_parcel ? NO_SLOT : take_slot(c)};
    size = g->request_at + (head.operation == SR_CALL ? size : 0);
    if (call->slot == NO_SLOT) {
        if (!(call->parcel = malloc(sizeof *call->parcel + size)))
            return sr_fail_segment(ENOMEM, "out of memory");
        *call->parcel = (struct sr_parcel){.call = call, .size = size};
    }
    if (head.operation == SR_SET_PARAMS)
        call->request = c->lane + g->params_at;
    else
        call->request =
            (call->parcel ? call->parcel->slot : slot_at(c, call->slot)) + g->request_at;
    set_state(call, SR_CALL_FILLING);
    c->calls++;
    return SHM_RING_OK;
}

void sr_call_send(struct sr_client *c, struct sr_call *call)
{
    struct sr_parcel *parcel = call->parcel;
    char *slot = parcel ? parcel->slot : slot_at(c, call->slot);
    if (sr_has_flags(c->geometry, &call->head))
        sr_flags_send(c, &call->head, sr_slot_flags(slot));
    call->head.asked_at = c->last_asked_at = (int64_t)sr_max(sr_os_now(), c->last_asked_at + 1);
    call->head.epoch = c->epoch;
    call->head.params_rows = c->params_rows;
    memcpy(slot, &call->head, sizeof call->head);
    if (!parcel) {
        stage(c, call->slot, call);
        return;
    }
    parcel->previous = c->last_parcel;
    *(c->last_parcel ? &c->last_parcel->next : &c->first_parcel) = parcel;
    c->last_parcel = parcel;
    set_state(call, SR_CALL_QUEUED);
}

int sr_call_collect(struct sr_client *c, struct sr_call *call, const char **reply)
{
    const char *at =
        call->moved ? call->moved : slot_at(c, call->slot) + c->geometry->reply_head_at;
    struct sr_reply_head head = *(const volatile struct sr_reply_head *)at;
    *reply = at + sizeof head;
    if (head.error_bytes >= SR_ERROR_BYTES)
        return sr_damaged(c->endpoint.segment->name, "a reply's length is out of range");
    bool settles = !call->collected && sr_has_flags(c->geometry, &call->head);
    call->collected = true;
    int status = settles ? sr_flags_settle(c, &call->head, &head) : SHM_RING_OK;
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
        free(call->parcel);
    free(call->moved);
    call->moved = NULL;
    set_state(call, SR_CALL_ENDED);
}

void sr_call_end(struct sr_client *c, struct sr_call *call, bool deliver)
{
    enum sr_call_state state = call->state;
    if (state == SR_CALL_ENDED)
        return;
    if (state != SR_CALL_FILLING && !call->collected && sr_has_flags(c->geometry, &call->head))
        sr_flags_take_back(c, &call->head, state != SR_CALL_QUEUED || deliver);
    if (state == SR_CALL_QUEUED && deliver)
        call->parcel->call = NULL;
    else if (state == SR_CALL_QUEUED)
        drop_parcel(c, call->parcel);
    else if (state != SR_CALL_MOVED && !call->parcel)
        vacate(c, call->slot, state == SR_CALL_FILLING || call->collected);
    sr_call_forget(call);
    c->calls--;
    if (c->first_parcel)
        sr_client_publish(c);
}
