/* The methods of _core.Segment that have files of their own. */
#ifndef SR_PYTHON_SEGMENT_H
#define SR_PYTHON_SEGMENT_H

#include "../binding.h"

typedef unsigned long long ull;

/* report.c */
PyObject *segment_describe(Segment *self, PyObject *args);
PyObject *segment_fields(Segment *self, PyObject *args);
PyObject *segment_lane(Segment *self, PyObject *args);
PyObject *segment_reader(Segment *self, PyObject *args);
PyObject *segment_counters(Segment *self, PyObject *args);
PyObject *segment_status(Segment *self, PyObject *args);

/* weights.c */
PyObject *segment_weight_store(Segment *self, PyObject *args);
PyObject *segment_post(Segment *self, PyObject *args);
PyObject *segment_try_lock(Segment *self, PyObject *args);

#endif
