/* A Latest with one read; see csrc/latest/latest.h. Memory is in order here, and stamp.pml has the
 * fences. With RIVALS there are two writers, of which one may die anywhere. Otherwise there is one
 * writer with many puts, and the reader must be done after a few misses. */
#define BUFFERS 4
#if RIVALS
#define PUTS 2
#define VERSIONS 5
#else
#define PUTS 14
#define VERSIONS 16
#endif
#define MOST_MISSES 5

byte version = 1, current;
byte writer[BUFFERS], stamp[BUFFERS], published[BUFFERS], low[BUFFERS], high[BUFFERS];
bool pinned[BUFFERS], dead[3];
byte value_of[VERSIONS + 1]; /* what each version was, for the assertion */

proctype write(byte me; byte puts) {
    byte i, known;
    {
        do
        :: puts == 0 -> break
        :: else ->
            i = 0;
            do
            :: atomic { writer[i] == 0 || dead[writer[i]] -> writer[i] = me };
                if
                :: SPARES_CURRENT && current == i
                :: else ->
                    if
                    :: HEEDS_PINS && pinned[i]
                    :: else -> break
                    fi
                fi;
                atomic { writer[i] = 0; i = (i + 1) % BUFFERS }
            :: atomic { writer[i] != 0 && !dead[writer[i]] -> i = (i + 1) % BUFFERS }
            od;
            if :: CLEARS -> stamp[i] = 0 :: else fi;
            low[i] = 20 * me + puts;
            high[i] = 20 * me + puts;
            do
            :: known = version;
                stamp[i] = known + 1;
                if
                :: atomic { version == known -> version++; current = i; value_of[version] = 20 * me + puts };
                    break
                :: version != known
                fi
            od;
            published[i] = known + 1;
            atomic { writer[i] = 0; puts--; known = 0 }
        od
    } unless { dead[me] }
}

proctype kill() { dead[2] = true }

proctype read() {
    byte oldest, misses, i, wanted, first, last;
    bool is_there;
    oldest = version;
find:
    assert(RIVALS || misses <= MOST_MISSES);
    for (i : 0 .. BUFFERS - 1) {
        if
        :: pinned[i] ->
            wanted = (TAKES_CONFIRMED -> published[i] : stamp[i]);
            if :: wanted >= oldest && stamp[i] == wanted -> goto copy :: else fi
        :: else
        fi
    }
    atomic { wanted = version; i = current };
    is_there = stamp[i] == wanted;
    assert(is_there || version != wanted); /* which the C takes for damage */
    if :: !is_there -> misses++ :: else fi;
    if
    :: (misses > 0 || RIVALS) && !pinned[i] -> pinned[i] = true; goto find
    :: else -> if :: !is_there -> goto find :: else fi
    fi;
copy:
    first = low[i];
    last = high[i];
    if :: LOOKS_AGAIN && stamp[i] != wanted -> atomic { misses++; first = 0; last = 0 }; goto find :: else fi;
    assert(first == last && first == value_of[wanted] && wanted <= version)
}

init {
    atomic {
        stamp[0] = 1; published[0] = 1; low[0] = 1; high[0] = 1; value_of[1] = 1;
        run write(1, PUTS);
        if :: RIVALS -> run write(2, 1); run kill() :: else fi;
        run read()
    }
}
