"""The examples for existing code, run as a user runs them. None of them needs torch."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support import PATIENCE, ROOT, run, wait_until


def command(line):
    name, *arguments = line.split()
    return [sys.executable, "-u", str(ROOT / "examples" / name), *arguments]


def run_example(line, **options):
    """Return an example's output, and how many of its processes imported torch."""
    done = run(command(line), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, **options)
    assert "Traceback" not in done.stderr
    assert re.search(r"\| +numpy$", done.stderr, re.MULTILINE), "imports were not logged"
    return done.stdout, len(re.findall(r"\| +torch$", done.stderr, re.MULTILINE))


def numbers(output, pattern):
    """Return the numbers that stand where the pattern has a #."""
    match = re.search(pattern.replace("#", r"(\d[\d,.]*(?:e[-+]\d+)?)"), output)
    assert match, f"nothing like {pattern!r} in:\n{output}"
    return [float(text.replace(",", "")) for text in match.groups()]


class Job:
    """An example that is running in a process group of its own, as it would in a terminal."""

    def __init__(self, line):
        self._process = subprocess.Popen(
            command(line),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background jobs inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._children = set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._process.poll() is None:
            self.actors(0)
            self._process.kill()
        for child in self._children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._process.communicate()

    def await_output(self):
        assert self._process.stdout.readline(), self._process.stderr.read()

    def actors(self, count):
        """Wait for so many children, apart from batchers and multiprocessing's own helpers."""
        found = []

        def enough():
            children = psutil.Process(self._process.pid).children(recursive=True)
            self._children.update(children)
            found.clear()
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    helps = re.search("resource_tracker|shm_ring.serving", str(child.cmdline()))
                    if not helps and not child.children():  # a fork server has children
                        found.append(child)
            return len(found) >= count

        wait_until(enough)
        return found

    def press_ctrl_c(self):
        os.killpg(self._process.pid, signal.SIGINT)

    def end(self):
        """Wait until all of its processes are gone, and return its status, stdout and stderr."""
        output, errors = self._process.communicate(timeout=PATIENCE)
        wait_until(lambda: not any(map(is_running, self._children)))
        return self._process.returncode, output, errors


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_queue_and_both_rings_give_the_same_totals():
    output, with_torch = run_example("queue_to_ring.py --producers 3 --messages 2000 --floats 100")
    names = "Queue", r"Ring\(object\)", r"Ring\(example\)"
    totals = {numbers(output, f"{name} +# messages/s, total # is right")[1] for name in names}
    assert len(totals) == 1
    assert totals.pop() == pytest.approx(3 * 2000 * 100 * 49.5, rel=0.1)
    assert with_torch == 0


def test_the_tracker_skips_stale_frames_and_ends_on_the_newest():
    output, with_torch = run_example(
        "camera.py --frames 100 --fps 500 --delay 0.05 --height 48 --width 64"
    )
    assert numbers(output, "# frames sent") == [100]
    tracked, last = numbers(output, "ball in # frames, of which the last was number #")
    assert 1 <= tracked < 100
    assert last == 99
    assert with_torch == 0


def test_the_numpy_batcher_answers_every_query():
    output, with_torch = run_example("numpy_batcher.py --clients 4 --queries 300 --items 1000")
    queries, mean_batch = numbers(output, "# queries found their item, in batches of #")
    assert queries == 4 * 300
    assert 1 <= mean_batch <= 4
    assert with_torch == 0


@pytest.mark.parametrize(
    ("line", "actors"),
    [
        ("queue_to_ring.py --producers 2 --messages 1000000000", 3),
        ("camera.py --frames 1000000000", 1),
        ("numpy_batcher.py --clients 1 --queries 1000000000 --items 100", 1),
    ],
    ids=["queue_to_ring", "camera", "numpy_batcher"],
)
class TestCutShort:
    def test_ctrl_c_ends_everything(self, line, actors):
        with Job(line) as job:
            job.await_output()
            job.actors(actors)
            job.press_ctrl_c()
            status, _, errors = job.end()
        assert status == -signal.SIGINT, errors

    def test_a_killed_actor_is_reported(self, line, actors):
        with Job(line) as job:
            job.await_output()
            job.actors(actors)[0].kill()
            status, _, errors = job.end()
        assert status == 1
        assert errors.endswith(" died\n"), errors
