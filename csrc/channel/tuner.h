/* max_wait=None: how many of the active clients a batch is worth holding back for.
 *
 * Leaving at once lets the actors of one batch work while the next runs. Waiting for all of them
 * pays the model's fixed cost least often, but idles a core meanwhile. Waiting for half does some
 * of both. Which is best depends on the model, the actors and the cores, so the tuner measures it:
 * now and then it tries another quorum for one period, and changes over after two wins in a row. */
#ifndef SR_TUNER_H
#define SR_TUNER_H

#include <stdbool.h>
#include <stdint.h>

enum sr_quorum { SR_ANY, SR_HALF, SR_ALL, SR_QUORUMS };

/* All zeros is a tuner that starts by leaving at once. */
struct sr_tuner {
    int64_t service_time; /* of recent batches, from gather to scatter */
    enum sr_quorum usual;
    bool trying;
    uint32_t wins, trials_lost, periods_kept;
    double usual_rate; /* of the last period that was not a trial */

    /* The period so far. */
    int64_t began;
    uint64_t requests, batches;
};

void sr_tuner_observe(struct sr_tuner *tuner, uint32_t requests, int64_t took, int64_t now);

/* The two other quorums take turns at the trials. */
static inline enum sr_quorum sr_tuner_quorum(const struct sr_tuner *tuner)
{
    return tuner->trying ? (tuner->usual + 1 + tuner->trials_lost % 2) % SR_QUORUMS : tuner->usual;
}

static inline int64_t sr_tuner_max_wait(const struct sr_tuner *tuner)
{
    return sr_tuner_quorum(tuner) == SR_ANY ? 0 : 2 * tuner->service_time;
}

#endif
