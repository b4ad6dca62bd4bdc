/* The victim writes or reads a Latest, and the referee does both. With `many`, values are large. */
#include "latest_harness.h"
#include "stepper.h"

enum { ROUNDS = 5 }; /* enough puts to come back to every usual buffer */

static struct sr_latest *own, *other; /* the victim's, and the referee's */

static uint64_t size_of_values(void) { return scenario->many ? LARGE : SMALL; }

static void arrange(void)
{
    segment = new_latest(scenario->kind);
    other = open_latest(segment);
    put_letter(other, 'a', size_of_values());
}

static char read_letter(uint64_t version)
{
    static char copy[LARGE];
    struct sr_value value;
    CHECK(!sr_latest_find(other, &value));
    memcpy(copy, value.data, value.size);
    bool whole = sr_latest_is_whole(other, &value) && is_one_letter(copy, value.size);
    CHECK(whole);
    CHECK(value.version == version);
    sr_latest_end_read(other);
    return copy[0];
}

static void put_and_read_rounds(uint64_t size)
{
    for (char id = 'b'; id < 'b' + ROUNDS; id++)
        CHECK(read_letter(put_letter(other, id, size)) == id);
}

static bool has_used(uint32_t buffer) { return atomic_load(&other->table->buffers[buffer].room); }

/* The victim maps its buffers first, so that the act is the usual put. */
static void prepare_put(void)
{
    own = open_latest(segment);
    for (int i = 0; i < ROUNDS; i++)
        put_letter(own, 'a', size_of_values());
}

static void act_put(void) { put_letter(own, 'v', SMALL); }

static bool judge_put(bool killed)
{
    uint64_t before = 1 + ROUNDS;
    bool published = sr_latest_version(other) > before;
    CHECK(read_letter(before + published) == (published ? 'v' : 'a'));
    put_and_read_rounds(size_of_values());
    if (killed) {
        bool reclaimed = !scenario->many ? !has_used(4) : !has_used(3);
        for (uint32_t i = 0; i < 2; i++)
            reclaimed &= !atomic_load(&other->table->buffers[i].writer);
        CHECK(reclaimed);
        return published;
    }
    continue_victim();
    CHECK(read_letter(before + ROUNDS + 1) == (published ? 'a' + ROUNDS : 'v'));
    return published;
}

static void prepare_get(void) { own = open_latest(segment); }

/* It copies only the two ends of the value, and notes how many tries that took. */
static void act_get(void)
{
    struct sr_value value;
    char first, last;
    do {
        CHECK(!sr_latest_find(own, &value));
        first = *(const volatile char *)value.data;
        last = *(const volatile char *)(value.data + value.size - 1);
        notes->received.note++;
    } while (!sr_latest_is_whole(own, &value));
    bool is_right = first == last && first == (char)('a' + value.version - 1);
    *(volatile uint64_t *)&notes->received.id = is_right ? value.version : UINT64_MAX;
    sr_latest_end_read(own);
}

static bool judge_get(bool killed)
{
    bool had_read = notes->received.id, had_pinned = false;
    for (uint32_t i = 0; i < SR_LATEST_BUFFERS; i++)
        had_pinned |= atomic_load(&other->table->buffers[i].pins);
    put_and_read_rounds(size_of_values());
    if (killed) {
        CHECK(!has_used(scenario->many ? 2 : 4)); /* its pin has gone with it */
        return had_read;
    }
    for (char id = 'b' + ROUNDS; id < 'b' + 2 * ROUNDS; id++)
        put_letter(other, id, SMALL); /* which frees what large values took */
    uint64_t allocated = allocated_bytes(segment);
    continue_victim();
    bool whole = notes->received.id && notes->received.id != UINT64_MAX;
    bool undisturbed = notes->received.note <= (had_pinned ? 1 : 2);
    bool touched_no_hole = allocated_bytes(segment) == allocated;
    CHECK(whole);
    CHECK(undisturbed);
    CHECK(touched_no_hole);
    return had_read;
}

#define PUT arrange, prepare_put, NULL, act_put, judge_put
#define GET arrange, prepare_get, NULL, act_get, judge_get

const struct scenario latest_scenarios[] = {
    {"latest: put a record", PUT, .kind = SR_LATEST_RECORD},
    {"latest: put, and shrink a large buffer", PUT, .kind = SR_LATEST_OBJECT, .many = true},
    {"latest: get a record", GET, .kind = SR_LATEST_RECORD},
    {"latest: get a large value", GET, .kind = SR_LATEST_OBJECT, .many = true},
    {0},
};
