/* A stage is the buffers that Python gave for each method, with the batch that is in them. */
#ifndef SR_PYTHON_STAGE_H
#define SR_PYTHON_STAGE_H

#include "batch.h"

struct stage {
    struct sr_batch batch;
    struct columns inputs[1 + SR_MAX_METHODS];
    PyObject *positions, *flags;
};

/* `list` has an array for each field of the method's request. Returns NULL, or what is wrong. */
const char *stage_bind(struct stage *stage, const struct sr_batcher *b, uint32_t method,
                       PyObject *list, PyObject *positions, PyObject *flags);
bool stage_is_bound(const struct stage *stage, const struct sr_geometry *g);
void stage_clear(struct stage *stage);

#endif
