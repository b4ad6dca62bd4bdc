"""`shm-ring ls`, run as a user runs it, beside real jobs."""

import contextlib
import json
import os
import pty
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from shm_files import (
    COMMAND,
    abandon,
    is_plain,
    listing,
    path_of,
    plant_damaged,
    plant_foreign,
    removing,
    shm_ring,
    started,
)

from shm_ring import Channel, Closed, Latest, PeerDied, Ring, _core, serve

from support import PATIENCE, running, unique_name, wait_until


@pytest.fixture
def name():
    with removing(unique_name()) as name:
        yield name


def block_of(name):
    """Return the lines about one segment, with their spacing evened out."""
    blocks = shm_ring("ls", "--interval=0.05").stdout.split("\n\n")
    (block,) = (block for block in blocks if block.startswith(name))
    assert all(len(line) <= 80 for line in block.splitlines())
    return [" ".join(line.split()) for line in block.splitlines()]


def test_a_ring_with_live_and_dead_seats(name):
    def produce():
        out = ring.producer()
        out.put(record)
        time.sleep(1000)

    record = {"camera": {"rgb": np.zeros((8, 8, 3), np.uint8)}, "[bold]:smile:": 0.0}
    with Ring(record, capacity=10, producers=4, name=name) as ring, ring.producer() as out:
        out.put_many([record] * 3)
        with running(produce):
            wait_until(lambda: listing()[name]["waiting"] == 4)
        report, facts = listing()[name], path_of(name).stat()
        assert report["allocated_bytes"] == facts.st_blocks * 512 < facts.st_size
        assert report["total_bytes"] == facts.st_size
        assert report["layout"]["record"] == [
            {"name": "camera.rgb", "dtype": "uint8", "shape": [8, 8, 3], "offset": 0},
            {"name": "[bold]:smile:", "dtype": "float64", "shape": [], "offset": 192},
        ]
        heading, size, *lines = block_of(name)
    assert heading == f"{name} record ring, live"
    assert size == f"size {facts.st_blocks // 2} KiB allocated of {facts.st_size >> 10} KiB"
    assert lines == [
        f"creator process {os.getpid()}",
        "record camera.rgb: uint8 (8, 8, 3)",
        "[bold]:smile:: float64 ()",
        "producers 1 live, 1 dead, of 4",
        "consumer 0 live, 0 dead, of 1",
        "fill 30% of 10 records in the fullest lane; 4 waiting",
    ]


def test_every_kind_and_state():
    with (
        Ring(bytes, capacity=1 << 16) as messages,
        Ring(object) as objects,
        Channel(0.0, 0, rows=2) as channel,
        channel.client() as client,
    ):
        messages.producer().put(bytes(1 << 15))
        objects.finish()
        client.submit([1.0])
        found = listing()
        assert block_of(objects.name)[0].endswith("object ring, finished")
        assert "fill 50% of 64 KiB" in block_of(messages.name)
    assert found[messages.name]["kind"] == "bytes ring"
    report = found[channel.name]
    assert (report["kind"], report["rows"], report["waiting"]) == ("channel", 2, 1)
    assert list(report["layout"]) == ["request", "reply"]


def test_long_names_and_many_fields_fit_80_columns(name):
    with Ring({f"{i}{'f' * 200}": 0.0 for i in range(20)}, name=name):
        assert "and 12 more fields" in block_of(name)
        assert len(listing()[name]["layout"]["record"]) == 20


def test_a_server_shows_its_rates_and_batch_sizes(name):
    def ask():
        with contextlib.suppress(Closed), server.client() as client:
            while True:
                client([1.0, 2.0, 3.0])

    with (
        ThreadPoolExecutor(1) as pool,
        serve(lambda x: x, example=0.0, rows=4, name=name, device="cpu", in_process=True) as server,
    ):
        pool.submit(ask)
        report = wait_until(lambda: (report := listing()[name])["rates"]["requests"] and report)
        lines = block_of(name)
        assert 0 < report["stats"]["requests"] <= server.stats()["requests"]
    assert report["kind"] == "server" and list(report["stats"]["batch_sizes"]) == ["3"]
    assert {"sizes 3-4: 100%", "clients 1 live, 0 dead, of 64", "weights version 0"} <= set(lines)
    assert any(line.startswith("requests") and "/s" in line for line in lines)


def test_a_rate_covers_only_the_last_interval(name):
    with Channel(0.0, 0.0, name=name) as channel, channel.client() as client:
        client.submit(1.0)
        next(channel.batcher()).reply([1.0])
        report = listing()[name]
    assert (report["stats"]["requests"], report["rates"]["requests"]) == (1, 0)


def test_it_takes_no_seat_and_hides_no_death(name):
    with Ring(0.0, name=name) as ring, ring.consumer() as inp:
        with running(lambda: ((out := ring.producer()).put(1.0), out, time.sleep(1000))):
            assert inp.get(timeout=PATIENCE) == 1
            before = path_of(name).read_bytes()
            assert listing()[name]["writers"] == {"seats": 1, "live": 1, "dead": 0}
            assert path_of(name).read_bytes() == before
        assert listing()[name]["writers"] == {"seats": 1, "live": 0, "dead": 1}
        with pytest.raises(PeerDied):
            inp.get(timeout=PATIENCE)


