/* csrc/python/queue/claims.h: two workers take two tasks, whose tickets have the same word. One worker
 * may die anywhere, and the owner may cancel. Every step is sequentially consistent.
 *
 * Claims: no task runs twice, after its cancelling, or from a copy that may have been overwritten;
 * and each has run, has been cancelled, or is known to be the dead worker's. */
#define MORTAL 1
#define IMMORTAL 2
#define OWNER 3
#define TASKS 2

byte head, tail;
byte word_ticket, word_holder;
byte first_holder; /* the owner's copy */
byte ends[TASKS + 1];
bool has_died;

inline claim(ticket, holder, won) {
    atomic {
        won = (word_ticket < ticket || !CLAIMS_ONLY_GROW && word_ticket != ticket);
        if
        :: won -> word_ticket = ticket; word_holder = holder
        :: else
        fi
    }
}

inline take(ticket) {
    atomic {
        if
        :: head == ticket - 1 -> head = ticket
        :: else
        fi
    }
}

inline may_die() {
    if
    :: me == MORTAL -> has_died = true; goto gone
    :: true
    fi
}

proctype worker(byte me) {
    byte ticket;
    bool is_whole, won;
    do
    :: head == TASKS -> break
    :: atomic { head < tail -> ticket = head + 1 };
        is_whole = head < ticket; /* the end of the copy */
        if
        :: CLAIMS_FIRST -> claim(ticket, me, won); may_die(); take(ticket)
        :: else -> take(ticket); may_die(); claim(ticket, me, won)
        fi;
        may_die();
        if
        :: won -> atomic { assert(is_whole && !ends[ticket]); ends[ticket]++ }
        :: else
        fi
    od;
gone:
    skip
}

inline may_cancel(ticket) {
    if
    :: claim(ticket, OWNER, won); atomic { ends[ticket] = ends[ticket] + won }
    :: true
    fi
}

proctype owner() {
    bool won;
    tail = 1;
    may_cancel(1);
    head == 1;
    first_holder = word_holder;
    tail = 2;
    may_cancel(2)
}

init {
    atomic { run worker(MORTAL); run worker(IMMORTAL); run owner() };
    _nr_pr == 1;
    assert(ends[1] == 1 || !ends[1] && has_died && first_holder == MORTAL);
    assert(ends[2] == 1 || !ends[2] && has_died && word_ticket == 2 && word_holder == MORTAL)
}
