#include "intake.h"

#include "answer.h"

#define TIDYING_PAUSE (500 * SR_MS)

static struct sr_requests list_of(struct sr_request *request)
{
    struct sr_requests list = {0};
    sr_requests_push(&list, request);
    return list;
}

static void watch(struct sr_batcher *b, const struct sr_caller *caller)
{
    uint32_t index = (uint32_t)(caller - b->callers);
    atomic_fetch_or(&b->block->watched[index / 64], sr_bit(index));
}

/* The last batcher may have died between clearing a lane's bit and looking again, so set each. */
static void open_new_lanes(struct sr_batcher *b)
{
    const struct sr_segment *segment = b->endpoint.segment;
    uint32_t used = sr_segment_lanes_used(segment), step = b->geometry->plan.readers;
    for (uint32_t i = b->endpoint.place.index + b->opened * step; i < used; i += step) {
        struct sr_caller *caller = &b->callers[b->opened];
        *caller = (struct sr_caller){.block = sr_segment_block(segment, i),
                                     .lane = sr_segment_lane(segment, i),
                                     .client = sr_doorbell_of_writer(segment, i),
                                     .index = i,
                                     .params_missed = b->epoch > 1};
        for (uint32_t word = 0; word < b->geometry->slot_words; word++)
            caller->noticed[word] = caller->answered[word] =
                atomic_load(&caller->block->answered[word]);
        watch(b, caller);
        b->opened++;
    }
}

static bool is_sound(const struct sr_geometry *g, const struct sr_request_head *head)
{
    if (head->rows > g->max_rows || (!g->plan.rows && head->rows != 1) ||
        head->method > g->plan.methods ||
        head->params_rows > (g->records[SR_PARAMS].count ? g->max_rows : 0))
        return false;
    const struct sr_record *record = sr_request_record(g, head->method);
    if (head->operation == SR_CALL)
        return record->count && head->length <= (record->arrays  ? record->max_length
                                                 : record->texts ? SR_MAX_LENGTH
                                                                 : 0);
    return !head->method && ((head->operation == SR_SET_PARAMS && g->records[SR_PARAMS].count) ||
                             (head->operation == SR_GET_STATE && g->records[SR_STATE].count));
}

static bool needs_lost_state(const struct sr_batcher *b, struct sr_request *request)
{
    const struct sr_request_head *head = &request->head;
    if (!b->geometry->records[SR_STATE].count || head->method || head->epoch == b->epoch)
        return false;
    for (uint32_t row = 0; row < head->rows; row++)
        if (!(sr_slot_flags(request->slot)[row] & SR_ROW_RESET))
            return true;
    return false;
}

static void enqueue(struct sr_batcher *b, struct sr_request *request)
{
    struct sr_requests alone;
    b->has_unwanted |= sr_request_is_withdrawn(request); /* while it waited for its params */
    if (needs_lost_state(b, request)) {
        alone = list_of(request);
        sr_answer_state_lost(b, &alone);
    } else if (request->head.operation != SR_CALL) {
        sr_requests_push(&b->controls, request);
    } else if (!request->head.rows) {
        sr_count(&b->block->counters[SR_COUNT_REQUESTS], 1);
        alone = list_of(request);
        sr_answer(b, &alone);
    } else if (request->inherited) {
        request->ends_rerun = true;
        sr_requests_push(&b->reruns, request);
    } else {
        if (!b->calls.first) {
            b->first_noticed = b->now;
            b->earliest_deadline = SR_NEVER;
        }
        sr_batcher_note_deadline(b, request);
        sr_requests_push(&b->calls, request);
    }
}

static void admit(struct sr_batcher *b, struct sr_request *request)
{
    struct sr_caller *caller = request->caller;
    caller->params_missed |= request->head.brings_params != 0;
    caller->params_missed &= request->head.params_rows > 0;
    if (caller->params_missed)
        sr_requests_push(&b->controls, request);
    else
        enqueue(b, request);
}

