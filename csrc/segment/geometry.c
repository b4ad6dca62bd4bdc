#include "geometry.h"

#include <string.h>

#include "../system/os.h"
#include "../system/status.h"

static const char TOO_LARGE[] = "one lane would be larger than the limit of 64 GiB";

static uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

/* A product that stops just past the limit, so that sums of products cannot overflow. */
static uint64_t times(uint64_t a, uint64_t b)
{
    uint64_t product;
    if (__builtin_mul_overflow(a, b, &product) || product > SR_MAX_LANE_BYTES)
        return SR_MAX_LANE_BYTES + 1;
    return product;
}

uint32_t sr_plan_fields(const struct sr_plan *plan)
{
    uint32_t count = 0;
    for (int side = 0; side < SR_SIDES; side++)
        count += plan->fields[side];
    return count;
}

static uint64_t fnv1a(uint64_t hash, const void *data, size_t size)
{
    for (const unsigned char *byte = data; size--; byte++)
        hash = (hash ^ *byte) * UINT64_C(0x100000001b3);
    return hash;
}

uint64_t sr_plan_checksum(const struct sr_plan *plan, const void *spec, size_t size)
{
    return fnv1a(fnv1a(UINT64_C(0xcbf29ce484222325), plan, sizeof *plan), spec, size);
}

static const char *check_plan(const struct sr_plan *plan)
{
    bool channel = plan->kind == SR_CHANNEL;
    if (plan->kind >= SR_KINDS)
        return "its kind is unknown";
    if (plan->lanes < 1 || plan->lanes > SR_MAX_LANES)
        return "its number of lanes is out of range";
    if (plan->readers < 1 || plan->readers > (channel ? SR_MAX_READERS : 1))
        return "its number of readers is out of range";
    if (plan->rows > (channel ? SR_MAX_ROWS : 0))
        return "its number of rows is out of range";
    if (plan->page_bytes != sr_os_page_size())
        return "its page size is not this machine's";
    if (plan->text_bytes > SR_MAX_TEXT || plan->store_bytes > SR_MAX_SEGMENT_BYTES)
        return "its spec or weight store is too large";
    if (!channel && (plan->capacity < 1 || plan->capacity > SR_MAX_LANE_BYTES))
        return "its capacity is out of range";
    for (int side = 0; side < SR_SIDES; side++) {
        bool needed = channel ? side <= SR_REPLY : plan->kind == SR_RECORDS && side == SR_REQUEST;
        if (plan->fields[side] < (uint32_t)needed ||
            plan->fields[side] > (needed || channel ? SR_MAX_FIELDS : 0))
            return "its number of fields is out of range";
    }
    return NULL;
}

const char *sr_geometry_start(struct sr_geometry *g, const struct sr_plan *plan)
{
    const char *wrong = check_plan(plan);
    if (wrong)
        return wrong;
    *g = (struct sr_geometry){.plan = *plan, .readers_at = sizeof(struct sr_header)};
    g->blocks_at = g->readers_at + plan->readers * sizeof(struct sr_reader_block);
    g->fields_at = g->blocks_at + plan->lanes * sizeof(struct sr_lane_block);
    g->text_at = g->fields_at + sr_plan_fields(plan) * sizeof(struct sr_field);
    g->lanes_at = round_up(g->text_at + plan->text_bytes, plan->page_bytes);
    return NULL;
}

static bool is_known_dtype(const struct sr_field *field)
{
    unsigned size = field->item_bytes;
    if (size & (size - 1))
        return false;
    switch (field->kind) {
    case 'b':
        return size == 1;
    case 'i':
    case 'u':
        return size >= 1 && size <= 8;
    case 'f':
        return size >= 2 && size <= 16;
    case 'c':
        return size >= 8 && size <= 32;
    default:
        return false;
    }
}

static const char *lay_out_record(struct sr_record *record)
{
    uint64_t end = 0, widest = 1;
    for (uint32_t i = 0; i < record->count; i++) {
        const struct sr_field *field = &record->fields[i];
        if (!is_known_dtype(field) || field->dimensions > SR_MAX_DIMENSIONS ||
            !memchr(field->name, 0, sizeof field->name))
            return "a field is malformed";
        uint64_t size = field->item_bytes, extent = size;
        for (uint32_t axis = 0; axis < field->dimensions; axis++) {
            size = times(size, field->shape[axis]);
            extent = times(extent, sr_max(field->shape[axis], 1)); /* bounds an empty field too */
        }
        if (extent > SR_MAX_LANE_BYTES)
            return TOO_LARGE;
        uint64_t alignment = field->kind == 'c' ? field->item_bytes / 2u : field->item_bytes;
        record->spans[i] = (struct sr_span){round_up(end, alignment), size};
        end = record->spans[i].offset + size;
        widest = sr_max(widest, alignment);
    }
    record->size = round_up(end, widest);
    return NULL;
}

/* Each returns the bytes that a lane needs. */
static uint64_t lay_out_records(struct sr_geometry *g)
{
    g->unit_bytes = g->records[SR_REQUEST].size;
    g->units = g->limit = g->plan.capacity;
    g->tickets_at = round_up(times(g->units, sr_max(g->unit_bytes, 1)), 128);
    return g->tickets_at + (g->plan.lanes > 1 ? g->units * sizeof(uint64_t) : 0);
}

static uint64_t lay_out_messages(struct sr_geometry *g)
{
    g->framed = true;
    g->unit_bytes = sizeof(struct sr_frame);
    g->limit = sr_frame_units(g->plan.capacity);
    g->units = round_up(g->limit * g->unit_bytes, g->plan.page_bytes) / g->unit_bytes;
    return g->units * g->unit_bytes;
}

static uint64_t lay_out_channel(struct sr_geometry *g)
{
    const struct sr_record *records = g->records;
    g->max_rows = g->plan.rows ? g->plan.rows : 1;
    g->flagged = records[SR_STATE].count || records[SR_PARAMS].count;
    uint64_t request =
        times(g->max_rows, sr_max(records[SR_REQUEST].size, records[SR_PARAMS].size));
    uint64_t reply = times(g->max_rows, sr_max(records[SR_REPLY].size, records[SR_STATE].size));
    g->request_at = g->flagged ? round_up(g->max_rows, 128) : 0;
    g->reply_at = g->request_at + round_up(request, 128);
    return g->reply_at + sr_max(reply, SR_ERROR_BYTES);
}

const char *sr_geometry_finish(struct sr_geometry *g, const struct sr_field *fields,
                               struct sr_span *spans)
{
    for (int side = 0; side < SR_SIDES; side++) {
        uint32_t count = g->plan.fields[side];
        g->records[side] = (struct sr_record){.count = count, .fields = fields, .spans = spans};
        const char *wrong = lay_out_record(&g->records[side]);
        if (wrong)
            return wrong;
        fields += count;
        spans += count;
    }
    uint64_t needed = g->plan.kind == SR_CHANNEL   ? lay_out_channel(g)
                      : g->plan.kind == SR_RECORDS ? lay_out_records(g)
                                                   : lay_out_messages(g);
    if (needed > SR_MAX_LANE_BYTES)
        return TOO_LARGE;
    g->lane_bytes = round_up(needed, g->plan.page_bytes);
    g->store_at = g->lanes_at + g->plan.lanes * g->lane_bytes;
    g->total = g->store_at + (g->framed ? 0 : g->plan.store_bytes);
    return g->total > SR_MAX_SEGMENT_BYTES ? "it would be larger than the limit of 4 TiB" : NULL;
}
