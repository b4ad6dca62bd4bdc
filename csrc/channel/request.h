/* What a batcher knows of each client and request, and the lists that it keeps them in. */
#ifndef SR_REQUEST_H
#define SR_REQUEST_H

#include "slot.h"

/* The batcher's private view of one lane. */
struct sr_caller {
    struct sr_lane_block *block;
    char *lane;
    struct sr_doorbell client;
    uint64_t noticed[SR_SLOT_WORDS], answered[SR_SLOT_WORDS];
    uint64_t withdrawn[SR_SLOT_WORDS]; /* of the open ones, as far as it has seen */
    int64_t answered_at;
    uint32_t index;
    uint32_t tidied;    /* how often its seat had been taken when its areas were last freed */
    uint32_t open;      /* requests that were noticed, and not yet answered */
    bool params_missed; /* any that lie in its lane are yet to be loaded */
};

struct sr_request {
    struct sr_request *next; /* in a queue or batch */
    struct sr_caller *caller;
    char *slot;
    struct sr_request_head head; /* a copy, which has been checked */
    uint8_t index;               /* of the slot */
    bool inherited;              /* it was open when a batcher died, and so runs alone */
    bool ends_rerun;             /* it is the last of a batch that is to run again */
};

struct sr_requests {
    struct sr_request *first, *last;
    uint32_t count;
    uint64_t rows;
};

static inline struct sr_extent sr_request_extent(const struct sr_request *request)
{
    return (struct sr_extent){request->head.rows, request->head.length};
}

static inline bool sr_request_is_withdrawn(const struct sr_request *request)
{
    return request->caller->withdrawn[request->index / 64] & sr_bit(request->index);
}

/* Puts the request after `previous`, or first if that is NULL. */
static inline void sr_requests_insert(struct sr_requests *list, struct sr_request *previous,
                                      struct sr_request *request)
{
    struct sr_request **link = previous ? &previous->next : &list->first;
    request->next = *link;
    *link = request;
    if (!request->next)
        list->last = request;
    list->count++;
    list->rows += request->head.rows;
}

/* Takes out the request after `previous`, or the first if that is NULL. */
static inline struct sr_request *sr_requests_remove(struct sr_requests *list,
                                                    struct sr_request *previous)
{
    struct sr_request **link = previous ? &previous->next : &list->first, *request = *link;
    if (!(*link = request->next))
        list->last = previous;
    list->count--;
    list->rows -= request->head.rows;
    return request;
}

static inline void sr_requests_push(struct sr_requests *list, struct sr_request *request)
{
    sr_requests_insert(list, list->last, request);
}

static inline struct sr_request *sr_requests_pop(struct sr_requests *list)
{
    return sr_requests_remove(list, NULL);
}

#endif
