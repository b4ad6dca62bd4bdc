#include "waiter.h"

/* A probe walks the locks of all seats, so those who wait for long trust one that is this fresh. */
#define PROBE_LIFE (50 * SR_MS)

void sr_waiter_begin(struct sr_waiter *w, struct sr_client *c, const struct sr_call *call)
{
    *w = (struct sr_waiter){c->endpoint, c, call, .reply = (char *)c,
                            .death_seen_at = c->death_seen_at};
}

void sr_waiter_end(struct sr_waiter *w)
{
    w->endpoint.backoff.began = 0;
    w->client->endpoint = w->endpoint;
    w->client->death_seen_at = w->death_seen_at;
}

int sr_waiter_aim(struct sr_waiter *w)
{
    struct sr_client *c = w->client;
    bool sound = true;
    for (uint32_t word = 0; word < c->geometry->slot_words; word++) {
        uint64_t open = sr_client_open(c, word);
        w->answered[word] = open ^ c->asked[word];
        sound &=
            !(open & ~c->taken[word]) && atomic_load(&c->block->asked[word]) == c->published[word];
    }
    if (!sound)
        return sr_damaged(c->endpoint.segment->name, "a lane's cursors are out of range");
    sr_client_publish(c);
    w->state = w->call ? w->call->state : SR_CALL_ENDED;
    bool sent = w->state == SR_CALL_SENT;
    w->first_word = sent ? w->call->slot / 64 : 0;
    w->end_word = sent ? w->first_word + 1 : c->geometry->slot_words;
    w->mask = sent ? sr_bit(w->call->slot) : UINT64_MAX;
    if (sent) {
        w->answered[w->first_word] = ~c->asked[w->first_word];
        w->reply = c->lane + w->call->slot * c->geometry->slot_bytes + c->geometry->reply_head_at;
    }
    return SHM_RING_OK;
}

static bool has_news(struct sr_endpoint *endpoint)
{
    const struct sr_waiter *w = (struct sr_waiter *)endpoint;
    const _Atomic uint64_t *answered = w->client->block->answered;
    __builtin_prefetch(w->reply); /* so that its cache miss and the bit's overlap */
    for (uint32_t word = w->first_word; word < w->end_word; word++)
        if ((atomic_load_explicit(&answered[word], memory_order_acquire) ^ w->answered[word]) &
            w->mask)
            return true;
    /* Another thread may have moved the reply out and used the slot again, which flips the bit
     * back. It changed the call's state before that, so look at the state second. */
    return w->call && w->call->state != w->state;
}

static int check_batcher(const struct sr_waiter *w, bool probe)
{
    const struct sr_segment *segment = w->endpoint.segment;
    return sr_reader_check(segment, w->endpoint.place.index % segment->geometry.plan.readers,
                           probe);
}

static int batcher_gone(struct sr_endpoint *endpoint, bool probe)
{
    struct sr_waiter *w = (struct sr_waiter *)endpoint;
    _Atomic int64_t *seen_alive_at = &w->client->reader->seen_alive_at;
    int64_t now = sr_os_now();
    w->began = w->began ? w->began : now;
    bool patient = now - w->began > SR_PATIENT_TIME;
    if (patient && (uint64_t)now - (uint64_t)atomic_load(seen_alive_at) < PROBE_LIFE)
        probe = false;
    int status = sr_channel_check(endpoint->segment, probe);
    if (status)
        return status;
    status = check_batcher(w, probe);
    if (status == SHM_RING_PEER_DIED && endpoint->segment->geometry.plan.store_bytes) {
        w->death_seen_at = w->death_seen_at ? w->death_seen_at : now;
        return now - w->death_seen_at < SR_OWNER_TIME ? SHM_RING_OK : status;
    }
    w->death_seen_at = 0;
    if (!status && probe && patient)
        atomic_store(seen_alive_at, now);
    return status;
}

int sr_waiter_wait(struct sr_waiter *w, int64_t deadline)
{
    static const struct sr_goal news = {has_news, batcher_gone};
    return sr_endpoint_wait(&w->endpoint, &news, deadline);
}

int sr_waiter_give_up(const struct sr_waiter *w)
{
    int status = w->death_seen_at ? check_batcher(w, false) : SHM_RING_OK;
    return status
               ? status
               : sr_fail(SHM_RING_TIMEOUT, "no reply from '%s' in time", w->endpoint.segment->name);
}
