"""A contender that loses, damages or withholds messages gets no figure."""

import contextlib
import itertools
import re
import time
from functools import partial

import numpy as np
import pytest
from shm_ring.bench import pools, transport
from shm_ring.bench.isolate import isolated
from shm_ring.bench.job import Job
from shm_ring.bench.payloads import WrongPayload
from shm_ring.bench.results import Result, Skipped, missing
from shm_ring.bench.running import Running
from shm_ring.bench.transports.standard import Pipe

from support import python, run


def drop(send, message):
    pass


def repeat(send, message):
    send(message)
    send(message)


def damage(send, message):
    changed = np.frombuffer(message, np.uint8).copy()
    changed[-1] ^= 1
    send(changed)


@pytest.mark.parametrize("case", ["64B", "16-producers", "28KB"])
@pytest.mark.parametrize("fault", [drop, repeat, damage])
def test_a_wrong_message_is_noticed(case, fault):
    class Faulty(Pipe):
        def sender(self):
            send, calls = super().sender(), itertools.count()
            return lambda message: fault(send, message) if next(calls) == 1 else send(message)

    with pytest.raises(Skipped, match="lost, repeated or damaged"):
        isolated(partial(transport._trial, Faulty, transport.CASES[case], 2), patience=60)


def test_a_pool_gets_a_figure_only_for_the_right_results():
    ours = pools._contenders("imap")["shm_ring.Pool"][1]
    assert isolated(partial(pools._rate, ours, pools._tiny, 0.01), patience=60)["value"] > 0
    with pytest.raises(WrongPayload):
        pools._time_tasks(lambda task, items: map(task, items[:-1]), pools._tiny, 10)


def test_a_contender_that_hangs_is_skipped_once():
    result = Result("case", "title", "unit", "sleeper")
    result.record(partial(isolated, partial(time.sleep, 100), patience=0.2))
    result.record(lambda: {"value": 1.0})
    assert result.skipped.startswith("hung") and result.median() is None


def test_a_missing_peer_is_named():
    assert missing(["numpy", "no_such_peer"]) == "no_such_peer not installed"


def test_forked_actors_share_one_gymnasium(monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("gymnasium")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with contextlib.ExitStack() as stack:
        job = Running(Job("no_model", "small", 3, start_method="fork"), stack)
        imports = re.findall(r"\| +gymnasium\.core$", job._program.output(), re.MULTILINE)
    assert len(imports) == 1


def test_a_sigterm_that_lands_in_a_fork_hook_still_unwinds():
    code = """
        import os, signal, time
        from shm_ring.bench.isolate import exit_on_sigterm
        exit_on_sigterm()
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))
        if not os.fork():
            os._exit(0)
        time.sleep(5)
        print("it went on")
    """
    done = run(python(code))
    assert (done.stdout, done.stderr) == ("", "")
