"""Named tuples and dataclasses take a short cut, and must arrive as pickle would bring them."""

import collections
import copyreg
import dataclasses
import pickle
import signal
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import pytest

from shm_ring import Queue, Ring
from shm_ring._objects import data

from support import running, signal_at_each_point, succeeds

Pair = collections.namedtuple("Pair", "left right")


class Labelled(Pair):
    """It has a `__dict__` too."""


class Empty(NamedTuple):
    pass


@dataclasses.dataclass
class Plain:
    value: Any = None

    def __post_init__(self):
        self.initialised = getattr(self, "initialised", 0) + 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: Any


@dataclasses.dataclass
class Restored:
    value: Any

    def __setstate__(self, state):
        self.value = ["restored", state["value"]]


@dataclasses.dataclass
class Counted:
    value: Any
    calls = 0

    def __getstate__(self):
        Counted.calls += 1
        return vars(self)


@dataclasses.dataclass
class Listing(list):
    value: Any


def labelled():
    pair = Labelled(1, 2)
    pair.label = "x"
    return pair


def listing():
    items = Listing(1)
    items.append(2)
    return items


def passed(item):
    """Return the third copy, as the first of each class goes through pickle."""
    queue = Queue()
    for _ in range(3):
        queue.put(item)
        received = queue.get()
    return received


@pytest.mark.parametrize(
    "item",
    [
        *(Pair(1, "a"), labelled(), Empty(), Plain(0.5), Slotted([1]), Frozen("a"), Restored(1)),
        {Frozen(1): Pair(Plain(Pair(1, 2)), None)},
    ],
    ids=repr,
)
def test_they_arrive_as_after_pickling_but_without_it(item, monkeypatch):
    passed(item)
    monkeypatch.delattr(data, "dumps")
    monkeypatch.delattr(data, "loads")
    received, expected = passed(item), pickle.loads(pickle.dumps(item))
    assert type(received) is type(item)
    assert received == expected
    assert getattr(received, "__dict__", None) == getattr(expected, "__dict__", None)


def test_what_is_not_plain_still_arrives():
    assert passed(Plain({1, 2})) == Plain({1, 2})
    assert list(passed(listing())) == [2]
    Counted.calls = 0
    assert passed(Counted({1})) == Counted({1})
    assert Counted.calls == 3


def test_ties_and_cycles_are_kept():
    inner = Plain(np.arange(1000))
    received = passed(Pair(inner, inner))
    assert received.left is received.right
    assert received.left.value.tolist() == list(range(1000))
    inner.value = inner
    received = passed(inner)
    assert received.value is received
    pair = Pair([], 0)
    pair.left.append(pair)
    received = passed(pair)
    assert received.left[0] is received


def test_a_reducer_or_a_new_definition_that_comes_later_is_heeded(monkeypatch):
    passed(Plain(1))
    with monkeypatch.context() as patch:
        patch.setitem(copyreg.dispatch_table, Plain, lambda plain: (str, ("reduced",)))
        assert passed(Plain(1)) == "reduced"
    with monkeypatch.context() as patch:
        patch.setattr(Plain, "__reduce__", lambda plain: (str, ("patched",)), raising=False)
        assert passed(Plain(1)) == "patched"
    old = Plain(1)
    monkeypatch.setattr(sys.modules[__name__], "Plain", Slotted)
    with pytest.raises(pickle.PicklingError, match="not the same object"):
        passed(old)


def test_a_class_that_the_receiver_lacks_raises_once():
    def send():
        module = sys.modules["only_in_the_sender"] = types.ModuleType("only_in_the_sender")
        module.Point = collections.namedtuple("Point", "x", module=module.__name__)
        queue.put_many([module.Point(1), module.Point(2), "next"])

    queue = Queue()
    with running(send) as sender:
        assert succeeds(sender)
    for _ in range(2):
        with pytest.raises(ModuleNotFoundError, match="only_in_the_sender"):
            queue.get()
    assert queue.get() == "next"


@pytest.mark.parametrize("kind", ["named tuple", "dataclass", "tensor"])
def test_a_handler_that_removes_itself_and_raises_loses_nothing(kind):
    def handle(number, frame):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    instances = {"named tuple": Pair(Frozen(1), Slotted(2)), "dataclass": Plain(Slotted(2))}
    item = instances.get(kind) or pytest.importorskip("torch").ones(1)
    passed(item)
    interrupts, before = 0, signal.signal(signal.SIGINT, handle)
    try:
        with Ring(object) as ring, ring.producer() as out, ring.consumer() as inp:
            out.put(item)
            received = []
            for interrupt in signal_at_each_point(lambda: received.extend(map(next, [inp]))):
                assert interrupt
                assert (received.pop() if received else inp.get(timeout=0)) == item
                interrupts += 1
                signal.signal(signal.SIGINT, handle)
                out.put(item)
    finally:
        signal.signal(signal.SIGINT, before)
    assert interrupts > 2
