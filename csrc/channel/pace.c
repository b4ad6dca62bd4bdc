#include "pace.h"

enum { WARM_BATCHES = 3 };

static float least(float a, float b) { return a < b ? a : b; }

/* The most that a batch of so many rows can plausibly take, going by one point. */
static float bound(struct sr_pace_point point, float rows)
{
    return rows <= point.rows ? 2 * point.time : 2 * point.time * rows / point.rows;
}

static uint32_t index_of(uint64_t rows)
{
    uint32_t index = rows > 1 ? 64 - (uint32_t)__builtin_clzll(rows - 1) : 0;
    return index < SR_PACE_POINTS ? index : SR_PACE_POINTS - 1;
}

void sr_pace_observe(struct sr_pace *pace, uint64_t rows, int64_t took)
{
    struct sr_pace_point seen = {(float)rows, (float)took + 1};
    uint32_t index = index_of(rows);
    struct sr_pace_point *own = &pace->points[index];
    pace->batches += pace->batches < WARM_BATCHES;
    pace->used = index < pace->used ? pace->used : index + 1;

    /* One slow batch moves a point only so far. One fast batch corrects all that it disproves. */
    for (struct sr_pace_point *point = pace->points; point < pace->points + pace->used; point++) {
        if (!point->rows)
            continue;
        if (point == own || !own->rows)
            seen.time = least(seen.time, bound(*point, seen.rows));
        point->time = least(point->time, bound(seen, point->rows));
    }
    float weight = own->rows ? 0.5f : 1;
    own->rows += weight * (seen.rows - own->rows);
    own->time += weight * (seen.time - own->time);
}

double sr_pace_predict(const struct sr_pace *pace, uint64_t rows)
{
    struct sr_pace_point first = {0}, below = {0};
    double wanted = (double)rows;
    if (pace->batches < WARM_BATCHES)
        return 0;
    for (const struct sr_pace_point *point = pace->points; point < pace->points + pace->used;
         point++) {
        if (!point->rows)
            continue;
        if (wanted <= point->rows)
            return below.time +
                   (point->time - below.time) * (wanted - below.rows) / (point->rows - below.rows);
        below = *point;
        first = first.rows ? first : *point;
    }
    if (below.time <= first.time)
        return below.time;
    double per_row =
        least((below.time - first.time) / (below.rows - first.rows), below.time / below.rows);
    return below.time + per_row * (wanted - below.rows);
}
