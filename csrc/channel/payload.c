#include "payload.h"

static uint64_t array_bytes(const struct sr_record *record, struct sr_extent extent, uint32_t index)
{
    return sr_round_up((uint64_t)extent.rows * extent.length * record->spans[index].item, 16);
}

uint64_t sr_payload_offset(const struct sr_record *record, struct sr_extent extent, uint32_t index)
{
    uint64_t offset = sr_round_up(extent.rows * record->size, 16);
    for (uint32_t i = 0; record->arrays && i < index; i++)
        offset += array_bytes(record, extent, i);
    return offset;
}

static uint64_t text_bytes(const char *column, uint32_t rows, uint32_t *longest)
{
    const char *cursor = column;
    for (uint32_t size; rows--; *longest = (uint32_t)sr_max(*longest, size))
        sr_payload_next_text(&cursor, SR_MAX_LENGTH, &size);
    return (uint64_t)(cursor - column);
}

uint64_t sr_payload_measure(const struct sr_record *record, struct sr_extent extent,
                            char *const *columns, uint32_t *longest_text)
{
    uint64_t size = sr_payload_offset(record, extent, record->count);
    *longest_text = 0;
    for (uint32_t i = 0; record->texts && i < record->count; i++)
        if (sr_field_is_text(&record->fields[i]))
            size += text_bytes(columns[i], extent.rows, longest_text);
    return size;
}

void sr_payload_pack_ragged(const struct sr_record *record, char *payload, struct sr_extent extent,
                            char *const *columns, uint64_t first, uint32_t padded)
{
    payload += sr_payload_offset(record, extent, 0);
    for (uint32_t i = 0; i < record->count; i++) {
        uint64_t item = record->spans[i].item, size = extent.length * item;
        if (size)
            sr_copy_items(payload, size, columns[i] + first * padded * item, padded * item, size,
                          extent.rows);
        payload += array_bytes(record, extent, i);
    }
    for (uint32_t i = 0, longest = 0; i < record->count; i++)
        if (sr_field_is_text(&record->fields[i])) {
            uint64_t size = text_bytes(columns[i], extent.rows, &longest);
            memcpy(payload, columns[i], size);
            payload += size;
        }
}

/* Writes one element, and then doubles what it has written. */
static void pad(char *to, uint64_t size, const struct sr_field *field)
{
    if (size)
        memcpy(to, field->pad, field->item_bytes);
    for (uint64_t done = field->item_bytes; done < size; done *= 2)
        memcpy(to + done, to, sr_min(done, size - done));
}

void sr_payload_unpack_ragged(const struct sr_record *record, const char *payload,
                              struct sr_extent extent, char *const *columns, uint64_t first,
                              uint32_t padded)
{
    payload += sr_payload_offset(record, extent, 0);
    for (uint32_t i = 0; i < record->count; i++) {
        uint64_t item = record->spans[i].item, size = extent.length * item;
        for (uint32_t row = 0; item && row < extent.rows; row++) {
            char *to = columns[i] + (first + row) * padded * item;
            memcpy(to, payload + row * size, size);
            pad(to + size, padded * item - size, &record->fields[i]);
        }
        payload += array_bytes(record, extent, i);
    }
}
