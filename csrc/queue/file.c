/* A queue's file, and who holds it.
 *
 * A holder has a descriptor with a shared lock on SR_LOCK_HANDLE. The header is mapped through an
 * open file description without that lock, so a process can still count items after it has let go.
 * That keeps the file alive, and therefore the last holder to let go frees the chunks. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "chunk.h"

static uint64_t header_bytes(void)
{
    uint64_t page = sr_os_page_size();
    return (sizeof(struct sr_queue_header) + page - 1) / page * page;
}

static int cannot(const char *verb, int error)
{
    return sr_fail_segment(error,
                           "cannot %s a queue (this needs /proc and two free descriptors): %s",
                           verb, strerror(error));
}

static int gone(void)
{
    return sr_fail_segment(ENOENT, "this queue is gone: every process that held it has let it go");
}

static void name_queue(char name[SR_MAX_NAME + 1], uint64_t id)
{
    snprintf(name, SR_MAX_NAME + 1, SR_QUEUE_NAME_PREFIX "%" PRIu64, id);
}

static int check_identity(int fd, uint64_t id, struct sr_queue_identity *identity)
{
    struct sr_file_facts facts;
    if (sr_os_read(fd, identity, sizeof *identity, 0) || identity->magic != SR_QUEUE_MAGIC)
        return gone();
    if (identity->version != SR_QUEUE_VERSION || identity->segment_version != SR_LAYOUT_VERSION)
        return sr_fail_segment(EPROTO,
                               "this queue has layout version %" PRIu32 ".%" PRIu32 ", and this "
                               "shm_ring knows only %d.%d: use one release on both sides",
                               identity->version, identity->segment_version, SR_QUEUE_VERSION,
                               SR_LAYOUT_VERSION);
    if (identity->id != id)
        return gone();
    if (sr_os_facts(fd, &facts) || facts.size < header_bytes())
        return sr_damaged(SR_QUEUE_NAME_PREFIX, "it is truncated");
    return SHM_RING_OK;
}

static int map_header(int fd, char **base)
{
    int unlocked, error = sr_os_reopen(fd, &unlocked);
    if (!error) {
        error = sr_os_map_file(unlocked, 0, header_bytes(), base);
        sr_os_close(unlocked);
    }
    return error;
}

static int hold(int fd, uint64_t id, struct sr_queue *q)
{
    struct sr_queue_identity identity;
    char *base;
    int status = check_identity(fd, id, &identity);
    if (status)
        return status;
    int error = sr_os_lock_fd(fd, SR_LOCK_HANDLE, false);
    if (error || (error = map_header(fd, &base)))
        return error == EAGAIN ? gone() : cannot("open", error);
    q->header = (struct sr_queue_header *)base;
    q->maxsize = identity.maxsize;
    q->can_free = !sr_os_deallocate(fd, UINT64_C(1) << 62, 1); /* which is past any chunk */
    if (atomic_load(&q->header->abandoned))
        return gone();
    q->segment = (struct sr_segment){.header = &q->header->segment, .id = id, .fd = fd};
    q->segment.geometry.plan = (struct sr_plan){.kind = SR_OBJECTS, .lanes = SR_MAX_LANES};
    q->segment.geometry.blocks_at =
        (uint64_t)((char *)q->header->seats - (char *)q->segment.header);
    name_queue(q->segment.name, id);
    return SHM_RING_OK;
}

int sr_queue_adopt(int fd, uint64_t id, struct sr_queue **out)
{
    struct sr_queue *q = calloc(1, sizeof *q);
    int status = q ? hold(fd, id, q) : sr_fail_segment(ENOMEM, "out of memory");
    *out = status ? NULL : q;
    if (status) {
        if (q && q->header)
            sr_os_unmap((char *)q->header, header_bytes());
        sr_os_close(fd);
        free(q);
    }
    return status;
}

int sr_queue_create(uint64_t maxsize, struct sr_queue **q)
{
    struct sr_queue_identity identity = {SR_QUEUE_MAGIC, SR_QUEUE_VERSION, SR_LAYOUT_VERSION,
                                         sr_os_random(), maxsize};
    char name[SR_MAX_NAME + 1];
    name_queue(name, identity.id);
    int fd, error = sr_os_open_nameless(name, &fd);
    if (error)
        return cannot("create", error);
    if ((error = sr_os_resize(fd, header_bytes())) ||
        (error = sr_os_write(fd, &identity, sizeof identity, 0))) {
        sr_os_close(fd);
        return cannot("create", error);
    }
    int status = sr_queue_adopt(fd, identity.id, q);
    if (!status)
        atomic_store(&(*q)->header->end, header_bytes());
    return status;
}

/* Closes the descriptor, and frees the chunks if that was the last holder's. */
static void close_file(struct sr_queue *q)
{
    uint64_t end = atomic_load(&q->header->end);
    int probe, error = end > header_bytes() ? sr_os_reopen(q->segment.fd, &probe) : ENODATA;
    sr_os_close(q->segment.fd);
    q->segment.fd = -1;
    if (error)
        return;
    if (!sr_os_lock_fd(probe, SR_LOCK_HANDLE, true)) {
        atomic_store(&q->header->abandoned, true);
        sr_os_deallocate(probe, header_bytes(), atomic_load(&q->header->end) - header_bytes());
    }
    sr_os_close(probe);
}

void sr_queue_let_go(struct sr_queue *q)
{
    struct sr_queue_putter *p = &q->putter;
    if (q->segment.fd < 0)
        return;
    sr_queue_cool(q);
    sr_chunk_close(q, p->lane, &p->view);
    if (sr_os_holds(&p->lock))
        sr_seat_leave(&q->segment, (struct sr_place){.index = p->lane}, false);
    sr_os_unlock(&p->lock);
    for (uint32_t lane = 0; lane < q->getter.lanes; lane++)
        sr_chunk_close(q, lane, &q->getter.sources[lane].view);
    free(q->getter.sources);
    q->getter = (struct sr_queue_getter){0};
    close_file(q);
}

void sr_queue_free(struct sr_queue *q)
{
    sr_queue_let_go(q);
    sr_os_unmap((char *)q->header, header_bytes());
    free(q);
}
