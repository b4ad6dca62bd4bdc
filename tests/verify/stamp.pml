/* One buffer of a Latest behind a store buffer. It holds version 1, and a writer replaces that.
 * A reader that finds the same stamp before and after its copy must have that version, whole. */
#define WORDS 3
#define PROCESSES 1
#include "memory.pml"

#define STAMP 0
#define LOW 1
#define HIGH 2
#define WRITER 0

proctype write() {
    store(WRITER, STAMP, 0, false);
    fence(WRITER, CLEAR_FENCE);
    store(WRITER, LOW, 2, false);
    store(WRITER, HIGH, 2, false);
    store(WRITER, STAMP, 2, STAMP_RELEASES)
}

proctype read() {
    byte before, first, last;
    before = memory[STAMP];
    first = memory[LOW];
    last = memory[HIGH];
    assert(before == 0 || memory[STAMP] != before || (first == before && last == before))
}

init { atomic { memory[STAMP] = 1; memory[LOW] = 1; memory[HIGH] = 1; run write(); run read() } }
