/* Feeds the tuner requests on a made-up clock, "steady" or "random" as the first argument says.
 * Each three after it are one phase: the mean requests per second under each quorum. For each phase
 * it prints the share of requests that each quorum had. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "channel/tuner.h"

enum { REQUESTS = 2000000, MILLISECOND = 1000000 };

int main(int count, char **arguments)
{
    struct sr_tuner tuner = {0};
    int64_t now = 0;
    bool steady = !strcmp(arguments[1], "steady");
    for (int phase = 2; phase + SR_QUORUMS <= count; phase += SR_QUORUMS) {
        double shares[SR_QUORUMS] = {0};
        for (int request = 0; request < REQUESTS; request++) {
            enum sr_quorum quorum = sr_tuner_quorum(&tuner);
            shares[quorum] += 1.0 / REQUESTS;
            double mean_gap = 1e9 / atoi(arguments[phase + quorum]);
            now += (int64_t)(mean_gap * (steady ? 1 : -log(1 - rand() / (RAND_MAX + 1.0))));
            sr_tuner_observe(&tuner, 1, MILLISECOND / 2, now);
        }
        printf("%f %f %f\n", shares[SR_ANY], shares[SR_HALF], shares[SR_ALL]);
    }
    sr_tuner_observe(&tuner, 1, 4000LL * MILLISECOND, now + 4000LL * MILLISECOND);
    printf("%f\n", (double)tuner.service_time / MILLISECOND);
    return 0;
}
