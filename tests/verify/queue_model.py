"""Usage: queue_model.py CSRC BUILD [MODEL]. Runs Spin on the queue's models."""

import sys
from pathlib import Path

from labels import Source
from model import check


def queue(csrc, **shape):
    put, get = Source(csrc, "queue/put.c"), Source(csrc, "queue/get.c")
    commit, look = put[put.body("commit")], get[get.body("look_in_lane")]
    return "queue", {
        "TWO_GETTERS": False,
        "BOUNDED": False,
        **shape,
        "RECORDS_LAST": "record_last(" in commit,
        "RECHECKS_FULL": "is_full(" in commit,
        "CLAIM_CAN_FAIL": "compare_exchange" in put[put.labelled("claim")],
        "RECHECKS_READ": "->read) != position" in look,
        "RECHECKS_HEAD": "->head) != head" in look,
    }


def crowd(csrc):
    source = Source(csrc, "queue/wait.c")
    wakes_all = "sr_doorbell_wake(" in source[source.body("sr_queue_wake_one")]
    return "crowd", {"CLEARING_WAKES_ALL": wakes_all}


def claims(csrc):
    items, header = (
        Source(csrc, "python/queue/queue_items.c"),
        Source(csrc, "python/queue/claims.h"),
    )
    take = items[items.body("commit_take")]
    return "claims", {
        "CLAIMS_FIRST": take.index("claims_claim(") < take.rindex("sr_queue_take("),
        "CLAIMS_ONLY_GROW": "HOLDER_BITS < ticket" in header[header.body("claims_claim")],
    }


if __name__ == "__main__":
    csrc, build, *only = sys.argv[1:]
    models = {
        "two-getters": queue(csrc, TWO_GETTERS=True),
        "two-putters": queue(csrc),
        "one-place": queue(csrc, BOUNDED=True),
        "crowd": crowd(csrc),
        "claims": claims(csrc),
    }
    for name in only or models:
        check(*models[name], Path(build, name))
