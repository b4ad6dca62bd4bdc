/* Usage: fuzz SEED CASES [FIRST]. A case depends only on the seed and its number.
 *
 * Each makes a segment, sends some honest traffic through it, damages it, attaches, and uses what
 * it got. Most damaged headers are sealed with a new checksum, to reach the checks behind that one.
 */
#include "fuzz.h"

#include "channel/closing.h"

#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#define GUARD_BYTES ((size_t)1 << 30)
#else /* qemu keeps a record of every page that was ever mapped */
#define GUARD_BYTES ((size_t)1 << 20)
#endif
#define PICK(array) ((array)[draw(COUNT(array))])

enum { MOST_METHODS = 2, MOST_FIELDS = 3 * (SR_SIDES + 2 * MOST_METHODS) };

static uint64_t state;
static char whereabouts[64], name[32], path[SR_PATH_BYTES];

uint64_t draw(uint64_t bound) { return random_below(&state, bound); }

/* ASan does not watch mappings, so each lies between two ranges that fault. */
int __real_sr_os_reserve_addresses(size_t size, char **base);
int __wrap_sr_os_reserve_addresses(size_t size, char **base)
{
    int error = __real_sr_os_reserve_addresses(size + 2 * GUARD_BYTES, base);
    if (!error)
        *base += GUARD_BYTES;
    return error;
}

int __wrap_sr_os_map_file(int fd, uint64_t offset, size_t size, char **base)
{
    int error = __wrap_sr_os_reserve_addresses(size, base);
    return error ? error : sr_os_map(*base, size, fd, offset);
}

void __real_sr_os_unmap(char *base, size_t size);
void __wrap_sr_os_unmap(char *base, size_t size)
{
    __real_sr_os_unmap(base - GUARD_BYTES, size + 2 * GUARD_BYTES);
}

static uint64_t rubbish(uint64_t old)
{
    const uint64_t edges[] = {0,
                              UINT64_MAX,
                              INT64_MAX,
                              SR_MAX_LANES,
                              SR_MAX_READERS,
                              SR_MAX_ROWS,
                              SR_MAX_FIELDS,
                              SR_MAX_DIMENSIONS,
                              SR_ERROR_BYTES,
                              SR_MAX_TEXT,
                              SR_MAX_METHODS,
                              SR_MAX_LENGTH,
                              SR_MAX_LANE_BYTES,
                              SR_MAX_SEGMENT_BYTES};
    switch (draw(7)) {
    case 0:
        return old + draw(9) - 4;
    case 1:
        return old ^ UINT64_C(1) << draw(64);
    case 2:
        return draw(6);
    case 3:
        return old + draw(600);
    case 4:
        return PICK(edges) + draw(3) - 1;
    case 5:
        return (UINT64_C(1) << draw(64)) - draw(2);
    default:
        return draw(UINT64_MAX);
    }
}

struct word {
    void *at;
    size_t size;
};
#define WORD(lvalue) {(void *)&(lvalue), sizeof(lvalue)}

static void spoil(struct word word)
{
    uint64_t value = 0;
    memcpy(&value, word.at, word.size);
    value = rubbish(value);
    memcpy(word.at, &value, word.size);
}

