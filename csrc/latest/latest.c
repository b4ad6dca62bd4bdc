/* An endpoint's life, and its waits. */
#include "buffer.h"

static void dispose(struct sr_endpoint *endpoint)
{
    struct sr_latest *l = (struct sr_latest *)endpoint;
    for (uint32_t i = 0; i < SR_LATEST_BUFFERS; i++) {
        sr_os_unlock(&l->views[i].pin);
        sr_buffer_unmap(&l->views[i]);
    }
    sr_os_unlock(&l->writer_lock);
}

int sr_latest_new(const struct sr_segment *segment, struct sr_endpoint **endpoint)
{
    uint32_t kind = segment->geometry.plan.kind;
    if (!sr_is_latest(kind))
        return sr_fail(SHM_RING_MISUSE, "'%s' is a %s, not a Latest", segment->name,
                       sr_kind_name(kind));
    int status = sr_endpoint_new_seatless(segment, sizeof(struct sr_latest), endpoint);
    if (status)
        return status;
    struct sr_latest *l = (struct sr_latest *)*endpoint;
    l->endpoint.dispose = dispose;
    l->table = sr_latest_table_of(segment);
    l->readers = sr_doorbell_of_reader(segment, 0);
    return SHM_RING_OK;
}

static int creator_gone(struct sr_endpoint *endpoint, bool probe)
{
    return sr_channel_check(endpoint->segment, probe);
}

static bool has_news(struct sr_endpoint *endpoint)
{
    const struct sr_latest *l = (struct sr_latest *)endpoint;
    return sr_latest_version(l) > l->awaited_after;
}

int sr_latest_wait(struct sr_latest *l, uint64_t after, int64_t deadline)
{
    static const struct sr_goal news = {has_news, creator_gone};
    l->awaited_after = after;
    int status = sr_endpoint_wait(&l->endpoint, &news, deadline);
    if (status == SHM_RING_TIMEOUT)
        return sr_fail(status, "Latest '%s' has no new value", l->endpoint.segment->name);
    return status;
}

/* A writer that dies makes no news, so a turn is also tried for by the clock. */
static bool may_have_turn(struct sr_endpoint *endpoint)
{
    return has_news(endpoint) || sr_os_now() >= ((struct sr_latest *)endpoint)->retry_at;
}

int sr_latest_await_turn(struct sr_latest *l, int64_t deadline)
{
    static const struct sr_goal turn = {may_have_turn, creator_gone};
    int status = sr_endpoint_wait(&l->endpoint, &turn, deadline);
    if (status == SHM_RING_TIMEOUT)
        return sr_fail(status, "other writers hold every buffer of '%s'",
                       l->endpoint.segment->name);
    return status;
}

int sr_latest_check(struct sr_latest *l) { return sr_endpoint_check(&l->endpoint, creator_gone); }

int sr_latest_check_after(struct sr_latest *l, uint64_t seen)
{
    if (sr_latest_version(l) > seen)
        return SHM_RING_OK;
    int status = sr_latest_check(l);
    return status && sr_latest_version(l) > seen ? SHM_RING_OK : status;
}
