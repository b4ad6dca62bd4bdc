/* What a batcher knows of each client, and the lists that it keeps them in. */
#ifndef SR_CALLER_H
#define SR_CALLER_H

#include "../sync/doorbell.h"

/* The batcher's private view of one lane. */
struct sr_caller {
    struct sr_lane_block *block;
    char *lane;
    struct sr_doorbell client;
    struct sr_caller *next; /* in a queue or batch */
    uint64_t answered;
    int64_t asked_at, answered_at;
    uint32_t index, rows;
    enum sr_operation operation;
    bool ends_rerun; /* it is the last of a half that is to run again */
    bool open;       /* noticed, and not yet answered */
};

struct sr_callers {
    struct sr_caller *first, *last;
    uint32_t requests;
    uint64_t rows;
};

static inline void sr_callers_push(struct sr_callers *queue, struct sr_caller *caller)
{
    caller->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = caller;
    queue->last = caller;
    queue->requests++;
    queue->rows += caller->rows;
}

static inline struct sr_caller *sr_callers_pop(struct sr_callers *queue)
{
    struct sr_caller *caller = queue->first;
    queue->first = caller->next;
    queue->requests--;
    queue->rows -= caller->rows;
    return caller;
}

#endif
