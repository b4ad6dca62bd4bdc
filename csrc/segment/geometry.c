#include "geometry.h"

#include <string.h>

#include "../system/os.h"
#include "../system/status.h"

static const char TOO_LARGE[] = "one lane would be larger than the limit of 64 GiB";

/* Slots take memory only as they are used, but addresses all the time. Large slots get more than a
 * client's budget of them, for the sake of small requests and of clients that share a seat, while
 * the whole channel stays within this. */
#define ADDRESS_BUDGET (UINT64_C(8) << 30)
enum { ENOUGH_LARGE_SLOTS = 64 };

/* A slot up to this size gets its memory with its seat, even if requests may need less of it. */
#define SMALL_SLOT (UINT64_C(64) << 10)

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
    uint32_t count = plan->method_fields;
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

static bool has_sound_counts(const struct sr_plan *plan)
{
    const uint32_t *fields = plan->fields;
    bool channel = plan->kind == SR_CHANNEL;
    bool has_record = plan->kind == SR_RECORDS || plan->kind == SR_LATEST_RECORD;
    uint32_t sides = channel ? SR_SIDES : has_record;
    for (uint32_t side = 0; side < SR_SIDES; side++)
        if (fields[side] > (side < sides ? SR_MAX_FIELDS : 0))
            return false;
    if ((sides == 1 && !fields[SR_REQUEST]) ||
        plan->method_fields > 2 * plan->methods * SR_MAX_FIELDS)
        return false;
    if (!channel || (fields[SR_REQUEST] && fields[SR_REPLY]))
        return true;
    /* A channel with methods may do without the plain call. */
    return plan->methods &&
           !(fields[SR_REQUEST] | fields[SR_REPLY] | fields[SR_STATE] | fields[SR_PARAMS]);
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
    if (plan->methods > (channel ? SR_MAX_METHODS : 0))
        return "its number of methods is out of range";
    return has_sound_counts(plan) ? NULL : "its number of fields is out of range";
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
    g->lanes_at = sr_round_up(g->text_at + plan->text_bytes, plan->page_bytes);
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

static void add_ragged(struct sr_record *record, uint32_t index, uint64_t item)
{
    const struct sr_field *field = &record->fields[index];
    bool array = field->ragged == SR_RAGGED_ARRAY;
    record->spans[index] = (struct sr_span){.item = array ? item : 0};
    if (!array)
        record->texts++;
    else if (!record->arrays++ || field->max < record->max_length)
        record->max_length = field->max;
}

static const char *lay_out_record(struct sr_record *record)
{
    uint64_t end = 0, widest = 1;
    for (uint32_t i = 0; i < record->count; i++) {
        const struct sr_field *field = &record->fields[i];
        if (!is_known_dtype(field) || field->dimensions > SR_MAX_DIMENSIONS ||
            !memchr(field->name, 0, sizeof field->name) || field->ragged >= SR_RAGGED_KINDS ||
            (field->ragged && (field->max < 1 || field->max > SR_MAX_LENGTH)))
            return "a field is malformed";
        uint64_t size = field->item_bytes, extent = size;
        for (uint32_t axis = 0; axis < field->dimensions; axis++) {
            size = times(size, field->shape[axis]);
            extent = times(extent, sr_max(field->shape[axis], 1)); /* bounds an empty field too */
        }
        if (extent > SR_MAX_LANE_BYTES)
            return TOO_LARGE;
        record->is_object = field->ragged == SR_RAGGED_OBJECT;
        if (record->is_object && (record->count > 1 || field->max < sizeof(uint64_t)))
            return "a field is malformed";
        if (field->ragged) {
            if (times(extent, field->max) > SR_MAX_LANE_BYTES)
                return TOO_LARGE;
            add_ragged(record, i, size);
            continue;
        }
        uint64_t alignment = field->kind == 'c' ? field->item_bytes / 2u : field->item_bytes;
        record->spans[i] = (struct sr_span){.offset = sr_round_up(end, alignment), .size = size};
        end = record->spans[i].offset + size;
        widest = sr_max(widest, alignment);
    }
    record->size = sr_round_up(end, widest);
    return NULL;
}

/* Each returns the bytes that a lane needs. */
static uint64_t lay_out_records(struct sr_geometry *g)
{
    g->unit_bytes = g->records[SR_REQUEST].size;
    g->units = g->limit = g->plan.capacity;
    g->tickets_at = sr_round_up(times(g->units, sr_max(g->unit_bytes, 1)), 128);
    return g->tickets_at + (g->plan.lanes > 1 ? g->units * sizeof(uint64_t) : 0);
}

static uint64_t lay_out_messages(struct sr_geometry *g)
{
    g->framed = true;
    g->unit_bytes = sizeof(struct sr_frame);
    g->limit = sr_frame_units(g->plan.capacity);
    g->units = sr_round_up(g->limit * g->unit_bytes, g->plan.page_bytes) / g->unit_bytes;
    return g->units * g->unit_bytes;
}

/* No less than any payload of the record can take; see payload.h. */
static uint64_t payload_room(const struct sr_record *record, uint64_t rows)
{
    uint64_t room = sr_round_up(times(rows, record->size), 16);
    for (uint32_t i = 0; i < record->count; i++)
        if (record->fields[i].ragged == SR_RAGGED_ARRAY)
            room += sr_round_up(times(rows * record->max_length, record->spans[i].item), 16);
        else if (record->fields[i].ragged)
            room += rows * (sizeof(uint32_t) + record->fields[i].max);
    return room;
}

static uint32_t count_slots(const struct sr_geometry *g)
{
    if (g->plan.slots && !g->stateful)
        return (uint32_t)sr_min(g->plan.slots, SR_MAX_SLOTS);
    uint64_t by_memory = sr_min(SR_LANE_BUDGET / g->slot_bytes, SR_MAX_SLOTS);
    uint64_t by_addresses =
        sr_min(ADDRESS_BUDGET / g->plan.lanes / g->slot_bytes, ENOUGH_LARGE_SLOTS);
    return g->stateful ? 1 : (uint32_t)sr_max(sr_max(by_memory, by_addresses), 1);
}

/* What every use of the lane needs is allocated with the seat, so that a lack shows early. */
static uint64_t count_opening_bytes(const struct sr_geometry *g)
{
    const struct sr_record *request = &g->records[SR_REQUEST];
    if (g->plan.kind != SR_CHANNEL)
        return g->lane_bytes;
    bool sizes_vary = g->plan.rows || g->plan.methods || request->arrays || request->texts;
    if (sizes_vary && g->slot_bytes > SMALL_SLOT)
        return 0;
    return g->stateful ? g->lane_bytes : sr_round_up(g->slot_bytes, g->plan.page_bytes);
}

static uint64_t lay_out_channel(struct sr_geometry *g)
{
    const struct sr_record *records = g->records;
    g->max_rows = g->plan.rows ? g->plan.rows : 1;
    g->stateful = records[SR_STATE].count || records[SR_PARAMS].count;
    uint64_t request = 0,
             reply = sr_max(SR_ERROR_BYTES, payload_room(&records[SR_STATE], g->max_rows));
    for (uint32_t method = 0; method <= g->plan.methods; method++) {
        const struct sr_record *pair = &records[sr_request_side(method)];
        request = sr_max(request, payload_room(&pair[SR_REQUEST], g->max_rows));
        reply = sr_max(reply, payload_room(&pair[SR_REPLY], g->max_rows));
    }
    g->request_at =
        sizeof(struct sr_request_head) + (g->stateful ? sr_round_up(g->max_rows, 16) : 0);
    g->reply_head_at = sr_round_up(g->request_at + request, 128);
    g->reply_at = g->reply_head_at + sizeof(struct sr_reply_head);
    g->slot_bytes = sr_round_up(g->reply_at + reply, 128);
    g->slots = count_slots(g);
    g->slot_words = (g->slots + 63) / 64;
    g->params_at = g->slots * g->slot_bytes;
    return g->params_at + payload_room(&records[SR_PARAMS], g->max_rows);
}

static uint64_t lay_out_lane(struct sr_geometry *g)
{
    if (sr_is_latest(g->plan.kind))
        return sizeof(struct sr_latest_table);
    if (g->plan.kind == SR_CHANNEL)
        return lay_out_channel(g);
    return g->plan.kind == SR_RECORDS ? lay_out_records(g) : lay_out_messages(g);
}

/* Requests may be ragged. So may the arrays of a reply, which have their request's length.
 * Either may be an object, which has no rows. */
static bool is_ragged_in_vain(const struct sr_geometry *g, uint32_t side)
{
    const struct sr_record *record = &g->records[side];
    if (g->plan.kind != SR_CHANNEL || side == SR_STATE || side == SR_PARAMS)
        return record->arrays || record->texts;
    if (record->is_object)
        return g->plan.rows;
    if (side % 2 == SR_REQUEST)
        return false;
    const struct sr_record *request = record - 1;
    return record->texts ||
           (record->arrays && (!request->arrays || record->max_length < request->max_length));
}

static uint32_t count_fields(const struct sr_field *first, const struct sr_field *end,
                             uint32_t side)
{
    const struct sr_field *field = first;
    while (field < end && field->side == side)
        field++;
    return (uint32_t)(field - first);
}

const char *sr_geometry_finish(struct sr_geometry *g, const struct sr_field *fields,
                               struct sr_span *spans)
{
    const struct sr_field *end = fields + sr_plan_fields(&g->plan);
    for (uint32_t side = 0; side < sr_plan_sides(&g->plan); side++) {
        uint32_t count = side < SR_SIDES ? g->plan.fields[side] : count_fields(fields, end, side);
        if (side >= SR_SIDES && (!count || count > SR_MAX_FIELDS))
            return "a method's number of fields is out of range";
        g->records[side] = (struct sr_record){.count = count, .fields = fields, .spans = spans};
        const char *wrong = lay_out_record(&g->records[side]);
        if (wrong)
            return wrong;
        if (is_ragged_in_vain(g, side))
            return "a field is ragged where none can be";
        g->has_objects |= g->records[side].is_object;
        fields += count;
        spans += count;
    }
    uint64_t needed = lay_out_lane(g);
    if (needed > SR_MAX_LANE_BYTES)
        return TOO_LARGE;
    g->lane_bytes = sr_round_up(needed, g->plan.page_bytes);
    g->opening_bytes = count_opening_bytes(g);
    g->store_at = g->lanes_at + g->plan.lanes * g->lane_bytes;
    g->total = g->store_at + (g->plan.kind == SR_CHANNEL ? g->plan.store_bytes : 0);
    return g->total > SR_MAX_SEGMENT_BYTES ? "it would be larger than the limit of 4 TiB" : NULL;
}
