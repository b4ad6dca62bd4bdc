"""An item whose bytes were damaged raises or reads as some value, and never crashes its getter."""

import os
import random
import types

import numpy as np

from shm_ring import _core
from shm_ring._objects import data

SAMPLES = [
    (1, -300, 2**40, 0.5, None, True, "marker", b"bytes", (), (1,), "x" * 300),
    ["marker", {"a": [1, 2], 3: {}}, [[]], np.float32(1), np.arange(6).reshape(2, 3)],
    ("marker", np.zeros(3000, np.uint8), bytes(5000)),
]


def test_rubbish_in_an_item():
    def refuse(_):
        raise ValueError("pickle itself is not under test")

    helper, rng, outcomes = types.ModuleType("helper"), random.Random(0), set()
    vars(helper).update(vars(data), loads=refuse, is_from_handler=lambda *_: False)
    for sample in SAMPLES * 700:
        queue = _core.Queue()
        queue._bind(holding := _core.create_queue(0, helper))
        queue.put(sample)
        descriptor = holding.identify()[1]
        chunk = os.fstat(descriptor).st_size - (1 << 15)
        tail = os.pread(descriptor, 1 << 15, chunk)
        marker = tail.index(b"marker")
        start = tail.rindex(b"\xff\x03" if sample is SAMPLES[2] else b"\x80\x05", 0, marker)
        for _ in range(rng.randint(1, 3)):
            byte = rng.choice([0, 1, 2, 3, 4, 255, rng.randrange(256), *b"(tesuah\x85\x94"])
            os.pwrite(descriptor, bytes([byte]), chunk + start + rng.randrange(120))
        try:
            queue.get_nowait()
            outcomes.add(None)
        except Exception as error:
            outcomes.add(type(error))
        assert queue.empty()
    assert {None, ValueError} <= outcomes
