/* The rows of one request or reply, as they lie in a slot. They take only the bytes that they have:
 *
 *     the fixed fields, as `rows` structs | each ragged array: rows x length items | each text
 *
 * Each array begins at a multiple of 16. A text field is, for each row, a uint32 and that many
 * bytes. As a column it has that same form, and a ragged array's column has `padded` items in each
 * row. */
#ifndef SR_PAYLOAD_H
#define SR_PAYLOAD_H

#include "../segment/record.h"

struct sr_extent {
    uint32_t rows, length;
};

/* Where the ragged array in field `index` begins; with record->count, where the texts do. */
uint64_t sr_payload_offset(const struct sr_record *record, struct sr_extent extent, uint32_t index);

/* The bytes that sr_payload_pack() would write, and the length of the longest text among them. */
uint64_t sr_payload_measure(const struct sr_record *record, struct sr_extent extent,
                            char *const *columns, uint32_t *longest_text);

void sr_payload_pack_ragged(const struct sr_record *record, char *payload, struct sr_extent extent,
                            char *const *columns, uint64_t first, uint32_t padded);
void sr_payload_unpack_ragged(const struct sr_record *record, const char *payload,
                              struct sr_extent extent, char *const *columns, uint64_t first,
                              uint32_t padded);

/* Takes rows from `first` on out of the columns, and trims their ragged arrays. */
static inline void sr_payload_pack(const struct sr_record *record, char *payload,
                                   struct sr_extent extent, char *const *columns, uint64_t first,
                                   uint32_t padded)
{
    sr_record_pack(record, payload, columns, first, extent.rows);
    if (record->arrays || record->texts)
        sr_payload_pack_ragged(record, payload, extent, columns, first, padded);
}

/* The reverse, which pads ragged arrays. It leaves texts to sr_payload_next_text(). */
static inline void sr_payload_unpack(const struct sr_record *record, const char *payload,
                                     struct sr_extent extent, char *const *columns, uint64_t first,
                                     uint32_t padded)
{
    sr_record_unpack(record, payload, columns, first, extent.rows);
    if (record->arrays)
        sr_payload_unpack_ragged(record, payload, extent, columns, first, padded);
}

/* Returns the text at *cursor, and moves past it. The size is untrusted, so it is cut to `max`. */
static inline const char *sr_payload_next_text(const char **cursor, uint32_t max, uint32_t *size)
{
    const char *text = *cursor + sizeof *size;
    memcpy(size, *cursor, sizeof *size);
    atomic_signal_fence(memory_order_seq_cst); /* so that it is read once */
    *size = (uint32_t)sr_min(*size, max);
    *cursor = text + *size;
    return text;
}

static inline bool sr_field_is_text(const struct sr_field *field)
{
    return field->ragged > SR_RAGGED_ARRAY;
}

#endif
