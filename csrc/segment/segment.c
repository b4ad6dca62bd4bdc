#include "segment.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../system/status.h"

static int no_memory(void) { return sr_fail_segment(ENOMEM, "out of memory"); }

static size_t spec_bytes(const struct sr_geometry *g)
{
    return g->text_at + g->plan.text_bytes - g->fields_at;
}

static struct sr_segment *new_segment(const char *name)
{
    struct sr_segment *segment = calloc(1, sizeof *segment);
    if (segment) {
        segment->fd = -1;
        snprintf(segment->name, sizeof segment->name, "%s", name);
    }
    return segment;
}

static int make_room_for_spec(struct sr_segment *segment)
{
    segment->spec = malloc(spec_bytes(&segment->geometry) + 1);
    segment->spans = calloc(sr_plan_fields(&segment->geometry.plan) + 1, sizeof *segment->spans);
    return segment->spec && segment->spans ? SHM_RING_OK : no_memory();
}

static const char *finish_geometry(struct sr_segment *segment)
{
    return sr_geometry_finish(&segment->geometry, (struct sr_field *)segment->spec, segment->spans);
}

static int map(struct sr_segment *segment)
{
    const struct sr_geometry *g = &segment->geometry;
    size_t size = g->total + (g->framed ? g->plan.lanes * g->lane_bytes : 0);
    char *base;
    int error = sr_os_reserve_addresses(size, &base);
    if (!error) {
        segment->header = (struct sr_header *)base;
        segment->mapped = size;
        error = sr_os_map(base, g->framed ? g->lanes_at + g->lane_bytes : size, segment->fd, 0);
    }
    /* A lane's second view and the next lane's first are neighbours in the file too. */
    for (uint32_t i = 0; g->framed && i < g->plan.lanes && !error; i++)
        error = sr_os_map(sr_segment_lane(segment, i) + g->lane_bytes,
                          g->lane_bytes * (i + 1 < g->plan.lanes ? 2 : 1), segment->fd,
                          g->lanes_at + i * g->lane_bytes);
    if (error)
        return sr_fail_segment(error, "cannot map the %zu bytes of segment '%s': %s", size,
                               segment->name, strerror(error));
    return SHM_RING_OK;
}

int sr_segment_allocate(const struct sr_segment *segment, uint64_t offset, uint64_t size)
{
    uint64_t free_bytes = sr_os_free_bytes(segment->fd);
    int error = sr_os_allocate(segment->fd, offset, size);
    if (!error)
        return SHM_RING_OK;
    if (error != ENOSPC)
        return sr_fail_segment(error, "cannot allocate %" PRIu64 " bytes for segment '%s': %s",
                               size, segment->name, strerror(error));
    return sr_fail_segment(error,
                           "no room in /dev/shm for segment '%s': %" PRIu64
                           " bytes needed, %" PRIu64 " bytes free (in Docker, raise --shm-size)",
                           segment->name, size, free_bytes);
}

static int plan_segment(struct sr_segment *segment, struct sr_plan plan,
                        const struct sr_field *fields, const char *text)
{
    struct sr_geometry *g = &segment->geometry;
    plan.page_bytes = sr_os_page_size();
    const char *wrong = sr_geometry_start(g, &plan);
    if (!wrong) {
        int status = make_room_for_spec(segment);
        if (status)
            return status;
        size_t field_bytes = g->text_at - g->fields_at;
        if (field_bytes)
            memcpy(segment->spec, fields, field_bytes);
        if (plan.text_bytes)
            memcpy(segment->spec + field_bytes, text, plan.text_bytes);
        wrong = finish_geometry(segment);
    }
    return wrong ? sr_fail(SHM_RING_MISUSE, "%s", wrong) : SHM_RING_OK;
}

static int fill_segment(struct sr_segment *segment)
{
    const struct sr_geometry *g = &segment->geometry;
    int error = sr_os_resize(segment->fd, g->total);
    if (error)
        return sr_fail_segment(error, "cannot size segment '%s': %s", segment->name,
                               strerror(error));
    int status = sr_segment_allocate(segment, 0, g->lanes_at + g->opening_bytes);
    if (status || (status = map(segment)))
        return status;
    segment->id = sr_os_random();
    segment->creator_pid = sr_os_pid();
    segment->header->identity = (struct sr_identity){
        .version = SR_LAYOUT_VERSION,
        .creator_pid = segment->creator_pid,
        .id = segment->id,
        .checksum = sr_plan_checksum(&g->plan, segment->spec, spec_bytes(g)),
        .plan = g->plan,
    };
    memcpy(sr_segment_at(segment, g->fields_at), segment->spec, spec_bytes(g));
    /* [publish] pairs with [recognise]: all of the above is visible before the magic. */
    atomic_store_explicit(&segment->header->magic, SR_MAGIC, memory_order_release);
    return SHM_RING_OK;
}

