"""What every handle shares: pickling, `with` and `close()`."""

import contextlib
import time
import weakref
from types import TracebackType
from typing import Any, Self

from .. import _core
from .._errors import Closed, SegmentError
from .._process import exit as _exit
from . import segment as _segment
from .segment import Segment, timeout_at_exit


class Handle:
    """Refers to a segment by name and id, and attaches when it must."""

    _name: str
    _identity: int
    _mapping: Segment | None = None
    _settings: tuple[Any, ...] = ()
    _is_creator = False
    _is_closed = False

    @classmethod
    def _on(cls, segment: Segment, *settings: Any) -> Self:
        handle = cls.__new__(cls)
        handle._hold(segment)
        handle._settings = settings
        return handle

    def _hold(self, segment: Segment) -> None:
        self._name, self._identity, self._mapping = segment.name, segment.info.id, segment

    def _attached(self) -> Segment:
        segment = self._mapping
        if self._is_closed:
            raise Closed(f"this {type(self).__name__.lower()} is closed")
        if segment is None:
            segment = self._mapping = _segment.find(self._name, self._identity)
        return segment

    def __reduce__(self) -> tuple[Any, ...]:
        if self._mapping or self._is_closed:
            self._attached().keep()
        return _revive, (type(self), self._name, self._identity, self._settings)

    def __repr__(self) -> str:
        closed = ", closed" if self._is_closed else ""
        return f"<shm_ring.{type(self).__name__} {self._name!r}{closed}>"

    def _close(self, failed: bool) -> None:
        self._is_closed = True
        if (segment := self._mapping) and self._is_creator:
            segment.release()
        self._mapping = None  # last, so that a close which was interrupted can be made again

    def close(self) -> None:
        """Close this handle. It may be called twice; any other use afterwards raises `Closed`.

        An endpoint frees its seat. Only the creator's close removes the segment or stops a server.
        """
        self._close(failed=False)

    def __enter__(self) -> Self:
        self._attached()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        orderly = isinstance(error, GeneratorExit) or (
            isinstance(error, SystemExit) and not error.code
        )
        if isinstance(error, KeyboardInterrupt):
            self._close_at_once()
        else:
            self._close(failed=kind is not None and not orderly)

    def _close_at_once(self) -> None:
        """After Ctrl-C, whose sender does not want to wait for replies."""
        self._close(failed=True)


def _revive(cls: type[Handle], name: str, identity: int, settings: tuple[Any, ...]) -> Handle:
    handle = cls.__new__(cls)
    handle._name, handle._identity, handle._settings = name, identity, settings
    # An error while unpickling would hang a Pool, so the first use gets to raise it.
    with contextlib.suppress(SegmentError):
        handle._attached()
    return handle


class NamedHandle(Handle):
    """A handle to a whole segment, as opposed to one seat in it."""

    @property
    def name(self) -> str:
        """The name by which an unrelated process can attach."""
        if segment := self._mapping:
            segment.keep()
        return self._name


class Endpoint(Handle, _core.Endpoint):
    """A handle that takes a seat. The C base calls `_open()` just before it does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kind = type(self).__name__
        raise TypeError(f"a {kind} comes from .{kind.lower()}() of a ring, channel or server")

    def _open(self) -> tuple[Any, ...]:
        segment = self._attached()
        _exit.ensure(_close_all, _exit.Step.LEAVE_SEATS)
        _seated.add(weakref.ref(self, _seated.discard))
        return segment.core, segment.codecs, *self._terms(segment)

    def _terms(self, segment: Segment) -> tuple[Any, ...]:
        """Return the pickler or None, and then the integers that the seat is taken with."""
        return (None,)

    def _finish_work(self, timeout: float) -> None:
        """As the process ends, before any endpoint is closed: wait for what is under way."""

    def _close(self, failed: bool) -> None:
        self._leave(failed)
        super()._close(failed)

    def __enter__(self) -> Self:
        self._seat()
        return self


# A WeakSet would run Python code as an endpoint is dropped, and that swallows a Ctrl-C that is due.
_seated: set[weakref.ref[Endpoint]] = set()


def _close_all() -> None:
    deadline = time.monotonic() + timeout_at_exit()
    with contextlib.suppress(KeyboardInterrupt):  # it ends the wait, and the closing goes on
        for ref in _seated.copy():
            if endpoint := ref():
                endpoint._finish_work(max(deadline - time.monotonic(), 0))
    for ref in _seated.copy():
        if endpoint := ref():
            # The consumer of a producer that crashed must not take its stream for complete.
            endpoint._close(failed=isinstance(endpoint, _core.Producer) and _exit.is_failing())
