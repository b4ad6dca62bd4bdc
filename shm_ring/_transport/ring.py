"""The transport: `Ring` and its two ends."""

import os
from typing import TYPE_CHECKING, Any, Generic, Self

from .. import _checks, _core
from .._errors import SpecError
from .._records.example import read_example
from .._records.spec import Spec
from . import segment as _segment
from . import unread as _unread
from .awaitable import AsyncConsumer, AsyncProducer
from .handle import Endpoint, NamedHandle
from .segment import Segment

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")

_DEFAULT_BYTES = 1 << 20
_RING_BUDGET = 3 << 20  # a larger ring is slower, as less of it stays in cache
_LEAST_LANE_BUDGET = 256 << 10
_MOST_DEFAULT_RECORDS = 1 << 14
_LEAST_SHARE = 16 << 10


class Producer(AsyncProducer, Endpoint, _core.Producer, Generic[T]):
    """The writing end of a `Ring`; see `Ring.producer`.

    >>> with Ring(0.0) as ring, ring.producer() as out:
    ...     out.put(1.5)
    ...     out.put_many([2.5, 3.5])
    2
    """

    def _terms(self, segment: Segment) -> tuple[Any, ...]:
        return (helper_of(segment),)

    if TYPE_CHECKING:

        def put(self, record: T, *, timeout: float | None = None) -> None: ...
        async def aput(self, record: T, *, timeout: float | None = None) -> None: ...


class Consumer(AsyncConsumer, Endpoint, _core.Consumer, Generic[T]):
    """The reading end of a `Ring`; see `Ring.consumer`. Iterating ends when the stream does.

    >>> with Ring(object) as ring:
    ...     with ring.producer() as out:
    ...         out.put({"any": "object"})
    ...     list(ring.consumer(expect=1))
    [{'any': 'object'}]
    """

    def _terms(self, segment: Segment) -> tuple[Any, ...]:
        return helper_of(segment), *self._settings

    if TYPE_CHECKING:

        def get(
            self, *, timeout: float | None = None, out: Any = None, latest: bool = False
        ) -> T: ...
        async def aget(
            self, *, timeout: float | None = None, out: Any = None, latest: bool = False
        ) -> T: ...
        def __next__(self) -> T: ...
        async def __anext__(self) -> T: ...


class Ring(NamedHandle, Generic[T]):
    """A queue in shared memory, from one or many producers to one consumer.

    >>> import numpy as np
    >>> with Ring({"obs": np.zeros(2, np.float32), "reward": 0.0}) as ring:
    ...     ring.producer().put({"obs": [1, 2], "reward": 0.5})
    ...     ring.consumer().get()["obs"]
    array([1., 2.], dtype=float32)

    Args:
        example: One record: an array, scalar, CPU tensor or Gymnasium space, or dicts and tuples
            of these. Or `bytes` for messages of any length, or `object` for anything that pickles.
        capacity: Records per producer, or bytes per producer for `bytes` and `object`. The default
            is 1 MiB for those, and otherwise 2 to 16,384 records: about 3 MiB in all. It is less
            where /dev/shm has no room for that many lanes.
        producers: How many producers can be attached at once.
        name: For `Ring.attach`. The default is a random one.
    """

    def __init__(
        self,
        example: Any,
        *,
        capacity: int | None = None,
        producers: int = 1,
        name: str | None = None,
    ) -> None:
        lanes = _checks.count("producers", producers, _core.MAX_LANES)
        if name is not None:
            _checks.segment_name(name)
        if example is bytes or example is object:
            kind = _core.BYTES if example is bytes else _core.OBJECTS
            spec, default = None, _fitted(_DEFAULT_BYTES, lanes)
        else:
            kind, spec = _core.RECORDS, spec_of(example, "Ring")
            budget = _fitted(max(_RING_BUDGET // lanes, _LEAST_LANE_BUDGET), lanes)
            default = min(max(budget // max(spec.nbytes, 1), 2), _MOST_DEFAULT_RECORDS)
        size = default if capacity is None else capacity
        size = _checks.count("capacity", size, _core.MAX_LANE_BYTES)
        try:
            self._hold(_segment.create(name, kind, [spec], lanes=lanes, capacity=size))
        except ValueError as error:
            raise ValueError(f"capacity={size:,} with producers={lanes}: {error}") from None
        self._is_creator = True
        _unread.adopt(self._attached(), is_named=name is not None)

    def _close(self, failed: bool) -> None:
        try:
            if self._is_creator and self._mapping:
                _unread.close(self._mapping, failed)
        finally:
            super()._close(failed)

    @classmethod
    def attach(cls, name: str, *, timeout: float | None = 0) -> Self:
        """Join the ring of this name, from any process of the same user.

        It waits up to `timeout` for the name to appear.
        """
        return cls._on(_segment.attach_to("Ring", name, timeout))

    def producer(self) -> Producer[T]:
        """Return a writing end. It takes its seat at first use, in whichever process that is."""
        return Producer._on(self._attached())

    def consumer(self, *, expect: int | None = None) -> Consumer[T]:
        """Return the reading end.

        With `expect`, the stream ends once that many producers have come and closed, counted from
        the creation of the ring.
        """
        expected = 0 if expect is None else _checks.count("expect", expect, 2**31 - 1)
        return Consumer._on(self._attached(), expected)

    def finish(self) -> None:
        """End the stream: `put` raises `Closed`, and so does `get` once the ring is drained."""
        self._attached().core.finish()


def helper_of(segment: Segment) -> object:
    """Return the Python half of the codec for objects, if that is what the segment holds."""
    if segment.info.kind not in (_core.OBJECTS, _core.LATEST_OBJECT):
        return None
    from .._objects import data

    return data


def _fitted(lane_bytes: int, lanes: int) -> int:
    """Return this default size of a lane if all lanes fit, and else a share of half the room."""
    if lanes == 1 or not os.path.isdir(_segment.DIRECTORY):
        return lane_bytes
    volume = os.statvfs(_segment.DIRECTORY)
    share = volume.f_bavail * volume.f_frsize // lanes
    if not volume.f_blocks or share > lane_bytes + lane_bytes // 8:
        return lane_bytes
    return min(max(share // 2, _LEAST_SHARE), lane_bytes)


def spec_of(example: Any, handle: str) -> Spec:
    try:
        return read_example("example", example).spec
    except SpecError as error:
        raise SpecError(f"{error}. {handle}(object) carries anything that pickles") from None
