"""The handle that `serve` returns."""

from typing import TYPE_CHECKING, Any

from ..._transport.client import Client
from ..._transport.handle import NamedHandle
from ..._transport.stats import Stats, read_stats

if TYPE_CHECKING:
    from ..backends._weights import WeightStore


class Server(NamedHandle):
    """A running model; see `serve`. It pickles, and only its creator's `close()` stops it."""

    _store: "WeightStore | None" = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a Server comes from serve()")

    def client(self) -> Client:
        """Return a callable that stands in for the model, for one actor or thread."""
        return Client._on(self._attached())

    def update(self, weights: Any, *, strict: bool = True) -> int:
        """Copy new weights into the model between two batches, and return their version.

        `weights` is a module or a state dict, on any device. With `strict=False` it may hold only
        some of the keys. This returns once every batcher runs the new version. A wrong key, shape
        or dtype raises `SpecError` and changes nothing.
        """
        from ..backends._weights import WeightStore

        segment = self._attached()
        store = self._store = self._store or WeightStore(segment)
        return store.send(weights, strict)

    def stats(self) -> Stats:
        """Return a dict of counts and mean times since the start, summed over the batchers."""
        return read_stats(self._attached())

    def _close(self, failed: bool) -> None:
        self._store = None
        super()._close(failed)
