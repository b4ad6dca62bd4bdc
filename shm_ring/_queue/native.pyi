from collections.abc import Iterable
from types import ModuleType
from typing import Generic, TypeVar, final

_T = TypeVar("_T")

NAME_PREFIX: str

def create(maxsize: int, helper: ModuleType, /) -> Holding: ...
def adopt(descriptor: int, identity: int, helper: ModuleType, /) -> Holding:
    """Take over the descriptor, whatever the result."""

@final
class Holding:
    def identify(self) -> tuple[int, int]:
        """Return the queue's id, and its descriptor here."""

    def issue_receipt(self) -> int: ...
    def sign_receipt(self, receipt: int, /) -> None: ...
    def collect_receipt(self, receipt: int, /) -> bool: ...
    def finish(self) -> None:
        """At exit: put back what was not delivered, and end this process's stream of puts."""

    def _announce(self) -> tuple[object, int, int]:
        """For an event loop that waits for room."""

class Queue(Generic[_T]):
    def put(self, obj: _T, block: bool = True, timeout: float | None = None) -> None:
        """Copy an object into the queue. Raises `Full` if it stays full, or what pickling does."""

    def put_nowait(self, obj: _T) -> None: ...
    def put_many(self, items: Iterable[_T], *, timeout: float | None = None) -> int:
        """Put each item, and return how many went in: fewer than all only if `timeout` passes."""

    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        """Remove and return the oldest item. Raises `Empty` if there is none in time."""

    def get_nowait(self) -> _T: ...
    def get_many(self, count: int, *, timeout: float | None = None) -> list[_T]:
        """Wait for one item, then take up to `count`."""

    def qsize(self) -> int: ...
    def empty(self) -> bool: ...
    def full(self) -> bool: ...
    def close(self) -> None:
        """End this object's puts and gets. Other holders carry on."""

    def _task_done(self) -> None: ...
    def _join(self, timeout: float | None, /) -> None: ...
    def _bind(self, holding: Holding, /) -> bool:
        """Return False if the holding has let go of its queue."""

    def _hold(self) -> Holding: ...
    def _announce(self) -> tuple[object, int, int] | None:
        """For an event loop that waits for an item."""
