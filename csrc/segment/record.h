/* Copies between records, which lie one after another as C structs, and columns: one array per
 * field, with the rows along its first axis. A NULL column is passed over. */
#ifndef SR_RECORD_H
#define SR_RECORD_H

#include <string.h>

#include "geometry.h"

/* Constant sizes become single moves. */
static inline void sr_copy_item(char *to, const char *from, uint64_t size)
{
    switch (size) {
    case 1:
        *to = *from;
        break;
    case 4:
        memcpy(to, from, 4);
        break;
    case 8:
        memcpy(to, from, 8);
        break;
    default:
        memcpy(to, from, size);
    }
}

/* Copies `count` items of `size` bytes between arrays with the given strides. */
static inline void sr_copy_items(char *to, uint64_t to_stride, const char *from,
                                 uint64_t from_stride, uint64_t size, uint64_t count)
{
    if (count == 1 || to_stride == from_stride)
        sr_copy_item(to, from, size * count);
    else
        for (; count--; to += to_stride, from += from_stride)
            sr_copy_item(to, from, size);
}

/* Rows `first` to `first + count` of the columns become `count` records. */
static inline void sr_record_pack(const struct sr_record *record, char *records,
                                  char *const *columns, uint64_t first, uint64_t count)
{
    for (uint32_t i = 0; i < record->count; i++) {
        struct sr_span span = record->spans[i];
        if (columns[i] && span.size)
            sr_copy_items(records + span.offset, record->size, columns[i] + first * span.size,
                          span.size, span.size, count);
    }
}

static inline void sr_record_unpack(const struct sr_record *record, const char *records,
                                    char *const *columns, uint64_t first, uint64_t count)
{
    for (uint32_t i = 0; i < record->count; i++) {
        struct sr_span span = record->spans[i];
        if (columns[i] && span.size)
            sr_copy_items(columns[i] + first * span.size, span.size, records + span.offset,
                          record->size, span.size, count);
    }
}

#endif
