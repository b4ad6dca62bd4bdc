"""A segment as Python sees it: its specs, and how long its name lives."""

import contextlib
import errno
import functools
import json
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks, _core
from .._errors import SegmentError
from .._process import exit as _exit
from .._records import tree as _tree
from .._records.field import RAGGED_KINDS, Field
from .._records.spec import NO_ARGUMENTS, Slot, Spec

DIRECTORY = "/dev/shm"
SIDES = 4

# How long a client or a server that closes waits for its replies, unless it is told otherwise.
CLOSE_TIMEOUT = 5


class Segment(_core.ReleasedWhenDropped):
    """One mapping. In the creator it also owns the name, until `release()` or exit."""

    _creator_pid: int | None = None
    _codecs: tuple[_core.Codec | None, ...] = ()

    def __init__(self, name: str, core: _core.Segment) -> None:
        self.name = name
        self.core = core
        self.info = core.describe()
        self.on_release: list[Callable[[], None]] = []
        try:
            *trees, names = json.loads(self.info.text)
            sides = range(SIDES + 2 * self.info.methods)
            self.specs = tuple(self._read_spec(side, trees[side]) for side in sides)
            self.methods = tuple(map(_checks.method_name, names))
            if len(set(self.methods)) != self.info.methods or len(names) != self.info.methods:
                raise ValueError("the methods and their names differ")
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise SegmentError(
                errno.EBADMSG, f"segment {name!r} is damaged: its spec is malformed"
            ) from error

    def _read_spec(self, side: int, data: Any) -> Spec | None:
        fields = tuple(map(_read_field, self.core.fields(side).fields))
        if not fields:
            return None
        spec = Spec(_tree.from_json(data), fields)
        leaves = sum(node is None for node in _tree.walk(spec.tree))
        if leaves != len(fields) and spec != NO_ARGUMENTS:
            raise ValueError("the tree and the fields differ")
        spec.plan()  # its named tuples can be made
        return spec

    def spec(self, side: int) -> Spec:
        spec = self.specs[side]
        assert spec is not None
        return spec

    @property
    def calls(self) -> list[int]:
        """The numbers of its methods: 0 for the plain call, if there is one, and 1 on by name."""
        return [0] * bool(self.specs[_core.REQUEST]) + list(range(1, 1 + len(self.methods)))

    def call_specs(self, method: int) -> tuple[Spec, Spec]:
        """Return a method's request and reply."""
        side = SIDES + 2 * (method - 1) if method else _core.REQUEST
        return self.spec(side), self.spec(side + 1)

    @property
    def codecs(self) -> tuple[_core.Codec | None, ...]:
        # Python 3.11's cached_property has a lock, which a forked child could inherit held.
        if not self._codecs:
            self._codecs = tuple(
                spec and _codec(self.core, side, spec) for side, spec in enumerate(self.specs)
            )
        return self._codecs

    @property
    def handle_name(self) -> str:
        """The name of the class that attaches to this kind of segment."""
        if self.info.kind in (_core.LATEST_RECORD, _core.LATEST_OBJECT):
            return "Latest"
        return "Channel" if self.info.kind == _core.CHANNEL else "Ring"

    @property
    def is_ours(self) -> bool:
        """Whether this process owns the name."""
        return self._creator_pid == os.getpid()

    def note_name(self, name: str) -> None:
        """For a mapping that was made before the creator renamed the segment."""
        if name != self.name:
            self.core.note_name(name)
            self.name = name

    def keep(self) -> None:
        """Note that another process may be on its way, so garbage collection must not unlink."""
        if self.is_ours:
            _kept.add(self)

    def drain(self, timeout: float) -> None:
        """Make a channel take no new request, and wait up to `timeout` for its replies."""
        began = time.monotonic()
        while not _core.drain_channel(self.core) and (waited := time.monotonic() - began) < timeout:
            _core.pause(min(0.0005 + waited / 20, 0.02))

    def release(
        self, timeout: float = CLOSE_TIMEOUT, getpid: Callable[[], int] = os.getpid
    ) -> None:
        """In the creator: end a channel or a Latest, and give up the name.

        A server first answers what was submitted, for up to `timeout`.
        """
        if self._creator_pid != getpid():
            return
        try:
            if self.info.store_bytes and timeout:
                self.drain(timeout)
        finally:
            self._end()

    def _resume_release(self, error: BaseException) -> None:
        """For the finalizer, whose `release` raised: go on if it was only interrupted."""
        from .._objects.interrupts import is_from_handler

        if not is_from_handler([], error):
            raise error
        self.release(0)

    def _end(self) -> None:
        is_channel = self.info.kind == _core.CHANNEL
        if self.handle_name != "Ring":  # whose peers carry on without its creator
            self.core.finish()
        self.core.unlink()
        for callback in self.on_release:
            callback()
        self.on_release = []  # a client that is still around must not keep what they refer to
        if is_channel:
            _core.free_channel_memory(self.core)
        self._creator_pid = None  # last, as all of the above may be done again
        _kept.discard(self)


def _codec(core: _core.Segment, side: int, spec: Spec) -> _core.Codec:
    positional = -1 if spec.positional is None else spec.positional
    return _core.Codec(core, side, spec.plan(), spec.conform, Slot, positional)


def _read_field(field: _core.Field) -> Field:
    dtype = np.dtype(f"{field.kind}{field.item_bytes}")
    ragged = RAGGED_KINDS[field.ragged]
    pad = np.frombuffer(field.pad, dtype)[0] if ragged == "array" else 0
    return Field(field.name.decode(), dtype, field.shape, ragged, field.max if ragged else 0, pad)