/* Copies a slot's head, and puts it among the new requests in the order of their asking. */
static void read_slot(struct sr_batcher *b, struct sr_caller *caller, uint32_t index,
                      struct sr_requests *found)
{
    const struct sr_geometry *g = b->geometry;
    if (index >= g->slots) {
        b->damaged = true;
        return;
    }
    struct sr_request *request = &b->requests[index * b->lanes + (caller - b->callers)];
    char *slot = caller->lane + index * g->slot_bytes;
    *request = (struct sr_request){.caller = caller, .slot = slot, .index = (uint8_t)index};
    request->head = *(const volatile struct sr_request_head *)slot;
    if (!is_sound(g, &request->head)) {
        b->damaged = true;
        return;
    }
    struct sr_request *previous = found->last;
    if (previous && previous->head.asked_at > request->head.asked_at) {
        previous = NULL;
        for (struct sr_request *r = found->first; r->head.asked_at <= request->head.asked_at;
             r = r->next)
            previous = r;
    }
    sr_requests_insert(found, previous, request);
    caller->open++;
}

/* The words are loaded one by one, so go round until none has news: then every request that was
 * asked before one of those found has been found too. */
static struct sr_requests notice(struct sr_batcher *b, struct sr_caller *caller)
{
    struct sr_requests found = {0};
    uint32_t words = b->geometry->slot_words;
    for (uint32_t word = 0, quiet = 0; quiet < words; word = word + 1 < words ? word + 1 : 0) {
        /* [notice] */
        uint64_t asked = atomic_load_explicit(&caller->block->asked[word], memory_order_acquire);
        uint64_t news = asked ^ caller->noticed[word];
        quiet = news ? 1 : quiet + 1;
        if (news & (caller->noticed[word] ^
                    caller->answered[word])) { /* open slots are not the client's */
            b->damaged = true;
            break;
        }
        caller->noticed[word] = asked;
        while (news)
            read_slot(b, caller, word * 64 + sr_pop_bit(&news), &found);
    }
    return found;
}

static void unwatch(struct sr_batcher *b, struct sr_caller *caller)
{
    uint32_t index = (uint32_t)(caller - b->callers);
    atomic_fetch_and_explicit(&b->block->watched[index / 64], ~sr_bit(index), memory_order_relaxed);
    /* [unwatch fence] pairs with [knock fence]: the cleared bit is out before the last look. */
    atomic_thread_fence(memory_order_seq_cst);
    for (uint32_t word = 0; word < b->geometry->slot_words; word++)
        if (atomic_load_explicit(&caller->block->asked[word], memory_order_relaxed) !=
            caller->noticed[word]) {
            /* [rewatch] */
            atomic_fetch_or(&b->block->watched[index / 64], sr_bit(index));
        }
}

static void heed_withdrawals(struct sr_batcher *b, struct sr_caller *caller)
{
    for (uint32_t word = 0; word < b->geometry->slot_words; word++) {
        /* [heed] comes after [notice], which is an acquire, and so sees each [renew] before it. */
        uint64_t bits = atomic_load_explicit(&caller->block->withdrawn[word], memory_order_relaxed);
        bits &= caller->noticed[word] ^ caller->answered[word];
        b->has_unwanted |= (bits & ~caller->withdrawn[word]) != 0;
        caller->withdrawn[word] |= bits;
    }
}

static void take_out_unwanted(struct sr_requests *list, struct sr_requests *unwanted)
{
    for (struct sr_request *previous = NULL, *request;
         (request = previous ? previous->next : list->first);) {
        if (!sr_request_is_withdrawn(request)) {
            previous = request;
            continue;
        }
        if (previous && request->ends_rerun)
            previous->ends_rerun = true;
        sr_requests_push(unwanted, sr_requests_remove(list, previous));
    }
}

static void pass_over_unwanted(struct sr_batcher *b)
{
    struct sr_requests unwanted = {0};
    take_out_unwanted(&b->calls, &unwanted);
    take_out_unwanted(&b->reruns, &unwanted);
    sr_answer_unwanted(b, &unwanted);
    b->has_unwanted = false;
}

static uint32_t scan_lane(struct sr_batcher *b, struct sr_caller *caller, int64_t active_since)
{
    if (!caller->open)
        __builtin_prefetch(caller->lane); /* so that its cache miss and the bit's overlap */
    for (struct sr_requests found = notice(b, caller); found.first;)
        admit(b, sr_requests_pop(&found));
    if (caller->open)
        heed_withdrawals(b, caller);
    bool active = caller->answered_at && caller->answered_at > active_since;
    if (active && caller->open)
        return atomic_load_explicit(&caller->block->coming, memory_order_relaxed) % SR_MAX_SLOTS;
    if (!active && !caller->open)
        unwatch(b, caller);
    return active;
}

