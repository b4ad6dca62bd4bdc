"""Usage: mutants.py CSRC BUILD. Breaks a copy of the core, and expects the right check to say so.

A mutant that does not apply, does not compile, or fails for another reason is an error.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from labels import Source

HERE = Path(__file__).parent


def weaken(label):
    def mutate(source):
        span = source.labelled(label)
        source[span] = re.sub(r"memory_order_\w+", "memory_order_relaxed", source[span])

    return mutate


def drop(label):
    def mutate(source):
        source[source.labelled(label)] = ";"

    return mutate


def commit_before_payload(source):
    span = source.body("sr_producer_frame")
    early = "struct sr_lane early = p->lane; early.written += sr_frame_units(size);"
    before, keyword, after = source[span].rpartition("return ")
    source[span] = f"{before}{early} sr_lane_commit(&early);\n{keyword}{after}"


def horizon_after_cursors(source):
    statement = source[source.labelled("horizon")]
    source[source.find(r"\n *(if \(c->ticketed\) /\* \[horizon\][^;]*;)")] = ""
    span = source.find(r"(if \(!sr_lane_peek\([^;]*;)")
    source[span] = f"{source[span]}\n        /* [horizon] */ {statement}"


def listen_and_clear(source):
    """Ring once per sleep the usual way, in which a waker that dies silences the others."""
    span = source.labelled("listen")
    source[span] = "uint32_t sleep = atomic_fetch_and(bell->sleep, ~UINT32_C(1));"


def trust_cursor(source):
    span = source.body("sr_lane_peek")
    source[span] = source[span].replace("return false;", "(void)0;")


def trust_length(source):
    span = source.body("is_sound")
    source[span] = source[span].replace("record->max_length", "SR_MAX_LENGTH")


def withdraw_always(source):
    source[source.find(r"(if \(bell->shared\)\s*return;)")] = ""


# Each is a target, what picks its test, and what the failure must say.
def race(test):
    return "tsan", test, "ThreadSanitizer: data race"


def violation(model):
    return "model", model, "assertion violated"


TORN = "ptrace", "put bytes, SPSC", r"failed: whole.*wrong after a kill"
OVERTAKEN = "ptrace", "wait and sleep", r"failed: in_order.*wrong after a stop"
SILENCED = "ptrace", "put a record, MPSC", r"a lost wake.*wrong after a kill"
NOT_RENEWED = "ptrace", "ask again", r"failed: trail_is"
UNBOUNDED = "fuzz", "", "to repeat it"

MUTANTS = [
    ("[commit] relaxed", "ring/lane.h", weaken("commit"), [race("SPSC"), violation("tickets")]),
    ("[release] relaxed", "ring/lane.h", weaken("release"), [race("SPSC")]),
    ("[ask] relaxed", "channel/client.c", weaken("ask"), [race("channel")]),
    ("[answer] relaxed", "channel/answer.c", weaken("answer"), [race("channel")]),
    ("[commit] before the payload", "ring/producer.h", commit_before_payload, [TORN]),
    ("no [sleeper fence]", "sync/doorbell.h", drop("sleeper fence"), [violation("doorbell")]),
    ("no [waker fence]", "sync/doorbell.h", drop("waker fence"), [violation("doorbell")]),
    ("[horizon] late", "ring/consumer.c", horizon_after_cursors, [violation("tickets"), OVERTAKEN]),
    ("[listen] clears the sleep", "sync/doorbell.h", listen_and_clear, [SILENCED]),
    ("no [knock fence]", "channel/client.c", drop("knock fence"), [violation("watch")]),
    ("no [unwatch fence]", "channel/intake.c", drop("unwatch fence"), [violation("watch")]),
    ("no [rewatch]", "channel/intake.c", drop("rewatch"), [violation("watch")]),
    ("no [withdraw fence]", "channel/client.c", drop("withdraw fence"), [violation("withdraw")]),
    ("no [renew]", "channel/client.c", drop("renew"), [violation("withdraw"), NOT_RENEWED]),
    ("[backlog] relaxed", "channel/client.c", weaken("backlog"), [violation("closing")]),
    ("no [use fence]", "channel/room.c", drop("use fence"), [violation("closing")]),
    ("no [empty fence]", "channel/room.c", drop("empty fence"), [violation("closing")]),
    ("a sharer withdraws", "sync/doorbell.h", withdraw_always, [violation("threads")]),
    ("a length without its bound", "channel/intake.c", trust_length, [UNBOUNDED]),
    ("[peek] without its bound", "ring/lane.h", trust_cursor, [UNBOUNDED]),
]


def run_check(scratch, target, only, complaint):
    command = ["make", "-C", HERE, target, f"ONLY={only}", f"PYTHON={sys.executable}"]
    command += [f"CSRC={scratch / 'csrc'}", f"BUILD={scratch}"]
    if "lost wake" in complaint:
        command.append("HANG_SECONDS=3")
    environment = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )


def main(csrc, build):
    shutil.rmtree(build, ignore_errors=True)
    for number, (name, file, mutate, checks) in enumerate(MUTANTS):
        scratch = Path(build, str(number))
        mutate(Source(shutil.copytree(csrc, scratch / "csrc"), file))
        for target, only, complaint in checks:
            done = run_check(scratch, target, only, complaint)
            if not done.returncode or not re.search(complaint, done.stdout, re.DOTALL):
                sys.exit(f"{done.stdout}\nmutants: {target} does not catch {name}; see {scratch}")
        print(f"mutants: {name:28} turns {' and '.join(check[0] for check in checks)} red")
    print(f"mutants: {len(MUTANTS)} of {len(MUTANTS)} caught")


if __name__ == "__main__":
    main(*sys.argv[1:])
