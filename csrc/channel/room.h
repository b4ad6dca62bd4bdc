/* The memory behind a client's lane.
 *
 * A lane has addresses for the largest requests, and memory only for those that are sent. Before a
 * request goes into a slot, the client allocates what the request and its reply will touch, because
 * touching a hole in a full /dev/shm is SIGBUS.
 *
 * When the channel has finished, its creator empties the lanes, so that an idle client keeps no
 * memory. It passes over a lane that is in use, which that lane's client empties later:
 *
 *     client                               creator
 *     set `in_use`;                        finish;
 *     fence;                               fence;
 *     if (not finished) touch the lane;    if (not `in_use`) empty the lane;
 *
 * One of them sees the other's store, so nobody touches a lane that has been emptied. */
#ifndef SR_ROOM_H
#define SR_ROOM_H

#include "slot.h"

/* Bytes of one slot: from its start, and from the head of its reply. */
struct sr_need {
    uint64_t request, reply;
};

struct sr_room {
    const struct sr_segment *segment;
    uint32_t lane;
    bool in_use;
    uint64_t bytes, params_bytes;
    int64_t grow_after;
    struct sr_need held[SR_MAX_SLOTS];
    int64_t needed_at[SR_MAX_SLOTS]; /* when a large slot last held a request of about its size */
};

void sr_room_init(struct sr_room *room, const struct sr_segment *segment, uint32_t lane);

/* These bracket all use of the lane. The first fails if the channel has finished. */
int sr_room_enter(struct sr_room *room);
void sr_room_leave(struct sr_room *room);

/* Whether /dev/shm has so many bytes for a request that could wait instead. */
bool sr_room_can_spare(const struct sr_room *room, uint64_t bytes);

/* Gives a vacant slot what a request needs, unless that would be greedy. Each client that shares
 * the seat adds to what the lane may take. With `may_shrink`, memory that has lain idle goes back.
 */
bool sr_room_fit(struct sr_room *room, uint32_t slot, struct sr_need need, uint32_t sharers,
                 bool may_shrink);

/* Makes sure that a request can be sent sooner or later, by giving the first slot room for it. */
int sr_room_guarantee(struct sr_room *room, struct sr_need need);

int sr_room_hold_params(struct sr_room *room, uint32_t rows);

/* For a client that leaves its seat: gives back all that the next holder does not count on. */
void sr_room_free(struct sr_room *room);

/* For the creator of a finished channel: empties all that nobody will touch again. */
void sr_channel_free_memory(const struct sr_segment *segment);

#endif
