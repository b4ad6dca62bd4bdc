#include "status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

static _Thread_local char text[SR_ERROR_BYTES];
static _Thread_local int last_number;

int sr_fail(int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return status;
}

int sr_fail_segment(int number, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    errno = last_number = number;
    return SHM_RING_SEGMENT_ERROR;
}

int sr_damaged(const char *name, const char *what)
{
    return sr_fail_segment(EBADMSG, "segment '%s' is damaged: %s", name, what);
}

const char *sr_error_text(void) { return text; }

int sr_error_number(void) { return last_number; }
