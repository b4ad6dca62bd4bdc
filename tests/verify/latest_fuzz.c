/* Usage: latest_fuzz SEED CASES. Interleaves the halves of puts and reads of a Latest at random.
 *
 * In every other case it also writes rubbish into the table. Every call must then return, and no
 * value may reach outside its mapping. Without rubbish, each read must be right and soon done. */
#include "latest_harness.h"

enum { HANDLES = 4, STEPS = 150, MOST_MISSES = 8 + 2 * HANDLES };

static uint64_t state;
static bool is_damaged;
static unsigned refusals, values_read;
static char letters[STEPS + 1]; /* by version */

static uint64_t below(uint64_t bound) { return random_below(&state, bound); }

struct handle {
    struct sr_latest *l;
    enum { IDLE, WRITING, READING } activity;
    char *data, letter; /* the buffer that it fills; or the first byte that it read */
    struct sr_value value;
    uint64_t oldest;
};

static bool ok(int status)
{
    CHECK(status == SHM_RING_OK || status == SHM_RING_TIMEOUT || is_damaged);
    refusals += status == SHM_RING_SEGMENT_ERROR;
    return !status;
}

static void scribble(struct sr_latest_table *table)
{
    struct sr_buffer *buffer = &table->buffers[below(2) ? sr_buffer_in(table->current) : below(5)];
    _Atomic uint64_t *words[] = {&table->current,    &buffer->writer, &buffer->stamp,
                                 &buffer->published, &buffer->size,   &buffer->room};
    _Atomic uint64_t *word = words[below(COUNT(words))];
    const uint64_t choices[] = {0,
                                UINT64_MAX,
                                below(9),
                                *word + below(9) - 4,
                                *word ^ UINT64_C(1) << below(64),
                                below(UINT64_MAX)};
    *word = choices[below(COUNT(choices))];
    buffer->pins += (uint32_t)below(2);
}

static void begin_put(struct handle *h)
{
    bool is_record = h->l->endpoint.segment->geometry.plan.kind == SR_LATEST_RECORD;
    h->value.size = is_record ? SMALL : 2 + below(below(3) ? 5000 : 3 * LARGE);
    if (ok(sr_latest_claim(h->l, h->value.size, &h->data))) {
        h->letter = (char)(1 + below(120));
        memset(h->data, h->letter, h->value.size / 2);
        h->activity = WRITING;
    }
}

static void end_put(struct handle *h)
{
    memset(h->data, h->letter, h->value.size);
    uint64_t version = sr_latest_publish(h->l);
    if (!is_damaged)
        letters[version] = h->letter;
    h->activity = IDLE;
}

static void find(struct handle *h)
{
    h->activity = ok(sr_latest_find(h->l, &h->value)) ? READING : IDLE;
    if (h->activity == IDLE) {
        sr_latest_end_read(h->l);
        return;
    }
    bool bounded = h->value.size <= h->l->views[h->value.buffer].mapped;
    CHECK(bounded);
    h->letter = h->value.data[0];
}

static void end_read(struct handle *h)
{
    const struct sr_value *value = &h->value;
    char last = value->size ? value->data[value->size - 1] : 0;
    if (!sr_latest_is_whole(h->l, value)) {
        CHECK(is_damaged || h->l->misses <= MOST_MISSES);
        find(h);
        return;
    }
    bool whole = is_damaged || (h->letter == last && last == letters[value->version]);
    CHECK(whole);
    CHECK(is_damaged || value->version >= h->oldest);
    values_read++;
    sr_latest_end_read(h->l);
    h->activity = IDLE;
}

static void take_step(struct handle *h, bool writes)
{
    if (h->activity == WRITING) {
        end_put(h);
    } else if (h->activity == READING) {
        end_read(h);
    } else if (writes) {
        begin_put(h);
    } else {
        h->oldest = sr_latest_version(h->l);
        find(h);
    }
}

static void run_case(void)
{
    struct sr_segment *latest = new_latest(below(3) ? SR_LATEST_OBJECT : SR_LATEST_RECORD);
    struct handle handles[HANDLES];
    for (unsigned i = 0; i < HANDLES; i++)
        handles[i] = (struct handle){open_latest(latest), .activity = IDLE};
    for (unsigned step = 0; step < STEPS; step++) {
        unsigned which = below(2) ? 0 : (unsigned)below(HANDLES); /* the first is a fast writer */
        struct handle *h = &handles[which];
        if (is_damaged && !below(15)) {
            scribble(h->l->table);
        } else if (!below(40)) { /* as a kill would, this leaves its claim behind */
            sr_endpoint_free(&h->l->endpoint);
            *h = (struct handle){open_latest(latest), .activity = IDLE};
        } else {
            take_step(h, which == 0 || !below(3));
        }
    }
    for (unsigned i = 0; i < HANDLES; i++)
        sr_endpoint_free(&handles[i].l->endpoint);
    sr_segment_free(latest);
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    unsigned cases = (unsigned)atoi(argv[2]);
    for (unsigned i = 0; i < cases; i++) {
        watchdog();
        state = (uint64_t)atoi(argv[1]) << 40 | (uint64_t)i << 16;
        is_damaged = i % 2;
        run_case();
    }
    CHECK(refusals && values_read);
    printf("fuzz: latest: %u cases, %u values read, %u calls refused as damaged\n", cases,
           values_read, refusals);
    return 0;
}
