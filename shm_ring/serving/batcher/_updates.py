"""The batcher's side of an update: it is loaded whole, or leaves the model as it was."""

import math
import pickle
from collections.abc import Callable
from typing import Any

from ..._errors import SpecError
from ..._transport.batcher import Batcher, describe
from ..._transport.segment import Segment
from .._config import Weight
from .._objects import Snapshot
from .._store import Update, WeightStore
from ..backends._open import library
from ..backends._protocol import Backend

_ATTEMPTS = 2  # a batcher may die of something else while it loads, but hardly twice


def list_weights(backend: Backend, model: Any) -> tuple[list[Weight], bool]:
    state, has_loader = backend.weights(model)
    as_weight = library(backend.config.backend).as_weight
    weights, first_at = [], dict[Any, str]()
    for key, value in state.items():
        try:
            array, weight = as_weight(key, value)
        except SpecError:  # it has no memory here, and only its module knows how to load it
            array, weight = None, Weight(key)
        if weight.nbytes and hasattr(array, "data_ptr"):
            first = first_at.setdefault((array.data_ptr(), *weight[1:], array.stride()), key)
            weight = weight._replace(tied_to="" if first == key else first)
        weights.append(weight)
    return weights, has_loader


class Updater:
    """Call it between batches."""

    def __init__(self, backend: Backend, model: Any, segment: Segment, memfd: int) -> None:
        self._backend, self._model, self._core = backend, model, segment.core
        self._store = WeightStore(segment)
        self._store.use_memfd(memfd)
        self._outcome = self._store.outcomes[backend.config.index]

    def publish(self) -> None:
        """Make this model's weights version 0, for the other batchers and for successors."""
        state, _ = self._backend.weights(self._model)
        code = library(self._backend.config.backend)
        plain = [key for key, weight in self._store.weights.items() if weight.dtype]
        arrays = {key: code.as_weight(key, state[key])[0] for key in plain}
        update = Update(plain, False, {}, getattr(state, "_metadata", None))
        self._store.write(0, update, arrays, code.copy_in)

    def catch_up(self) -> None:
        """Load every key that this seat's version has."""
        update = self._store.read(int(self._outcome["version"]))
        if update.values:
            self._load(update._replace(sent=list(update.values), strict=False))

    def announce(self, batcher: Batcher) -> None:
        batcher._adopt(int(self._outcome["handled"]), int(self._outcome["version"]))

    def apply(self, batcher: Batcher, recapture: Callable[[], Any] | None) -> None:
        """Deal with a new post, if there is one. Dealing with one twice does no harm."""
        posted, outcome = self._core.status().posted, self._outcome
        if posted == outcome["handled"]:
            return
        outcome["attempts"] = outcome["attempts"] + 1 if outcome["post"] == posted else 1
        outcome["post"], outcome["error"] = posted, b""
        version = int(self._store.places["version"].max())
        try:
            if outcome["attempts"] > _ATTEMPTS and outcome["version"] != version:
                raise RuntimeError("the batcher died twice while it loaded this update")
            if self._try(version, recapture):
                outcome["version"] = version
        except Exception as error:
            self._backend.synchronize()
            outcome["misfit"] = isinstance(error, SpecError)
            outcome["error"] = str(error).encode() if outcome["misfit"] else describe(error)
        self._backend.synchronize()
        outcome["handled"] = posted
        self.announce(batcher)

    def _try(self, version: int, recapture: Callable[[], Any] | None) -> bool:
        """Say whether the update stays. A trial is for where another batcher may fail."""
        update, is_trial = self._store.read(version), self._store.places[version % 2]["is_trial"]
        if not self._store.manifest.has_loader:
            self._load(update)
            return True
        before = Snapshot(self._model, budget=math.inf, shared=False)
        try:
            self._load(update)
            if recapture and not is_trial:
                recapture()  # a loader may rebind a tensor, or change a number that a graph froze
        except BaseException:
            before.restore()
            raise
        if is_trial:
            before.restore()
        return not is_trial

    def _load(self, update: Update) -> None:
        state, store = {}, self._store
        for key in update.sent:
            value = update.values[key]
            if isinstance(value, bytes):
                state[key] = pickle.loads(value)
            else:
                state[key] = self._backend.from_memory(
                    store.memory(key, *value), store.weights[key]
                )
        self._backend.load(self._model, state, update.metadata, update.strict)
