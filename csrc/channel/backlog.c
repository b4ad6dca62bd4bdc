#include "backlog.h"

#include <stdlib.h>

/* A sharer with nothing in the queue does not wait behind another's whole backlog. It goes near the
 * front, but lets one older request pass, so the backlog moves too. */
void sr_backlog_add(struct sr_backlog *backlog, struct sr_queued *queued, struct sr_sharer *owner)
{
    struct sr_queued *previous = backlog->last;
    struct sr_queued *passes =
        backlog->last_early ? backlog->last_early->next : sr_backlog_first_fresh(backlog);
    if (owner && !owner->queued && passes && passes->next && backlog->early < SR_MAX_SLOTS) {
        previous = passes;
        queued->early = true;
        backlog->last_early = queued;
        backlog->early++;
    }
    if ((queued->owner = owner))
        owner->queued++;
    queued->previous = previous;
    queued->next = previous ? previous->next : NULL;
    *(previous ? &previous->next : &backlog->first) = queued;
    *(queued->next ? &queued->next->previous : &backlog->last) = queued;
}

void sr_backlog_remove(struct sr_backlog *backlog, struct sr_queued *queued)
{
    if (queued->owner)
        queued->owner->queued--;
    if (backlog->last_early == queued)
        backlog->last_early = queued->previous;
    if (backlog->last_stale == queued)
        backlog->last_stale = queued->previous;
    backlog->early -= queued->early;
    *(queued->previous ? &queued->previous->next : &backlog->first) = queued->next;
    *(queued->next ? &queued->next->previous : &backlog->last) = queued->previous;
    free(queued);
}

static bool is_stale(const struct sr_queued *queued, int64_t now)
{
    const struct sr_request_head *head = (const struct sr_request_head *)queued->slot;
    return head->patience_us && now - head->asked_at > (int64_t)head->patience_us * SR_US / 4;
}

/* In an overload, the oldest requests would reach the batcher with no time left. */
struct sr_queued *sr_backlog_next(struct sr_backlog *backlog)
{
    int64_t now = sr_os_now();
    struct sr_queued *queued;
    while ((queued = sr_backlog_first_fresh(backlog)) && is_stale(queued, now)) {
        backlog->last_stale = queued;
        backlog->last_early = NULL; /* so that none is put among the stale ones */
    }
    return queued ? queued : backlog->first;
}

void sr_backlog_disown(struct sr_backlog *backlog, struct sr_sharer *sharer)
{
    for (struct sr_queued *queued = backlog->last; sharer->queued; queued = queued->previous)
        if (queued->owner == sharer) {
            queued->owner = NULL;
            sharer->queued--;
        }
}

void sr_backlog_free(struct sr_backlog *backlog)
{
    for (struct sr_queued *queued = backlog->first, *next; queued; queued = next) {
        next = queued->next;
        free(queued);
    }
}