static uint64_t watched(const struct sr_batcher *b, uint32_t word)
{
    /* Pairs with [knock]. A lane that was taken a moment ago is opened by the next scan. */
    uint64_t bits = atomic_load_explicit(&b->block->watched[word], memory_order_acquire);
    return word < b->opened / 64 ? bits : bits & (sr_bit(b->opened) - 1);
}

uint32_t sr_intake_scan(struct sr_batcher *b, int64_t active_since)
{
    uint32_t expected = 0;
    open_new_lanes(b);
    for (uint32_t word = 0; word * 64 < b->opened; word++)
        for (uint64_t bits = watched(b, word); bits;)
            expected += scan_lane(b, &b->callers[word * 64 + sr_pop_bit(&bits)], active_since);
    if (b->has_unwanted)
        pass_over_unwanted(b);
    return expected;
}

void sr_intake_forget_leavers(struct sr_batcher *b)
{
    for (uint32_t word = 0; word * 64 < b->opened; word++)
        for (uint64_t bits = watched(b, word); bits;) {
            struct sr_caller *caller = &b->callers[word * 64 + sr_pop_bit(&bits)];
            struct sr_place place = {.index = caller->index};
            if (sr_seat_read(b->endpoint.segment, place).state != SR_SEAT_ATTACHED)
                caller->answered_at = 0;
        }
}

void sr_intake_free_orphaned_objects(struct sr_batcher *b)
{
    const struct sr_segment *segment = b->endpoint.segment;
    if (!b->geometry->has_objects || b->now - b->tidied_at < TIDYING_PAUSE)
        return;
    b->tidied_at = b->now;
    for (struct sr_caller *caller = b->callers; caller < b->callers + b->opened; caller++) {
        uint32_t taken = sr_seat_read(segment, (struct sr_place){.index = caller->index}).taken;
        if (taken == caller->tidied)
            continue;
        if (sr_overflow_free_if_orphaned(segment, caller->index))
            caller->tidied = taken;
        else if (sr_open_slots(caller->block))
            watch(b, caller); /* its client may have died before it could knock */
    }
}

bool sr_batcher_inherit(struct sr_batcher *b)
{
    static const char FATAL[] = "the batcher died on this request: it was restarted, ran the "
                                "request again by itself, and died again";
    struct sr_requests guilty = {0};
    sr_count(&b->block->counters[SR_COUNT_RESTARTS], 1);
    open_new_lanes(b);
    for (struct sr_caller *caller = b->callers; caller < b->callers + b->opened; caller++)
        for (struct sr_requests found = notice(b, caller); found.first;) {
            struct sr_request *request = sr_requests_pop(&found);
            request->inherited = true;
            if (b->geometry->has_objects) /* the last batcher may have begun a reply */
                sr_overflow_free(sr_batcher_area(b, request, SR_REPLY));
            if (request->head.progress == SR_RERUN_ALONE)
                sr_requests_push(&guilty, request);
            else
                admit(b, request);
        }
    bool explained = guilty.first;
    sr_answer_error(b, &guilty, FATAL, sizeof FATAL - 1);
    return explained;
}

struct sr_control sr_batcher_control(const struct sr_batcher *b)
{
    const struct sr_request *request = b->controls.first;
    bool missed = request->caller->params_missed;
    return (struct sr_control){.operation = missed ? SR_SET_PARAMS
                                                   : (enum sr_operation)request->head.operation,
                               .rows = missed ? request->head.params_rows : request->head.rows,
                               .position = sr_batcher_position(b, request->caller),
                               .flags = missed ? NULL : sr_slot_flags(request->slot),
                               .params = request->caller->lane + b->geometry->params_at};
}

void sr_batcher_answer_control(struct sr_batcher *b, char *const *state)
{
    const struct sr_geometry *g = b->geometry;
    struct sr_request *request = sr_requests_pop(&b->controls);
    if (request->caller->params_missed) {
        request->caller->params_missed = false;
        enqueue(b, request);
        return;
    }
    if (request->head.operation == SR_GET_STATE)
        sr_record_pack(&g->records[SR_STATE], request->slot + g->reply_at, state, 0,
                       request->head.rows);
    struct sr_requests alone = list_of(request);
    sr_answer(b, &alone);
}
