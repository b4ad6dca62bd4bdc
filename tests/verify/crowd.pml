/* csrc/queue/wait.c: two getters sleep on one doorbell, and each takes one item. Two putters commit
 * and ring, and a ring wakes one. A getter that was killed in its sleep has left `sleep` set.
 *
 * Claim: no getter is left asleep while an item is there. queue_model.py defines the switch. */
byte items, futex, taken;
bool sleep = true, in_kernel[2];

active [2] proctype getter() {
    byte seen;
    do
    :: atomic { items > 0 -> items--; taken++; break }
    :: items == 0 ->
        seen = futex;
        sleep = true; /* [announce] */
        if
        :: items == 0 ->
            in_kernel[_pid] = (futex == seen);
end:        !in_kernel[_pid]
        :: else
        fi
    od
}

active [3] proctype putter() {
    bool woke;
    if
    :: items++
    :: _pid == 4 /* a ring for an item that somebody else has had */
    fi;
    if
    :: sleep ->
        futex++;
        atomic {
            if
            :: in_kernel[0] -> in_kernel[0] = false; woke = true
            :: in_kernel[1] -> in_kernel[1] = false; woke = true
            :: else
            fi
        }
        if
        :: !woke ->
            sleep = false;
#if CLEARING_WAKES_ALL
            futex++;
            d_step { in_kernel[0] = false; in_kernel[1] = false }
#endif
        :: else
        fi
    :: else
    fi
}

init { timeout; assert(taken == 2) }