def _write_field(field: Field) -> tuple[Any, ...]:
    dtype, ragged = field.dtype, RAGGED_KINDS.index(field.ragged)
    pad = np.array(field.pad, dtype).tobytes() if ragged else b""
    return field.name, dtype.kind, dtype.itemsize, field.shape, ragged, field.max, pad


_mapped: dict[int, weakref.ref[Segment]] = {}
_kept: set[Segment] = set()


def _share(segment: Segment) -> Segment:
    """The callback runs no Python code, which would swallow a Ctrl-C that is due."""
    identity = segment.info.id
    _mapped[identity] = weakref.ref(segment, functools.partial(_mapped.pop, identity))
    return segment


def _all_mapped() -> list[Segment]:
    return [segment for ref in _mapped.copy().values() if (segment := ref())]


def _keep_all() -> None:
    for segment in _all_mapped():
        segment.keep()


def timeout_at_exit() -> float:
    """Return how long a process that ends waits for replies: after Ctrl-C, not at all."""
    error = sys.exception() or getattr(sys, "last_value", None)
    return 0 if isinstance(error, KeyboardInterrupt) else CLOSE_TIMEOUT


def _release_all() -> None:
    deadline = time.monotonic() + timeout_at_exit()
    with contextlib.ExitStack() as stack:  # so that a Ctrl-C during one's wait skips no other
        for segment in reversed(_all_mapped()):
            stack.callback(_release_by, segment, deadline)


def _release_by(segment: Segment, deadline: float) -> None:
    segment.release(max(deadline - time.monotonic(), 0))


os.register_at_fork(before=_keep_all, after_in_child=_kept.clear)


def path_of(name: str) -> str:
    return f"{DIRECTORY}/{_core.NAME_PREFIX}{name}"


def names() -> list[str]:
    """Return the name of every file that looks like a segment."""
    prefix = _core.NAME_PREFIX
    return sorted(file[len(prefix) :] for file in os.listdir(DIRECTORY) if file.startswith(prefix))


class _Sweeper:
    """Removes abandoned segments: at each creation while there are few, and else less often."""

    _FILES_PER_CREATION = 12
    _debt = 0  # in files opened; listing a name costs a small part of that

    def __call__(self) -> None:
        self._debt -= self._FILES_PER_CREATION
        if self._debt <= 0:
            self.now()

    def now(self) -> None:
        listed = names() if os.path.isdir(DIRECTORY) else []
        others = set(listed) - {segment.name for segment in _all_mapped() if segment.is_ours}
        self._debt = len(others) + len(listed) // 16
        for name in others:
            with contextlib.suppress(SegmentError, ValueError):  # gone already, or not ours
                _core.sweep(name, True)


_sweep = _Sweeper()


def create(
    name: str | None,
    kind: int,
    specs: Sequence[Spec | None],
    *,
    lanes: int,
    readers: int = 1,
    rows: int = 0,
    capacity: int = 0,
    store_bytes: int = 0,
    methods: Mapping[str, tuple[Spec, Spec]] | None = None,
    restartable: bool = False,
    slots: int = 0,
) -> Segment:
    """Create a segment. A ValueError says that it would be past the limits."""
    chosen = f"{os.getpid()}-{os.urandom(6).hex()}" if name is None else name
    sides = [*specs, *[None] * (SIDES - len(specs))]
    sides += [spec for pair in (methods or {}).values() for spec in pair]
    counts = tuple(len(spec.fields) if spec else 0 for spec in sides)
    fields = [_write_field(field) for spec in sides if spec for field in spec.fields]
    text = json.dumps([*(spec and spec.tree for spec in sides), list(methods or ())]).encode()
    _sweep()
    _exit.ensure(_release_all, _exit.Step.RELEASE_SEGMENTS)
    plan = kind, lanes, readers, rows, capacity, store_bytes, counts, fields, text
    try:
        core = _core.create(chosen, *plan, restartable, slots)
    except SegmentError as error:
        if error.errno != errno.ENOSPC:
            raise
        _sweep.now()
        core = _core.create(chosen, *plan, restartable, slots)
    segment = Segment(chosen, core)
    segment._creator_pid = os.getpid()
    _share(segment)
    if name is not None:
        segment.keep()
    return segment


def attach(name: str, timeout: float | None = 0) -> Segment:
    """Map whichever segment has the name now, or is the first to have it within `timeout`."""
    _checks.segment_name(name)
    seconds = None if timeout == math.inf else _checks.seconds("timeout", timeout)
    began = time.monotonic()
    while True:
        try:
            return Segment(name, _core.attach(name))
        except SegmentError as error:
            waited = time.monotonic() - began
            left = math.inf if seconds is None else seconds - waited
            if error.errno != errno.ENOENT or left <= 0:
                raise
        _core.pause(min(left, 0.001 + waited / 10, 0.05))


def attach_to(handle_name: str, name: str, timeout: float | None) -> Segment:
    """As `attach`, but refuse a segment that is for another class."""
    segment = attach(name, timeout)
    if (actual := segment.handle_name) != handle_name:
        noun = actual if actual == "Latest" else actual.lower()
        raise SegmentError(errno.EINVAL, f"{name!r} is a {noun}: use {actual}.attach")
    return segment


def one_mapping(segment: Segment) -> Segment:
    """Return the mapping of this segment that the process shares, which may be this one."""
    ref = _mapped.get(segment.info.id)
    return (ref and ref()) or _share(segment)


def find(name: str, identity: int) -> Segment:
    """Return this very segment, and share its mapping within the process."""
    if (ref := _mapped.get(identity)) and (segment := ref()):
        return segment
    segment = attach(name)
    if segment.info.id != identity:
        raise SegmentError(
            errno.ENOENT, f"this handle's segment is gone, and another has the name {name!r}"
        )
    return _share(segment)
