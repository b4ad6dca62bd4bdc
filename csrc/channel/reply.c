#include "reply.h"

#include <errno.h>
#include <stdlib.h>

uint64_t sr_reply_bytes(const struct sr_geometry *g, const struct sr_request_head *request)
{
    const struct sr_record *record = &g->records[sr_reply_side(request)];
    if (record->is_object)
        return sr_object_room(record);
    struct sr_extent extent = {request->rows, request->length};
    return sr_payload_offset(record, extent, record->count);
}

static struct sr_reply_head head_in(const struct sr_geometry *g, const char *slot)
{
    return *(const volatile struct sr_reply_head *)(slot + g->reply_head_at);
}

/* Returns the size of a reply that lies in the slot's area, or else 0. */
static uint64_t overflow_of(const struct sr_geometry *g, const struct sr_request_head *request,
                            const char *slot, struct sr_reply_head head)
{
    const struct sr_record *record = &g->records[sr_reply_side(request)];
    if (!record->is_object || head.error_bytes || head.passed_over || head.state_lost)
        return 0;
    uint64_t size = sr_object_size(slot + g->reply_at);
    return sr_object_fits(record, size) ? 0 : size;
}

bool sr_reply_overflows(const struct sr_geometry *g, const struct sr_request_head *request,
                        const char *slot)
{
    return overflow_of(g, request, slot, head_in(g, slot));
}

/* Returns where the payload goes, or NULL. */
static char *make_reply(struct sr_moved *moved, struct sr_reply_head head, uint64_t size)
{
    if (!(moved->data = malloc(sizeof head + size)))
        return NULL;
    memcpy(moved->data, &head, sizeof head);
    return moved->data + sizeof head;
}

static bool copy_reply(struct sr_moved *moved, struct sr_reply_head head, const char *from,
                       uint64_t size)
{
    char *payload = make_reply(moved, head, size);
    if (payload)
        memcpy(payload, from, size);
    return payload;
}

bool sr_reply_make_error(struct sr_moved *moved, struct sr_reply_head head)
{
    head.error_bytes = (uint32_t)strlen(sr_error_text());
    return copy_reply(moved, head, sr_error_text(), head.error_bytes);
}

static bool move_overflow(struct sr_moved *moved, struct sr_reply_head head, struct sr_area area,
                          uint64_t size)
{
    char *base, *payload = NULL;
    if (!sr_overflow_map_to_read(area, size, &base)) {
        if ((payload = make_reply(moved, head, SR_OBJECT_HEAD + size))) {
            memcpy(payload, &size, SR_OBJECT_HEAD);
            memcpy(payload + SR_OBJECT_HEAD, base, size);
            moved->overflow = size;
        } else {
            sr_fail_segment(ENOMEM, "this process has no memory for the reply");
        }
        sr_os_unmap(base, size);
    }
    if (!payload && !sr_reply_make_error(moved, head))
        return false;
    sr_overflow_free(area);
    return true;
}

/* The copy is as long as its own head says, whatever happens to the slot's meanwhile. */
bool sr_reply_move(struct sr_moved *moved, const struct sr_request_head *request, const char *slot,
                   struct sr_area area)
{
    const struct sr_geometry *g = &area.segment->geometry;
    struct sr_reply_head head = head_in(g, slot);
    uint64_t overflow = overflow_of(g, request, slot, head);
    if (overflow)
        return move_overflow(moved, head, area, overflow);
    uint64_t size =
        head.error_bytes ? sr_min(head.error_bytes, SR_ERROR_BYTES) : sr_reply_bytes(g, request);
    return copy_reply(moved, head, slot + g->reply_at, size);
}
