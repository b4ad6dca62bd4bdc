/* What Python is told of a gathered batch or a control request. */
#ifndef SR_PYTHON_BATCH_H
#define SR_PYTHON_BATCH_H

#include "../records/codec.h"

#include "../../channel/batcher.h"

/* (method, padded length, a list for each text field) */
PyObject *batch_form(const struct sr_batcher *b, const struct sr_batch *batch);

/* Each row's own length, or None if it has no ragged arrays. */
PyObject *batch_lengths(const struct sr_batcher *b, const struct sr_batch *batch);

/* Raises unless the encoded replies have the batch's rows and padded length. */
int batch_check_replies(const struct sr_batch *batch, const Codec *codec,
                        const struct columns *columns);

/* (first position, the rows' flags, params or None) */
PyObject *control_form(const struct sr_batcher *b, Codec *params_codec);

#endif
