/* relay FROM TO [crash]: reads nested records as C structs, changes every field, and sends them on.
 */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "shm_ring.h"

struct record {
    bool done;
    uint8_t camera_rgb[3][5];
    float camera_depth[3];
    double pose_0;
    int16_t pose_1;
    int64_t step;
    int8_t tail;
};

static void must(int status)
{
    if (!status)
        return;
    fprintf(stderr, "status %d: %s\n", status, shm_ring_error());
    exit(1);
}

static shm_ring_endpoint *open_checked(const char *name, int role)
{
    shm_ring_endpoint *endpoint;
    must(shm_ring_open(name, role, &endpoint));
#define CHECK(member, field, dtype)                                                                \
    must(shm_ring_check(endpoint, SHM_RING_RECORD, field, dtype, offsetof(struct record, member),  \
                        sizeof((struct record *)0)->member))
    CHECK(done, "done", "bool");
    CHECK(camera_rgb, "camera.rgb", "uint8");
    CHECK(camera_depth, "camera.depth", "float32");
    CHECK(pose_0, "pose.0", "float64");
    CHECK(pose_1, "pose.1", "int16");
    CHECK(step, "step", "int64");
    CHECK(tail, "tail", "int8");
    must(shm_ring_size(endpoint, SHM_RING_RECORD) != sizeof(struct record));
    return endpoint;
}

int main(int argc, char **argv)
{
    shm_ring_endpoint *from = open_checked(argv[1], SHM_RING_CONSUMER);
    shm_ring_endpoint *to = open_checked(argv[2], SHM_RING_PRODUCER);
    struct record r;
    int status;
    must(shm_ring_expect(from, 1));
    while (!(status = shm_ring_get(from, &r, sizeof r, NULL, SHM_RING_FOREVER))) {
        r.done = !r.done;
        r.camera_rgb[2][4] ^= 0xff;
        r.camera_depth[1] *= 2;
        r.pose_0 += 0.5;
        r.pose_1 = (int16_t)-r.pose_1;
        r.step <<= 32;
        r.tail++;
        must(shm_ring_put(to, &r, sizeof r, SHM_RING_FOREVER));
    }
    must(status != SHM_RING_CLOSED);
    shm_ring_close(from);
    if (argc < 4)
        shm_ring_close(to);
    return 0;
}