void scribble(const struct sr_segment *segment)
{
    const struct sr_geometry *g = &segment->geometry;
    uint32_t index = (uint32_t)draw(sr_min(g->plan.lanes, 3));
    struct sr_header *header = segment->header;
    struct sr_lane_block *block = sr_segment_block(segment, index);
    struct sr_reader_block *reader = sr_segment_reader(segment, (uint32_t)draw(g->plan.readers));
    struct sr_seat *seat = draw(3) ? &block->seat : &reader->seat;
    struct sr_lane lane = {.data = sr_segment_lane(segment, index)};
    uint64_t *anywhere = (uint64_t *)lane.data + draw(g->lane_bytes / 8);
    uint64_t *size = anywhere, *ticket = anywhere;
    char *slot = lane.data + (g->slots ? draw(sr_min(g->slots, 3)) * g->slot_bytes : 0);
    struct sr_request_head *request = (struct sr_request_head *)slot;
    struct sr_reply_head *reply = (struct sr_reply_head *)(slot + g->reply_head_at);
    if (g->slots) { /* among a request's first bytes are the sizes of its texts */
        size = (uint64_t *)(slot + g->request_at) + draw(8);
        ticket = (uint64_t *)&block->asked[draw(4) ? 0 : draw(SR_SLOT_WORDS)];
    }
    if (g->units) {
        uint64_t head = (block->read + (draw(2) ? 0 : draw(4))) % g->units;
        if (g->framed)
            size = (uint64_t *)(lane.data + head * g->unit_bytes);
        if (g->plan.lanes > 1)
            ticket = sr_lane_ticket(&lane, g, head);
    }
    const struct word often[] = {WORD(block->written), WORD(block->read),     WORD(*size),
                                 WORD(*ticket),        WORD(header->tickets), WORD(seat->word)};
    const struct word seldom[] = {WORD(header->finished), WORD(header->closing),
                                  WORD(header->events),   WORD(header->lanes_used),
                                  WORD(header->posted),   WORD(header->bells[0]),
                                  WORD(seat->pid),        WORD(seat->lost_pid),
                                  WORD(seat->reported),   WORD(seat->sleep),
                                  WORD(reader->bell),     WORD(reader->version),
                                  WORD(reader->handled),  WORD(reader->counters[draw(SR_COUNTERS)]),
                                  WORD(*anywhere)};
    const struct word of_a_call[] = {WORD(request->operation),
                                     WORD(request->method),
                                     WORD(request->rows),
                                     WORD(request->length),
                                     WORD(request->progress),
                                     WORD(request->params_rows),
                                     WORD(request->epoch),
                                     WORD(request->asked_at),
                                     WORD(reply->error_bytes),
                                     WORD(reply->state_lost),
                                     WORD(reply->epoch),
                                     WORD(reply->version),
                                     WORD(block->answered[0]),
                                     WORD(block->coming),
                                     WORD(reader->watched[0]),
                                     WORD(reader->seen_alive_at),
                                     WORD(reader->max_wait),
                                     WORD(block->withdrawn[0]),
                                     WORD(block->withdrawn[draw(SR_SLOT_WORDS)]),
                                     WORD(block->backlog),
                                     WORD(block->in_use),
                                     WORD(request->brings_params)};
    if (g->slots && draw(3))
        spoil(PICK(of_a_call));
    else if (draw(12) == 0) /* both cursors, so that they agree */
        block->written = (block->read = rubbish(block->read)) + draw(3);
    else
        spoil(draw(3) ? PICK(often) : PICK(seldom));
}

static struct sr_field random_field(void)
{
    static const struct {
        char kind;
        uint16_t bytes;
    } types[] = {{'b', 1}, {'i', 2}, {'u', 8}, {'f', 4}, {'c', 16}};
    uint64_t type = draw(COUNT(types));
    struct sr_field field = {.name = {types[type].kind},
                             .kind = (uint16_t)types[type].kind,
                             .item_bytes = types[type].bytes};
    field.dimensions = (uint32_t)draw(3);
    for (uint32_t axis = 0; axis < field.dimensions; axis++)
        field.shape[axis] = draw(6);
    return field;
}

/* Gives each method a field or two each way, and makes some requests and replies ragged, or
 * objects. */
static void plan_calls(struct sr_plan *plan, struct sr_field *field)
{
    bool has_length = false;
    uint32_t longest = draw(8) ? 9 : 2000; /* large slots take memory only as they are used */
    for (uint32_t side = 0; side < sr_plan_sides(plan); side++) {
        uint32_t count = side < SR_SIDES ? plan->fields[side] : 1 + (uint32_t)draw(2);
        bool request = side % 2 == SR_REQUEST && side != SR_STATE;
        plan->method_fields += side < SR_SIDES ? 0 : count;
        has_length &= side % 2 == SR_REPLY;
        if (count == 1 && !plan->rows && side != SR_STATE && side != SR_PARAMS && draw(2)) {
            *field++ = (struct sr_field){"",
                                         'u',
                                         1,
                                         .ragged = SR_RAGGED_OBJECT,
                                         .max = SR_OBJECT_HEAD + (uint32_t)draw(40),
                                         .side = side};
            continue;
        }
        for (; count--; field++) {
            field->side = side;
            field->ragged = draw(2) ? 0 : request ? (uint32_t)draw(SR_RAGGED_OBJECT) : has_length;
            field->max = request ? 1 + (uint32_t)draw(longest) : longest;
            has_length |= field->ragged == SR_RAGGED_ARRAY;
        }
    }
}