static int hand_over(int status, struct sr_segment *segment, struct sr_segment **out)
{
    *out = status ? NULL : segment;
    if (status) {
        sr_segment_free(segment);
        errno = sr_error_number();
    }
    return status;
}

int sr_segment_create(const char *name, const struct sr_plan *plan, const struct sr_field *fields,
                      const char *text, struct sr_segment **out)
{
    struct sr_segment *segment = new_segment(name);
    if (!segment)
        return no_memory();
    int fd, status = plan_segment(segment, *plan, fields, text);
    if (!status && !(status = sr_name_claim(name, &fd, &segment->creator))) {
        segment->fd = fd;
        status = fill_segment(segment);
    }
    return hand_over(status, segment, out);
}

/* Reads with pread, which cannot fault on a file that is short or full of holes. */
static int read_identity(const struct sr_segment *segment, struct sr_identity *identity)
{
    const char *name = segment->name;
    uint64_t magic = 0;
    struct sr_file_facts facts;
    /* A creator opens, locks, then sizes, so look in the other order. */
    bool empty = !sr_os_facts(segment->fd, &facts) && facts.regular && !facts.size;
    bool owned = sr_os_is_locked(segment->fd, SR_LOCK_CREATOR);
    bool short_file = sr_os_read(segment->fd, &magic, sizeof magic, 0);
    if (magic == 0 && (empty || owned))
        return sr_fail_segment(ENOENT, "segment '%s' is still being created", name);
    if (short_file || magic != SR_MAGIC)
        return sr_fail_segment(EBADMSG, "'%s' is not a shm_ring segment: it lacks the magic", name);
    /* [recognise] */
    atomic_thread_fence(memory_order_acquire);
    if (sr_os_read(segment->fd, identity, sizeof *identity, offsetof(struct sr_header, identity)))
        return sr_damaged(name, "it is truncated");
    if (identity->version != SR_LAYOUT_VERSION)
        return sr_fail_segment(EPROTO,
                               "segment '%s' has layout version %" PRIu32 ", and this shm_ring "
                               "knows only %d: use one release on both sides",
                               name, identity->version, SR_LAYOUT_VERSION);
    return SHM_RING_OK;
}

static int read_segment(struct sr_segment *segment)
{
    struct sr_geometry *g = &segment->geometry;
    struct sr_identity identity = {0};
    struct sr_file_facts facts;
    const char *wrong;
    int status = read_identity(segment, &identity);
    if (status)
        return status;
    if ((wrong = sr_geometry_start(g, &identity.plan)))
        return sr_damaged(segment->name, wrong);
    if ((status = make_room_for_spec(segment)))
        return status;
    if (sr_os_read(segment->fd, segment->spec, spec_bytes(g), g->fields_at))
        return sr_damaged(segment->name, "it is truncated");
    if (sr_plan_checksum(&g->plan, segment->spec, spec_bytes(g)) != identity.checksum)
        return sr_damaged(segment->name, "its header does not match its checksum");
    if ((wrong = finish_geometry(segment)))
        return sr_damaged(segment->name, wrong);
    if (sr_os_facts(segment->fd, &facts) || facts.size < g->total)
        return sr_damaged(segment->name, "it is truncated");
    segment->id = identity.id;
    segment->creator_pid = identity.creator_pid;
    return map(segment);
}

int sr_segment_attach(const char *name, struct sr_segment **out)
{
    struct sr_segment *segment = new_segment(name);
    if (!segment)
        return no_memory();
    int fd, status = sr_name_open(name, &fd);
    if (!status) {
        segment->fd = fd;
        status = read_segment(segment);
    }
    return hand_over(status, segment, out);
}

void sr_segment_unlink(struct sr_segment *segment)
{
    sr_name_release(segment->name, segment->fd, &segment->creator);
}

void sr_segment_free(struct sr_segment *segment)
{
    sr_segment_unlink(segment);
    if (segment->header)
        sr_os_unmap((char *)segment->header, segment->mapped);
    if (segment->fd >= 0)
        sr_os_close(segment->fd);
    free(segment->spec);
    free(segment->spans);
    free(segment);
}
