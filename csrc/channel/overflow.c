#include "overflow.h"

#include <inttypes.h>

#define AREA_BYTES SR_MAX_LANE_BYTES
#define LANE_BYTES (2 * SR_MAX_SLOTS * AREA_BYTES)

static uint64_t offset_of(struct sr_area area)
{
    return SR_OVERFLOW_AT + area.lane * LANE_BYTES + (2 * area.slot + area.side) * AREA_BYTES;
}

static int map(struct sr_area area, uint64_t size, char **base)
{
    int error = sr_os_map_file(area.segment->fd, offset_of(area), size, base);
    if (error)
        return sr_fail_segment(error, "cannot map an object of %" PRIu64 " bytes in '%s': %s", size,
                               area.segment->name, strerror(error));
    return SHM_RING_OK;
}

int sr_overflow_map_to_write(struct sr_area area, uint64_t size, char **base)
{
    if (size > AREA_BYTES)
        return sr_fail(SHM_RING_SPEC_ERROR,
                       "an object of %" PRIu64 " bytes is past the limit of 64 GiB", size);
    int status = sr_segment_allocate(area.segment, offset_of(area), size);
    if (status || (status = map(area, size, base)))
        sr_overflow_free(area);
    else
        sr_os_populate(*base, size);
    return status;
}

int sr_overflow_map_to_read(struct sr_area area, uint64_t size, char **base)
{
    if (size > AREA_BYTES || !sr_os_is_written(area.segment->fd, offset_of(area), size))
        return sr_damaged(area.segment->name, "an object lies past its end, or has a hole");
    return map(area, size, base);
}

void sr_overflow_free(struct sr_area area)
{
    sr_os_deallocate(area.segment->fd, offset_of(area), AREA_BYTES);
}

void sr_overflow_free_lane(const struct sr_segment *segment, uint32_t lane)
{
    if (segment->geometry.has_objects)
        sr_os_deallocate(segment->fd, offset_of((struct sr_area){.lane = lane}), LANE_BYTES);
}

bool sr_overflow_free_if_orphaned(const struct sr_segment *segment, uint32_t lane)
{
    struct sr_lock seat; /* which keeps a successor out meanwhile */
    if (sr_seat_is_held(segment, (struct sr_place){.index = lane}) ||
        sr_os_lock(segment->fd, SR_LOCK_WRITERS + lane, &seat))
        return false;
    bool is_idle = !sr_open_slots(sr_segment_block(segment, lane));
    if (is_idle)
        sr_overflow_free_lane(segment, lane);
    sr_os_unlock(&seat);
    return is_idle;
}