static struct sr_segment *random_segment(struct sr_field *fields)
{
    static const enum sr_kind kinds[] = {SR_RECORDS, SR_RECORDS, SR_BYTES,
                                         SR_OBJECTS, SR_CHANNEL, SR_CHANNEL};
    struct sr_plan plan = {.kind = PICK(kinds), .lanes = 1 + (uint32_t)draw(3), .readers = 1};
    if (plan.kind == SR_CHANNEL) {
        plan.readers += (uint32_t)draw(2);
        plan.rows = (uint32_t)draw(4);
        plan.store_bytes = 100 * draw(2);
        for (int side = 0; side < SR_SIDES; side++)
            plan.fields[side] =
                side <= SR_REPLY ? 1 + (uint32_t)draw(3) : (uint32_t)(draw(3) * draw(2));
        plan.methods = (uint32_t)draw(MOST_METHODS + 1);
        plan.restartable = (uint32_t)draw(2);
    } else if (plan.kind == SR_RECORDS) {
        plan.capacity = 1 + draw(9);
        plan.fields[SR_REQUEST] = 1 + (uint32_t)draw(3);
    } else {
        plan.capacity = draw(2) ? 1 + draw(5000) : 4080;
    }
    for (int i = 0; i < MOST_FIELDS; i++)
        fields[i] = random_field();
    if (plan.kind == SR_CHANNEL)
        plan_calls(&plan, fields);
    plan.text_bytes = 4;
    struct sr_segment *segment;
    CHECK(!sr_segment_create(name, &plan, fields, "null", &segment));
    return segment;
}

static void spoil_plan_or_field(struct sr_identity *identity, struct sr_field *fields,
                                uint32_t count)
{
    struct sr_plan *plan = &identity->plan;
    struct sr_field *field = &fields[draw(count + 1) % MOST_FIELDS];
    const struct word words[] = {WORD(plan->kind),
                                 WORD(plan->lanes),
                                 WORD(plan->readers),
                                 WORD(plan->rows),
                                 WORD(plan->fields[draw(SR_SIDES)]),
                                 WORD(plan->text_bytes),
                                 WORD(plan->methods),
                                 WORD(plan->method_fields),
                                 WORD(field->ragged),
                                 WORD(field->max),
                                 WORD(field->side),
                                 WORD(plan->page_bytes),
                                 WORD(plan->capacity),
                                 WORD(plan->store_bytes),
                                 WORD(identity->version),
                                 WORD(field->kind),
                                 WORD(field->item_bytes),
                                 WORD(field->dimensions),
                                 WORD(field->shape[0]),
                                 WORD(field->shape[1]),
                                 WORD(field->shape[draw(SR_MAX_DIMENSIONS)]),
                                 WORD(field->name[0])};
    if (draw(30))
        spoil(PICK(words));
    else
        memset(field->name, 'x', sizeof field->name);
}

/* Writes the fields and a random text where the spoilt plan expects them. */
static void damage_header(const struct sr_segment *segment, struct sr_field *fields)
{
    struct sr_identity *identity = &segment->header->identity;
    struct sr_geometry g;
    for (uint64_t left = 1 + draw(3); left--;)
        spoil_plan_or_field(identity, fields, sr_plan_fields(&segment->geometry.plan));
    if (draw(8) == 0 || sr_geometry_start(&g, &identity->plan) || g.plan.text_bytes > 1 << 16)
        return;
    size_t field_bytes = g.text_at - g.fields_at, size = field_bytes + g.plan.text_bytes;
    char *spec = malloc(size + 1);
    for (uint32_t i = 0; i < sr_plan_fields(&g.plan); i++)
        memcpy(spec + i * sizeof *fields, &fields[i % MOST_FIELDS], sizeof *fields);
    for (size_t i = field_bytes; i < size; i++)
        spec[i] = (char)draw(256);
    identity->checksum = sr_plan_checksum(&g.plan, spec, size);
    CHECK(!sr_os_resize(segment->fd, segment->geometry.total + (draw(4) ? 1 << 20 : 0)));
    CHECK(pwrite(segment->fd, spec, size, (off_t)g.fields_at) == (ssize_t)size);
    free(spec);
}

