#include "endpoint.h"

#include <errno.h>
#include <stdlib.h>

int sr_endpoint_new(const struct sr_segment *segment, struct sr_place place, size_t size,
                    struct sr_endpoint **out)
{
    struct sr_endpoint *endpoint = calloc(1, size);
    if (!endpoint)
        return sr_fail_segment(ENOMEM, "out of memory");
    int status = sr_seat_take(segment, &place, &endpoint->lock);
    if (status) {
        free(endpoint);
        return status;
    }
    endpoint->segment = segment;
    endpoint->place = place;
    endpoint->bell = place.reader ? sr_doorbell_of_reader(segment, place.index)
                                  : sr_doorbell_of_writer(segment, place.index);
    *out = endpoint;
    return SHM_RING_OK;
}

int sr_endpoint_new_seatless(const struct sr_segment *segment, size_t size,
                             struct sr_endpoint **out)
{
    struct sr_endpoint *endpoint = calloc(1, size);
    if (!endpoint)
        return sr_fail_segment(ENOMEM, "out of memory");
    endpoint->segment = segment;
    endpoint->bell = sr_doorbell_of_reader(segment, 0);
    endpoint->bell.shared = true;
    *out = endpoint;
    return SHM_RING_OK;
}

void sr_endpoint_leave(struct sr_endpoint *endpoint, bool failed)
{
    if (sr_os_holds(&endpoint->lock))
        sr_seat_leave(endpoint->segment, endpoint->place, failed);
}

void sr_endpoint_free(struct sr_endpoint *endpoint)
{
    if (endpoint->dispose)
        endpoint->dispose(endpoint);
    sr_endpoint_leave(endpoint, false);
    sr_os_unlock(&endpoint->lock);
    free(endpoint);
}