def test_abandoned_means_that_nobody_has_it_open(name):
    abandon(name)
    with Ring.attach(name):
        assert block_of(name)[0].endswith("in use, but its creator is gone")
    assert block_of(name)[0].endswith("record ring, abandoned")
    assert "`shm-ring clean` removes" in shm_ring("ls").stdout


def test_damaged_and_foreign_files_are_reported(name):
    with Ring(0.0) as ring:
        expected = plant_damaged(name) | plant_foreign(name, path_of(ring.name))
        found, text = listing(), shm_ring("ls").stdout
    assert found[ring.name]["problem"] is None
    for each, words in expected.items():
        assert words in found[each]["problem"], each
    assert is_plain(text) and max(map(len, text.splitlines())) <= 80
    assert f"{name}[red]x[" in text and rf"{name}\x1b[2J\x07" in text


def test_rubbish_after_the_identity_is_never_a_crash(name):
    with Ring(0.0, producers=3) as ring, Channel(0.0, 0.0, clients=3) as channel:
        originals = [path_of(each.name).read_bytes() for each in (ring, channel)]
    random = np.random.default_rng(0)
    for index in range(40):
        good = originals[index % 2]
        end = good.index(struct.pack("HH", ord("f"), 8)) - 256  # where the fields begin
        content = bytearray(good)
        content[128:end] = random.bytes(end - 128)
        if index >= 20:  # with no lane in use, the counters are reached
            content[136:140] = bytes(4)
        path_of(f"{name}-{index}").write_bytes(content)
    found = listing()
    assert all("cursors" in found[f"{name}-{index}"]["problem"] for index in range(20))
    assert all(found[f"{name}-{index}"]["kind"] for index in range(20, 40))
    assert is_plain(shm_ring("ls", "--interval=0.01").stdout)


def test_watch_follows_changes_and_holds_nothing_between_frames(name):
    def next_frame():
        return {report["name"]: report for report in json.loads(watcher.stdout.readline())}

    with started("ls", "--watch", "--json", "--interval=0.05") as watcher:
        assert name not in next_frame()
        abandon(name)
        wait_until(lambda: next_frame().get(name, {}).get("abandoned"))
        assert next_frame()[name]["abandoned"]
        wait_until(lambda: _core.sweep(name, True))
        wait_until(lambda: name not in next_frame())
        watcher.send_signal(signal.SIGINT)
        assert watcher.communicate(timeout=PATIENCE)[1] == ""
        assert watcher.returncode == 128 + signal.SIGINT


def test_watch_redraws_a_terminal_and_restores_its_cursor(name):
    ours, theirs = pty.openpty()
    with (
        open(ours, "rb", buffering=0) as terminal,
        Ring(0.0, name=name),
        started("ls", "--watch", "--interval=0.05", stdout=theirs) as watcher,
    ):
        os.close(theirs)
        shown = b""
        while shown.count(b"free.") < 3:
            shown += terminal.read(4096)
        watcher.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # how a terminal says that its other end has closed
            while more := terminal.read(4096):
                shown += more
    assert b"\x1b[2K" in shown and shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")


@pytest.mark.parametrize("style", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(style):
    with started("ls", "--watch", "--interval=0.01", *style) as watcher:
        watcher.stdout.close()
        assert watcher.wait(PATIENCE) == 128 + signal.SIGPIPE
        assert watcher.stderr.read() == ""


@pytest.mark.parametrize("interval", ["0", "nan", "soon"])
def test_a_bad_interval_is_refused(interval):
    done = subprocess.run([*COMMAND, "ls", "--interval", interval], capture_output=True, text=True)
    assert done.returncode == 2 and "expected 0.01 to 3600 seconds" in done.stderr


def test_a_ring_with_a_large_object_shows_only_the_memory_that_it_takes(name):
    with Ring(object, producers=2, name=name) as ring, ring.producer(), ring.producer() as second:
        second.put(bytes(3 << 20))
        assert path_of(name).stat().st_size > 1 << 36
        assert listing()[name]["total_bytes"] is None
        assert block_of(name)[1] == "size 5 MiB allocated"


def test_it_says_that_queues_are_not_listed():
    assert "Queues are not listed" in shm_ring("ls").stdout


def test_the_bare_command_prints_its_help():
    assert shm_ring().stdout == shm_ring("--help").stdout


def test_a_latest_shows_its_record_and_version(name):
    with Latest({"rate": 0.0}, name=name) as latest:
        latest.put({"rate": 1}), latest.put({"rate": 2})
        heading, _, _, *rest = block_of(name)
        assert heading == f"{name} record Latest, live"
        assert rest == ["record rate: float64 ()", "value version 2"]
        assert (listing()[name]["version"], listing()[name]["readers"]) == (2, None)