static void damage(const struct sr_segment *segment, struct sr_field *fields)
{
    const struct sr_geometry *g = &segment->geometry;
    uint64_t dice = draw(20);
    for (uint64_t left = draw(3); left--;)
        scribble(segment);
    if (dice < 10)
        damage_header(segment, fields);
    else if (dice == 10)
        CHECK(!sr_os_resize(segment->fd, draw(draw(2) ? g->total : sizeof(struct sr_header))));
    else if (dice == 11)
        spoil((struct word){sr_segment_at(segment, draw(g->text_at + g->plan.text_bytes)), 1});
    else if (dice == 12)
        spoil((struct word){sr_segment_at(segment, draw(sizeof(struct sr_identity))), 8});
}

/* Returns whether the damaged segment could be attached. */
static bool run_case(void)
{
    struct sr_field fields[MOST_FIELDS];
    struct sr_segment *created = random_segment(fields), *attached;
    exercise(created, (unsigned)draw(30), false);
    damage(created, fields);
    int status = sr_segment_attach(name, &attached);
    CHECK(status == SHM_RING_OK || status == SHM_RING_SEGMENT_ERROR);
    if (!status) {
        /* Nothing may look at the segment's own copy of the spec again. */
        const struct sr_geometry *g = &attached->geometry;
        char *spec = sr_segment_at(attached, g->fields_at);
        ASAN_POISON_MEMORY_REGION(spec, g->lanes_at - g->fields_at);
        if (!sr_is_latest(g->plan.kind)) /* which latest_fuzz.c uses */
            exercise(attached, 80, true);
        if (g->plan.kind == SR_CHANNEL && !draw(4)) {
            sr_channel_begin_closing(attached);
            sr_channel_is_drained(attached);
            sr_stream_finish(attached);
            sr_channel_free_memory(attached);
            exercise(attached, 10, true);
        }
        ASAN_UNPOISON_MEMORY_REGION(spec, g->lanes_at - g->fields_at);
        sr_segment_free(attached);
    }
    sr_segment_free(created);
    return !status;
}

const char *__asan_default_options(void) { return "abort_on_error=1"; }
const char *__ubsan_default_options(void) { return "abort_on_error=1"; }

static void report_case(int number)
{
    shm_unlink(path);
    _exit(write(STDERR_FILENO, whereabouts, strlen(whereabouts)) < 0 ? 1 : 128 + number);
}

int main(int argc, char **argv)
{
    CHECK(argc >= 3);
    unsigned long seed = strtoul(argv[1], NULL, 0), cases = strtoul(argv[2], NULL, 0);
    unsigned long first = argc > 3 ? strtoul(argv[3], NULL, 0) : 0, attached = 0;
    snprintf(name, sizeof name, "fuzz-%d", getpid());
    snprintf(path, sizeof path, "/" SR_NAME_PREFIX "%s", name);
    signal(SIGABRT, report_case);
    for (unsigned long i = first; i < first + cases; i++) {
        snprintf(whereabouts, sizeof whereabouts, "to repeat it: fuzz %lu 1 %lu\n", seed, i);
        state = (uint64_t)seed << 48 | (uint64_t)i << 24;
        watchdog();
        attached += run_case();
    }
    printf("fuzz (%s): %lu cases, %lu refused at attach; %lu calls on the rest, %lu refused, "
           "%lu deliveries\n",
           FLAVOUR, cases, cases - attached, tally.calls, tally.refusals, tally.deliveries);
    CHECK(cases < 1000 || (attached && attached < cases && tally.refusals && tally.deliveries));
    return 0;
}
