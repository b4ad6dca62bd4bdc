/* _core.Claims: which worker of a pool has each task, in memory that they all share.
 *
 * The owner must know what a dead worker held. If a worker noted a task after taking it from the
 * queue, a kill between the two would lose it. So the note is the take:
 *
 *     peek and copy the item;  won = claims_claim(ticket, me);  sr_queue_take();  if (won) run it
 *
 * Every getter of that queue takes a ticket only after it has seen it claimed. Whoever wins a claim
 * therefore copied the item while it was untaken, so the copy is whole; see queue.h. If the winner
 * is killed before its take, the next getter loses the claim and takes the item out for it. The
 * owner cancels a task by claiming it.
 *
 * A ticket's word is used again by the ticket CLAIM_WORDS later. The owner puts that one only after
 * the earlier one has left the queue, and it has copied out the claim if it still needs it. */
#ifndef SR_PYTHON_CLAIMS_H
#define SR_PYTHON_CLAIMS_H

#include "../binding.h"

enum { CLAIM_WORDS = 1 << 16, HOLDER_BITS = 16 };

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    _Atomic uint64_t *words; /* each is a ticket, and then its holder; they only grow */
    uint32_t workers;
} Claims;

extern PyTypeObject *claims_type;
bool add_claims(PyObject *module);

static inline bool claims_claim(Claims *self, uint64_t ticket, uint32_t holder)
{
    _Atomic uint64_t *word = &self->words[ticket % CLAIM_WORDS];
    /* [claim task] stands for [take] in queue/get.c: the copy is complete before it is seen. */
    for (uint64_t seen = atomic_load(word); seen >> HOLDER_BITS < ticket;)
        if (atomic_compare_exchange_strong(word, &seen, ticket << HOLDER_BITS | holder))
            return true;
    return false;
}

#endif
