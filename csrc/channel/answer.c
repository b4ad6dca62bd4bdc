#include "answer.h"

/* One fence for all of them, and one system call for each 32 seats among which somebody sleeps. */
static void wake(struct sr_batcher *b, const struct sr_requests *members)
{
    uint32_t bits[SR_MAX_LANES / 32];
    uint32_t groups = (b->opened * b->geometry->plan.readers + 31) / 32;
    groups = (uint32_t)sr_min(groups, SR_MAX_LANES / 32);
    memset(bits, 0, groups * sizeof *bits);
    sr_doorbell_fence();
    for (struct sr_request *request = members->first; request; request = request->next)
        if (sr_doorbell_is_due(&request->caller->client))
            bits[request->caller->index / 32] |= request->caller->client.bit;
    for (uint32_t group = 0; group < groups; group++)
        if (bits[group])
            sr_doorbell_wake(&b->endpoint.segment->header->bells[group], bits[group]);
}

/* It looks at the bit anew, since a call most often times out while its batch runs. */
static void free_overflow_if_withdrawn(const struct sr_batcher *b, const struct sr_request *request)
{
    _Atomic uint64_t *withdrawn = &request->caller->block->withdrawn[request->index / 64];
    /* As for [heed], the bit is about this request, and stays set for as long as that is open. */
    if (atomic_load_explicit(withdrawn, memory_order_relaxed) & sr_bit(request->index)) {
        sr_overflow_free(sr_batcher_area(b, request, SR_REQUEST));
        sr_overflow_free(sr_batcher_area(b, request, SR_REPLY));
    }
}

static void publish(struct sr_batcher *b, struct sr_requests *members, struct sr_reply_head head)
{
    int64_t now = sr_os_now();
    head.version = b->version;
    head.epoch = b->epoch;
    for (struct sr_request *request = members->first; request; request = request->next) {
        struct sr_caller *caller = request->caller;
        uint32_t word = request->index / 64u;
        uint32_t latency = sr_magnitude((uint64_t)now - (uint64_t)request->head.asked_at);
        if (request->head.operation == SR_CALL && !sr_request_is_withdrawn(request) &&
            !head.passed_over)
            sr_count(&b->block->latencies[sr_min(latency, SR_LATENCY_COUNTERS - 1)], 1);
        if (b->geometry->has_objects)
            free_overflow_if_withdrawn(b, request);
        memcpy(request->slot + b->geometry->reply_head_at, &head, sizeof head);
        caller->answered[word] ^= sr_bit(request->index);
        caller->withdrawn[word] &= ~sr_bit(request->index);
        caller->answered_at = now;
        caller->open--;
        if (request->next && request->next->caller == caller && request->next->index / 64u == word)
            continue;
        /* [answer] pairs with [collect]: the replies are visible before the bits that close them.
         */
        atomic_store_explicit(&caller->block->answered[word], caller->answered[word],
                              memory_order_release);
    }
    wake(b, members);
    *members = (struct sr_requests){0};
}

void sr_answer(struct sr_batcher *b, struct sr_requests *members)
{
    publish(b, members, (struct sr_reply_head){0});
}

static void publish_text(struct sr_batcher *b, struct sr_requests *members, const char *text,
                         size_t size)
{
    size = sr_min(size, SR_ERROR_BYTES - 1);
    for (struct sr_request *request = members->first; request; request = request->next)
        memcpy(request->slot + b->geometry->reply_at, text, size);
    publish(b, members, (struct sr_reply_head){.error_bytes = (uint32_t)size});
}

void sr_answer_error(struct sr_batcher *b, struct sr_requests *members, const char *text,
                     size_t size)
{
    sr_count(&b->block->counters[SR_COUNT_ERRORS], members->count);
    publish_text(b, members, text, size);
}

void sr_answer_unwanted(struct sr_batcher *b, struct sr_requests *members)
{
    static const char WITHDRAWN[] = "this request was withdrawn";
    publish_text(b, members, WITHDRAWN, sizeof WITHDRAWN - 1);
}

void sr_answer_passed_over(struct sr_batcher *b, struct sr_requests *members)
{
    publish(b, members, (struct sr_reply_head){.passed_over = true});
}

void sr_answer_state_lost(struct sr_batcher *b, struct sr_requests *members)
{
    publish(b, members, (struct sr_reply_head){.state_lost = true});
}
