/* Moving a reply out of its slot and its overflow area, into the client's private memory. */
#ifndef SR_REPLY_H
#define SR_REPLY_H

#include "overflow.h"

struct sr_moved {
    char *data;        /* from malloc(): a reply's head and then its payload; or NULL */
    uint64_t overflow; /* the bytes of an object that came from the area, or 0 */
};

/* How much of a slot the payload of this request's reply can take, if it is no error. */
uint64_t sr_reply_bytes(const struct sr_geometry *g, const struct sr_request_head *request);

/* Whether the reply in an answered slot is an object that lies in the slot's area. */
bool sr_reply_overflows(const struct sr_geometry *g, const struct sr_request_head *request,
                        const char *slot);

/* These return false if there is no memory. The first copies the reply of an answered slot, and
 * frees the area that it was in. The second makes a reply of the core's last error. */
bool sr_reply_move(struct sr_moved *moved, const struct sr_request_head *request, const char *slot,
                   struct sr_area area);
bool sr_reply_make_error(struct sr_moved *moved, struct sr_reply_head head);

#endif
