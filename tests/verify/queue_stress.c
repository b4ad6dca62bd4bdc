/* Usage: queue_stress GETTERS. Threads put and get, each through a handle of its own, and sleep
 * without a bound, so that a lost wake is a hang.
 *
 * TSan gets one getter. With more, a loser reads what is being overwritten, by design. */
#include <sys/mman.h>

#include "queue_harness.h"

enum { PUTTERS = 3, MOST_GETTERS = 8, ITEMS = 12000, END = PUTTERS + 1 };

#ifdef __SANITIZE_THREAD__
/* TSan knows memory by its address, so all handles must use one mapping of the file. */
#define WINDOW ((size_t)1 << 34)
static char *window;

int __wrap_sr_os_map_file(int fd, uint64_t offset, size_t size, char **base)
{
    if (!window)
        window = mmap(NULL, WINDOW, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(window != MAP_FAILED && offset + size <= WINDOW);
    *base = window + offset;
    return 0;
}

void __wrap_sr_os_unmap(char *base, size_t size) { (void)base, (void)size; }

static void forget_file(void) { window = NULL; }
#else
static void forget_file(void) {}
#endif

static struct sr_queue *queue;
static _Atomic uint64_t received; /* the sum of the serials */

static void put_waiting(struct sr_queue *q, struct message m, uint64_t gap)
{
    int status;
    while ((status = try_put(q, m, gap)) == SHM_RING_TIMEOUT)
        await_event(q, SR_QUEUE_ROOM);
    CHECK(!status);
}

/* An id is the putter's number. It changes its handle, and so its lane, now and then. */
static void *putter(void *number)
{
    uint64_t id = (uintptr_t)number, random = id << 32;
    struct sr_queue *q = new_handle(queue);
    for (uint64_t serial = 1; serial <= ITEMS; serial++) {
        uint64_t gap = random_below(&random, random_below(&random, 300) ? 200 : 200000);
        put_waiting(q, (struct message){id, serial}, gap);
        if (!random_below(&random, 20))
            sr_os_yield();
        if (!random_below(&random, 1000)) {
            sr_queue_free(q);
            q = new_handle(queue);
        }
    }
    sr_queue_free(q);
    return NULL;
}

static void *getter(void *unused)
{
    struct sr_queue *q = new_handle(queue);
    uint64_t serials[END + 1] = {0};
    for (struct message m = {0}; m.id != END;) {
        while (!get_whole(q, &m)) {
            sr_queue_tidy(q);
            await_event(q, SR_QUEUE_ITEM);
        }
        CHECK(m.id <= END && m.note > serials[m.id]);
        CHECK(!q->maxsize || sr_queue_size(q) <= q->maxsize);
        serials[m.id] = m.note;
        atomic_fetch_add_explicit(&received, m.id == END ? 0 : m.note, memory_order_relaxed);
        CHECK(sr_queue_task_done(q));
    }
    sr_queue_free(q);
    return unused;
}

static void run(uint64_t maxsize, unsigned getters)
{
    pthread_t threads[PUTTERS + MOST_GETTERS];
    watchdog();
    queue = new_queue(maxsize);
    received = 0;
    for (uintptr_t i = 0; i < PUTTERS + getters; i++)
        CHECK(!pthread_create(&threads[i], NULL, i < PUTTERS ? putter : getter, (void *)(i + 1)));
    for (unsigned i = 0; i < PUTTERS; i++)
        pthread_join(threads[i], NULL);
    await_event(queue, SR_QUEUE_DONE);
    CHECK(received == (uint64_t)PUTTERS * ITEMS * (ITEMS + 1) / 2);
    for (unsigned i = 0; i < getters; i++)
        put_waiting(queue, (struct message){END, 1}, 0);
    for (unsigned i = 0; i < getters; i++)
        pthread_join(threads[PUTTERS + i], NULL);
    sr_queue_free(queue);
    forget_file();
    printf("%s: queue, maxsize=%u, %d putters, %u getters: %d items, each once and whole\n",
           FLAVOUR, (unsigned)maxsize, PUTTERS, getters, PUTTERS * ITEMS);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 && atoi(argv[1]) > 0 && atoi(argv[1]) <= MOST_GETTERS);
    sr_sleep_bound = HOUR;
    for (uint64_t maxsize = 0; maxsize < 100; maxsize = maxsize ? 8 * maxsize : 1)
        run(maxsize, (unsigned)atoi(argv[1]));
    return 0;
}
