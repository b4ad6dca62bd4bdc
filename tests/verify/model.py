"""Usage: model.py CSRC BUILD [MODEL]. Runs Spin on each model, with switches read from the C."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from labels import Source

HERE = Path(__file__).parent


def releases(source, label):
    return bool(
        re.search(r"memory_order_(release|acq_rel|seq_cst)", source[source.labelled(label)])
    )


def fences(source, label):
    return source[source.labelled(label)] == "atomic_thread_fence(memory_order_seq_cst);"


def fences_before_listening(source, function):
    body = source[source.body(function)]
    return "sr_doorbell_fence();" in body[: body.index("sr_doorbell_is_due(")]


def doorbell(csrc):
    source = Source(csrc, "sync/doorbell.h")
    return {
        "SLEEPER_FENCE": fences(source, "sleeper fence"),
        "WAKER_FENCE": fences(source, "waker fence")
        and fences_before_listening(source, "sr_doorbell_ring")
        and fences_before_listening(Source(csrc, "channel/answer.c"), "wake"),
        "RING_RELEASES": releases(source, "ring"),
        "COMMIT_RELEASES": releases(Source(csrc, "ring/lane.h"), "commit"),
    }


def tickets(csrc):
    source = Source(csrc, "ring/consumer.c")
    return {
        "HORIZON_FIRST": source.labelled("horizon") < source.find(r"(sr_lane_peek)\("),
        "COMMIT_RELEASES": releases(Source(csrc, "ring/lane.h"), "commit"),
    }


def watch(csrc):
    client, intake = Source(csrc, "channel/client.c"), Source(csrc, "channel/intake.c")
    ring = client[client.body("ring")]
    return {
        "KNOCK_FENCE": client[client.labelled("knock fence")] == "sr_doorbell_fence();",
        "SECOND_FENCE": "sr_doorbell_fence();" in ring[ring.index("[knock]") :],
        "UNWATCH_FENCE": fences(intake, "unwatch fence"),
        "REWATCHES": "atomic_fetch_or" in intake[intake.labelled("rewatch")],
    }


def withdraw(csrc):
    client, intake = Source(csrc, "channel/client.c"), Source(csrc, "channel/intake.c")
    scan = intake[intake.body("scan_lane")]
    return {
        "WITHDRAW_FENCE": client[client.labelled("withdraw fence")] == "ring(c);"
        and client[client.labelled("knock fence")] == "sr_doorbell_fence();",
        "RENEWS": "set_withdrawn" in client[client.labelled("renew")],
        "ASK_RELEASES": releases(client, "ask"),
        "HEEDS_AFTER_NOTICE": scan.index("notice(") < scan.index("heed_withdrawals("),
    }


def closing(csrc):
    closer, room = Source(csrc, "channel/closing.c"), Source(csrc, "channel/room.c")
    return {
        "BACKLOG_RELEASES": releases(Source(csrc, "channel/client.c"), "backlog"),
        "BACKLOG_FIRST": closer.labelled("see backlog") < closer.find(r"(sr_open_slots)\("),
        "USE_FENCE": fences(room, "use fence"),
        "EMPTY_FENCE": fences(room, "empty fence"),
    }


def threads(csrc):
    source = Source(csrc, "sync/doorbell.h")
    return {
        "SHARERS_STAY": "bell->shared" in source[source.body("sr_doorbell_withdraw")],
        "SLEEPER_FENCE": fences(source, "sleeper fence"),
    }


def check(name, switches, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in (f"{name}.pml", "memory.pml"):
        shutil.copy(HERE / file, folder)
    settings = [f"{switch}={int(on)}" for switch, on in switches.items()]
    for command in (
        ["spin", *(f"-D{setting}" for setting in settings), "-a", f"{name}.pml"],
        ["cc", "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    report = subprocess.run(["./pan", "-n"], cwd=folder, capture_output=True, text=True).stdout
    states = re.search(r"(\d+) states, stored", report)
    complete = not re.search("not completed|too small|out of memory", report)
    if not (states and complete and "errors: 0" in report):
        sys.exit(f"{report}\nmodel: {name} fails with {' '.join(settings)}; see {folder}")
    print(f"model: {name}: {int(states[1]):,} states, no error, with {' '.join(settings)}")


if __name__ == "__main__":
    csrc, build, *only = sys.argv[1:]
    models = {"doorbell": doorbell, "tickets": tickets, "watch": watch, "threads": threads}
    models |= {"withdraw": withdraw, "closing": closing}
    for name in only or models:
        check(name, models[name](csrc), Path(build, name))
