"""The batcher's side of an update: it is loaded whole and by every batcher, or by none.

Loading can fail only where the model's own code takes part in it, or where graphs need the check of
batching to pass. Each batcher then says that it has loaded the update, and waits until all have, or
until one has refused it. Once a batcher has said so, the others may go on with the new weights, so
neither it nor a successor may refuse them.
"""

import math
import pickle
import time
from collections.abc import Callable
from typing import Any

from ..._errors import Closed, SpecError
from ..._objects.errors import describe
from ..._transport.batcher import Batcher
from ..._transport.segment import Segment
from .._config import Weight
from .._snapshot import Snapshot
from .._store import Update, WeightStore
from ..backends._open import library
from ..backends._protocol import Backend
from ._batching import BatchingRules

_ATTEMPTS = 2  # a batcher may die of something else while it loads, but hardly twice
_POLL = 200e-6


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
        if self._outcome["version"]:
            self._stop_following()
        if update.values:
            self._load(update._replace(sent=list(update.values), strict=False))

    def _stop_following(self) -> None:
        if self._backend.follower:
            self._backend.follower.stop()
            self._backend.follower = None

    def announce(self, batcher: Batcher) -> None:
        batcher._adopt(int(self._outcome["handled"]), int(self._outcome["version"]))

    def apply(
        self, batcher: Batcher, rules: BatchingRules, recapture: Callable[[], Any] | None
    ) -> None:
        """Deal with a new post, if there is one. Dealing with one twice does no harm."""
        posted, outcome = self._core.status().posted, self._outcome
        if posted == outcome["handled"]:
            return
        outcome["attempts"] = outcome["attempts"] + 1 if outcome["post"] == posted else 1
        outcome["post"], outcome["error"] = posted, b""
        version = int(self._store.places["version"].max())
        may_refuse = self._may_refuse(posted, version, rules)
        try:
            if may_refuse and outcome["attempts"] > _ATTEMPTS:
                raise RuntimeError("the batcher died twice while it loaded this update")
            with self._backend.weights_held_still(math.inf):
                if self._try(posted, version, rules, recapture):
                    self._stop_following()
                    outcome["version"] = version
        except Exception as error:
            if not may_refuse:
                raise  # to end is better than to answer from other weights than the others do
            self._backend.synchronize()
            outcome["misfit"] = isinstance(error, SpecError)
            outcome["error"] = str(error).encode() if outcome["misfit"] else describe(error)
        self._backend.synchronize()
        outcome["handled"] = posted
        self.announce(batcher)

    def _can_fail(self, version: int, rules: BatchingRules) -> bool:
        fails_if_it_mixes = self._backend.config.cuda_graphs and rules.is_due(version)
        return self._store.manifest.has_loader or fails_if_it_mixes

    def _may_refuse(self, posted: int, version: int, rules: BatchingRules) -> bool:
        """Say whether it is certain that no reply has come from this version, or will."""
        if self._outcome["version"] == version:
            return False
        if len(self._store.outcomes) == 1:
            return True
        return self._can_fail(version, rules) and self._outcome["loaded"] != posted

    def _try(
        self, posted: int, version: int, rules: BatchingRules, recapture: Callable[[], Any] | None
    ) -> bool:
        """Say whether the update stays.

        A trial never does. It finds most failures while the other batchers go on serving.
        """
        update, is_trial = self._store.read(version), self._store.places[version % 2]["is_trial"]
        is_checked = rules.is_due(version) and not is_trial
        if not self._can_fail(version, rules):
            self._load(update)
            rules.adopt(rules.check() if is_checked else {})
            return True
        if not self._store.manifest.has_loader:
            recapture = None
        before = Snapshot(self._model, budget=math.inf, beside_owner=False)
        try:
            self._load(update)
            findings = rules.check() if is_checked else {}
            if recapture and not is_trial:
                recapture()  # a loader may rebind a tensor, or change a number that a graph froze
            stays = not is_trial and self._all_have_loaded(posted)
        except BaseException:
            before.restore()
            raise
        if stays:
            rules.adopt(findings)
        else:
            before.restore()
            if recapture and not is_trial:
                recapture()
        return stays

    def _all_have_loaded(self, posted: int) -> bool:
        """Say that this batcher has loaded the update, and wait for the word of the others."""
        self._outcome["loaded"] = posted
        outcomes = self._store.outcomes
        while not (outcomes["loaded"] == posted).all():
            if ((outcomes["handled"] == posted) & (outcomes["error"] != b"")).any():
                return False
            if self._core.status().finished:
                raise Closed("the server was closed during an update")
            time.sleep(_POLL)
        return True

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
