"""Usage: latest_mutants.py CSRC BUILD. The mutants of a Latest; see mutants.py."""

import sys

import mutants
from mutants import drop, weaken
from queue_mutants import replace

WRITE, READ = "latest/write.c", "latest/read.c"


def violation(model):
    return "latest-model", model, "assertion violated"


def stepped(scenario, complaint):
    return "ptrace", f"latest: {scenario}", f"failed: {complaint}.*wrong after a"


mutants.MUTANTS = [
    ("no [clear]", WRITE, drop("clear"), [violation("fast-writer")]),
    ("no [clear fence]", WRITE, drop("clear fence"), [violation("stamp")]),
    ("[stamp] relaxed", WRITE, weaken("stamp"), [violation("stamp")]),
    (
        "the current buffer is claimed",
        WRITE,
        replace(r"!is_current\(l, index\)", "((void)is_current, true)"),
        [violation("two-writers")],
    ),
    (
        "pins are ignored",
        WRITE,
        replace(r"is_pinned\(l, index\)", "((void)is_pinned, false)"),
        [violation("fast-writer"), stepped("get a large value", "undisturbed")],
    ),
    (
        "an unconfirmed stamp is used",
        READ,
        replace(r"&buffer->published", "&buffer->stamp"),
        [violation("two-writers")],
    ),
    (
        "a copy is not checked",
        READ,
        replace(r"(?<=if \()still_holds\(l, value\)", "value"),
        [("latest-fuzz", "", "failed: whole")],
    ),
]

if __name__ == "__main__":
    mutants.main(*sys.argv[1:])
