/* Where everything is, worked out from a plan and kept in private memory.
 *
 * Creator and attacher run the same code, so no offset is ever read from a segment. */
#ifndef SR_GEOMETRY_H
#define SR_GEOMETRY_H

#include <stdbool.h>
#include <stddef.h>

#include "layout.h"

/* The memory that one client's requests may take, unless a single one needs more. */
#define SR_LANE_BUDGET (UINT64_C(32) << 20)

struct sr_span {
    uint64_t offset, size; /* both 0 for a ragged field */
    uint64_t item;         /* the bytes of one item of a ragged array */
};

/* One record. Its fixed fields are laid out as a C struct; payload.h places the ragged ones. */
struct sr_record {
    uint32_t count;
    uint64_t size;
    const struct sr_field *fields;
    struct sr_span *spans;
    uint32_t arrays, texts; /* how many fields are ragged */
    uint32_t max_length;    /* that all of its ragged arrays allow */
    bool is_object;         /* it counts as a text too */
};

struct sr_geometry {
    struct sr_plan plan;
    bool has_objects; /* some request or reply of the channel is one */
    struct sr_record records[SR_MAX_SIDES];
    uint64_t readers_at, blocks_at, fields_at, text_at, lanes_at, store_at, total;
    uint64_t lane_bytes;
    uint64_t opening_bytes; /* the part of a lane that is allocated when its seat is taken */

    /* A ring's cursors count units: records, or pieces of a message the size of a frame. */
    bool framed;
    uint64_t unit_bytes, units; /* the lane wraps after `units` */
    uint64_t limit;             /* the most units that may be unread */
    uint64_t tickets_at;        /* within a lane of records */

    /* A channel's lane: slots, then params. A slot: head, row flags and request; head and reply. */
    uint32_t max_rows, slots, slot_words;
    bool stateful; /* it has state or params, and so one slot */
    uint64_t slot_bytes, request_at, reply_head_at, reply_at, params_at;
};

/* Step one checks the plan and places all that precedes the lanes. Step two checks the fields and
 * places the rest; `spans` has room for one per field. Each returns NULL, or what is wrong. */
const char *sr_geometry_start(struct sr_geometry *geometry, const struct sr_plan *plan);
const char *sr_geometry_finish(struct sr_geometry *geometry, const struct sr_field *fields,
                               struct sr_span *spans);

static inline bool sr_is_ring(uint32_t kind)
{
    return kind == SR_RECORDS || kind == SR_BYTES || kind == SR_OBJECTS;
}

static inline bool sr_is_latest(uint32_t kind)
{
    return kind == SR_LATEST_RECORD || kind == SR_LATEST_OBJECT;
}

/* For messages. */
static inline const char *sr_kind_name(uint32_t kind)
{
    if (sr_is_ring(kind))
        return "ring";
    return sr_is_latest(kind) ? "Latest" : "channel";
}

static inline uint32_t sr_plan_sides(const struct sr_plan *plan)
{
    return SR_SIDES + 2 * plan->methods;
}

/* Method 0 is the plain call. Each method's reply is the side after its request. */
static inline uint32_t sr_request_side(uint32_t method)
{
    return method ? SR_SIDES + 2 * (method - 1) : SR_REQUEST;
}

uint32_t sr_plan_fields(const struct sr_plan *plan);

/* `spec` is the fields followed by the text. */
uint64_t sr_plan_checksum(const struct sr_plan *plan, const void *spec, size_t size);

static inline uint64_t sr_min(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline uint64_t sr_max(uint64_t a, uint64_t b) { return a > b ? a : b; }

static inline uint64_t sr_round_up(uint64_t value, uint64_t step)
{
    return (value + step - 1) / step * step;
}

/* The units that a message of `size` bytes takes, with its frame. */
static inline uint64_t sr_frame_units(uint64_t size)
{
    return 1 + (size + sizeof(struct sr_frame) - 1) / sizeof(struct sr_frame);
}

#endif
