#include "tuner.h"

#include "../system/os.h"

#define PERIOD_TIME (10 * SR_MS)
/* With fewer requests, chance would decide the trials of an irregular load. */
enum { PERIOD_BATCHES = 8, PERIOD_REQUESTS = 256 };

/* Waiting for more costs latency, so it has to be this much faster. */
#define MARGIN 1.05

static void end_period(struct sr_tuner *tuner, double rate)
{
    if (!tuner->trying) {
        tuner->usual_rate = rate;
        /* Trials come quickly at first and after a change, and rarely once they keep losing. */
        uint32_t interval = tuner->trials_lost < 2 ? 1 : tuner->trials_lost < 4 ? 4 : 16;
        tuner->trying = tuner->wins || ++tuner->periods_kept >= interval;
        return;
    }
    enum sr_quorum rival = sr_tuner_quorum(tuner);
    bool won = rival > tuner->usual ? rate > tuner->usual_rate * MARGIN
                                    : rate * MARGIN > tuner->usual_rate;
    if (won && tuner->wins) {
        tuner->usual = rival;
        tuner->trials_lost = 0;
    }
    tuner->trials_lost += !won;
    tuner->wins = won && !tuner->wins;
    tuner->trying = false;
    tuner->periods_kept = 0;
}

void sr_tuner_observe(struct sr_tuner *tuner, uint32_t requests, int64_t took, int64_t now)
{
    /* One slow batch (a compilation, a pause) must not make the next ones wait as long. */
    int64_t most = 8 * tuner->service_time + SR_MS;
    tuner->service_time += ((took < most ? took : most) - tuner->service_time) / 8;

    tuner->requests += requests;
    if (++tuner->batches < PERIOD_BATCHES || tuner->requests < PERIOD_REQUESTS ||
        now - tuner->began < PERIOD_TIME)
        return;
    end_period(tuner, (double)tuner->requests / (double)(now - tuner->began));
    tuner->began = now;
    tuner->requests = tuner->batches = 0;
}
