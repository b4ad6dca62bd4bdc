/* What the checks of a Latest share. A value is one letter, repeated. */
#ifndef LATEST_HARNESS_H
#define LATEST_HARNESS_H

#include <sys/stat.h>
#include <unistd.h>

#include "harness.h"
#include "latest/latest.h"

enum { SMALL = 48, LARGE = SR_LARGE_VALUE + 5000 };

/* A record has SMALL bytes. It has no name, so nothing is left in /dev/shm. */
static inline struct sr_segment *new_latest(enum sr_kind kind)
{
    struct sr_field field = {"", 'u', 1, .dimensions = 1, .shape = {SMALL}};
    return new_nameless_segment((struct sr_plan){.kind = kind,
                                                 .lanes = 1,
                                                 .readers = 1,
                                                 .capacity = 1,
                                                 .fields = {kind == SR_LATEST_RECORD}},
                                &field);
}

static inline struct sr_latest *open_latest(const struct sr_segment *latest)
{
    struct sr_endpoint *endpoint;
    CHECK(!sr_latest_new(latest, &endpoint));
    return (struct sr_latest *)endpoint;
}

static inline uint64_t put_letter(struct sr_latest *l, char id, uint64_t size)
{
    char *data;
    CHECK(!sr_latest_claim(l, size, &data));
    memset(data, id, size);
    return sr_latest_publish(l);
}

static inline bool is_one_letter(const char *data, uint64_t size)
{
    return !memcmp(data, data + 1, size - 1);
}

static inline uint64_t allocated_bytes(const struct sr_segment *latest)
{
    struct stat facts;
    CHECK(!fstat(latest->fd, &facts));
    return (uint64_t)facts.st_blocks * 512;
}

#endif
