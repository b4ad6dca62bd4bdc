"""Usage: latest_model.py CSRC BUILD [MODEL]. Runs Spin on the models of a Latest."""

import sys
from pathlib import Path

from labels import Source
from model import check, fences, releases


def latest(csrc, *, rivals):
    write, read = Source(csrc, "latest/write.c"), Source(csrc, "latest/read.c")
    claim = write[write.body("try_claim")]
    return "latest", {
        "RIVALS": rivals,
        "SPARES_CURRENT": "is_current(" in claim,
        "HEEDS_PINS": "is_pinned(" in claim,
        "CLEARS": "stamp, 0" in write[write.labelled("clear")],
        "TAKES_CONFIRMED": "->published" in read[read.labelled("see confirmed")],
        "LOOKS_AGAIN": "still_holds(" in read[read.body("sr_latest_is_whole")],
    }


def stamp(csrc):
    write = Source(csrc, "latest/write.c")
    return "stamp", {
        "CLEAR_FENCE": fences(write, "clear fence"),
        "STAMP_RELEASES": releases(write, "stamp"),
    }


if __name__ == "__main__":
    csrc, build, *only = sys.argv[1:]
    models = {
        "two-writers": latest(csrc, rivals=True),
        "fast-writer": latest(csrc, rivals=False),
        "stamp": stamp(csrc),
    }
    for name in only or models:
        check(*models[name], Path(build, name))
