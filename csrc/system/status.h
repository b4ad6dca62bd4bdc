/* How the core reports: a status from shm_ring.h, and a sentence for the calling thread. */
#ifndef SR_STATUS_H
#define SR_STATUS_H

#include "../include/shm_ring.h"

/* A wait slept once and is not over. The caller may answer signals, then calls it again. */
enum { SR_AGAIN = -1 };

/* The longest sentence, with its terminator. A model's traceback is cut to fit. */
enum { SR_ERROR_BYTES = 8192 };

/* Records the sentence and returns `status`. */
int sr_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3), cold));

/* The same for SHM_RING_SEGMENT_ERROR, which carries an errno. */
int sr_fail_segment(int number, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

/* A SHM_RING_SEGMENT_ERROR for shared memory that holds what no peer would have written. */
int sr_damaged(const char *name, const char *what) __attribute__((cold));

const char *sr_error_text(void);
int sr_error_number(void);

#endif
