#include "spill.h"

#include <inttypes.h>
#include <string.h>

#include "../system/status.h"

static uint64_t offset_of(const struct sr_segment *segment, uint32_t lane)
{
    return segment->geometry.total + lane * SR_MAX_LANE_BYTES;
}

static int map(const struct sr_segment *segment, uint32_t lane, uint64_t size, char **base)
{
    int error = sr_os_map_file(segment->fd, offset_of(segment, lane), size, base);
    if (error)
        return sr_fail_segment(error, "cannot map an object of %" PRIu64 " bytes in ring '%s': %s",
                               size, segment->name, strerror(error));
    return SHM_RING_OK;
}

int sr_spill_map_to_write(const struct sr_segment *segment, uint32_t lane, uint64_t size,
                          char **base)
{
    if (size > SR_MAX_LANE_BYTES)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "an object of %" PRIu64 " bytes is past the limit of 64 GiB", size);
    int status = sr_segment_allocate(segment, offset_of(segment, lane), size);
    if (status || (status = map(segment, lane, size, base))) {
        sr_spill_free(segment, lane);
        return status;
    }
    sr_os_populate(*base, size);
    return SHM_RING_OK;
}

int sr_spill_map_to_read(const struct sr_segment *segment, uint32_t lane, uint64_t size,
                         char **base)
{
    if (!sr_os_is_written(segment->fd, offset_of(segment, lane), size))
        return sr_damaged(segment->name, "an object lies past its end, or has a hole");
    return map(segment, lane, size, base);
}

void sr_spill_free(const struct sr_segment *segment, uint32_t lane)
{
    if (segment->geometry.plan.kind == SR_OBJECTS)
        sr_os_deallocate(segment->fd, offset_of(segment, lane), SR_MAX_LANE_BYTES);
}

void sr_spill_free_if_orphaned(const struct sr_segment *segment, uint32_t lane)
{
    struct sr_lock seat; /* which keeps a successor out meanwhile */
    if (segment->geometry.plan.kind != SR_OBJECTS ||
        sr_os_lock(segment->fd, SR_LOCK_WRITERS + lane, &seat))
        return;
    const struct sr_lane_block *block = sr_segment_block(segment, lane);
    if (atomic_load(&block->written) == atomic_load(&block->read))
        sr_spill_free(segment, lane);
    sr_os_unlock(&seat);
}
