/* The hook by which greenlets take turns. shm_ring/_turns is its other half.
 *
 * A thread whose greenlets take turns never sleeps in the core. It polls, and between the polls it
 * lets its scheduler run the others:
 *
 *     struct turn turn = {0};
 *     while ((status = sr_..._wait(endpoint, POLL)) == SHM_RING_TIMEOUT && there is time)
 *         if (turn_pass(&turn, keeper, &endpoint->bell, deadline)) return -1;
 *
 * While a greenlet is suspended, its C stack is moved away. So nothing that other greenlets use may
 * point into the stack of a function that waits. */
#ifndef SR_PYTHON_TURNS_H
#define SR_PYTHON_TURNS_H

#include "../binding.h"

enum { POLL = 1 }; /* a deadline that has passed */

/* Whether this thread has a scheduler: a pool's, or gevent's. It sets no exception. */
bool thread_takes_turns(void);

static inline bool waits_in_turns(const struct timeout *timeout)
{
    return timeout->seconds != 0 && thread_takes_turns();
}

struct turn {
    bool announced;
    uint32_t seen;
};

/* Calls of this alternate. One announces a sleep and returns at once, for the last look. The next
 * lets others run until the bell rings, the deadline comes, or a sleep's bound has passed. `keeper`
 * keeps the bell mapped. */
int turn_pass(struct turn *turn, PyObject *keeper, struct sr_doorbell *bell, int64_t deadline);

/* Lets others run until `seat._ready()` names `call`, or `seat._poll()` fails, or the deadline. The
 * scheduler publishes the seat's calls once all greenlets have had their turn. */
int turn_await_reply(PyObject *seat, PyObject *call, int64_t deadline);

/* Sleeps, or lets others run, for this long. */
int pause_for(int64_t duration);

bool add_turns(PyObject *module);

#endif
