"""Usage: queue_mutants.py CSRC BUILD. The queue's mutants; see mutants.py."""

import sys

import mutants
from mutants import weaken


def replace(pattern, text):
    def mutate(source):
        source[source.find(f"({pattern})")] = text

    return mutate


def violation(model):
    return "queue-model", model, "assertion violated"


def stepped(scenario, complaint):
    return "ptrace", f"queue: {scenario}", f"failed: {complaint}.*wrong after a stop"


mutants.MUTANTS = [
    (
        "no [displace]",
        "queue/put.c",
        replace(r"record_last\(q, tail\);", "(void)record_last;"),
        [violation("two-putters")],
    ),
    (
        "maxsize is checked once",
        "queue/put.c",
        replace(r"is_bounded && is_full\(q, tail\)", "is_bounded && false"),
        [violation("one-place"), stepped("put, with a rival", "within_maxsize")],
    ),
    (
        "[claim] ignores a seal",
        "queue/put.c",
        replace(r"!atomic_compare_exchange_strong\(&p->view.chunk->write[^\n]*\)(?=\))", "!need"),
        [violation("two-getters")],
    ),
    (
        "`head` is not looked at again",
        "queue/get.c",
        replace(r"atomic_load\(&q->header->head\) != head", "false"),
        [violation("two-getters"), stepped("get, the last item", "undisturbed")],
    ),
    (
        "`read` is not looked at again",
        "queue/get.c",
        replace(r"atomic_load\(&chunk->read\) != position", "false"),
        [violation("two-getters")],
    ),
    (
        "clearing wakes nobody",
        "queue/wait.c",
        replace(r"(?<=0\);\n) *sr_doorbell_wake[^;]*;", ""),
        [violation("crowd")],
    ),
    (
        "[reuse] relaxed",
        "queue/put.c",
        weaken("reuse"),
        [("queue-tsan", "", "ThreadSanitizer: data race")],
    ),
    (
        "a size without its bound",
        "queue/get.c",
        replace(r"size > sr_chunk_capacity\(view\) - sizeof \*frame", "false"),
        [("queue-fuzz", "", "failed: bounded")],
    ),
]

if __name__ == "__main__":
    mutants.main(*sys.argv[1:])
