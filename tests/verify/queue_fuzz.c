/* Usage: queue_fuzz SEED CASES. Writes rubbish into a queue that is in use. Every call must return,
 * and no item may reach outside its chunk. */
#include <inttypes.h>

#include "queue_harness.h"

enum { HANDLES = 3, STEPS = 120 };

static uint64_t state;

static uint64_t below(uint64_t bound) { return random_below(&state, bound); }

/* The place of some word that the queue acts on. */
static uint64_t pick_word(const struct sr_queue *q)
{
    static const uint64_t WORDS[] = {
        offsetof(struct sr_queue_header, end),
        offsetof(struct sr_queue_header, tail),
        offsetof(struct sr_queue_header, head),
        offsetof(struct sr_queue_header, done),
        offsetof(struct sr_queue_header, segment.lanes_used),
        offsetof(struct sr_queue_header, lanes[0].first),
        offsetof(struct sr_queue_header, lanes[0].last),
        offsetof(struct sr_queue_header, lanes[1].first),
        offsetof(struct sr_queue_header, lanes[1].last),
        offsetof(struct sr_queue_header, seats[0].seat.word),
    };
    static const uint64_t CHUNK_WORDS[] = {
        offsetof(struct sr_chunk, bytes), offsetof(struct sr_chunk, next),
        offsetof(struct sr_chunk, final), offsetof(struct sr_chunk, write),
        offsetof(struct sr_chunk, read),
    };
    uint64_t chunk = below(2) ? q->putter.view.offset : q->header->lanes[below(2)].first;
    if (!chunk || chunk >> 32 || !below(3))
        return WORDS[below(COUNT(WORDS))];
    if (below(2))
        return chunk + CHUNK_WORDS[below(COUNT(CHUNK_WORDS))];
    uint64_t read = 0;
    sr_os_read(q->segment.fd, &read, 8, chunk + offsetof(struct sr_chunk, read));
    return chunk + sizeof(struct sr_chunk) + read % 4096 + 8 * below(2);
}

static void scribble(const struct sr_queue *q)
{
    uint64_t at = pick_word(q), word = 0;
    sr_os_read(q->segment.fd, &word, 8, at);
    const uint64_t choices[] = {0,
                                UINT64_MAX,
                                below(64),
                                word ^ UINT64_C(1) << below(64),
                                word + 16 * below(9) - 64,
                                word + 4096 * below(9) - 4 * 4096,
                                below(UINT64_MAX)};
    sr_os_write(q->segment.fd, &choices[below(COUNT(choices))], 8, at);
}

static int get_within_bounds(struct sr_queue *q)
{
    struct sr_queue_item item;
    struct message ends[2];
    uint64_t ticket;
    if (!sr_queue_peek(q, &item)) {
        bool bounded =
            item.region.size < sr_chunk_capacity(&q->getter.sources[q->getter.current].view);
        CHECK(bounded);
    }
    return try_get(q, ends, &ticket);
}

/* Returns whether any call said that the queue was damaged. */
static bool run_case(void)
{
    struct sr_queue *queue = new_queue(below(2) * below(9)), *handles[HANDLES];
    bool noticed = false;
    for (unsigned i = 0; i < HANDLES; i++)
        handles[i] = new_handle(queue);
    for (unsigned step = 0; step < STEPS; step++) {
        struct sr_queue **q = &handles[below(HANDLES)];
        uint64_t action = below(40);
        int status = SHM_RING_OK;
        if (action < 18) {
            status = try_put(*q, (struct message){1, step}, below(below(30) ? 900 : 90000));
        } else if (action < 35) {
            status = get_within_bounds(*q);
        } else if (action < 37) {
            scribble(*q);
        } else if (action < 39) {
            sr_queue_task_done(*q);
            (*q)->getter.tidied_at = 0;
            sr_queue_tidy(*q);
        } else {
            sr_queue_free(*q);
            if (sr_queue_adopt(dup(queue->segment.fd), queue->segment.id, q))
                *q = new_queue(0);
        }
        CHECK(!status || status == SHM_RING_TIMEOUT || status == SHM_RING_SEGMENT_ERROR);
        noticed |= status == SHM_RING_SEGMENT_ERROR;
    }
    for (unsigned i = 0; i < HANDLES; i++)
        sr_queue_free(handles[i]);
    sr_queue_free(queue);
    return noticed;
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    unsigned cases = (unsigned)atoi(argv[2]), noticed = 0;
    for (unsigned i = 0; i < cases; i++) {
        watchdog();
        state = (uint64_t)atoi(argv[1]) << 40 | (uint64_t)i << 16;
        noticed += run_case();
    }
    CHECK(noticed);
    printf("fuzz: queue: %u cases, of which %u were refused as damaged\n", cases, noticed);
    return 0;
}
