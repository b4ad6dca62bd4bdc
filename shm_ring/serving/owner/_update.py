"""The sender's side of an update: checking the weights, and taking its turn at the weight store."""

import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ... import _core
from ..._errors import Misuse, RemoteError, SpecError, Timeout
from ..._transport.segment import Segment
from .._config import Weight
from .._keys import match_keys, some
from .._nested import flatten_sent
from .._store import Update, WeightStore
from ..backends._open import library

_under_way: dict[tuple[int, int, int], bool] = {}  # by process, thread and segment


class Sender:
    def __init__(self, segment: Segment) -> None:
        self._core, self._identity = segment.core, segment.info.id
        self._store = WeightStore(segment)
        self._library = library(self._store.manifest.backend)

    def send(self, weights: Any, strict: bool, cast: bool, timeout: float | None) -> int:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        update, arrays = self._check(weights, strict, cast)
        me, core = (os.getpid(), threading.get_ident(), self._identity), self._core
        if me in _under_way:
            raise Misuse("update() was called from a signal handler, inside another update()")
        locks: list[object] = []  # nothing else refers to them, not even a traceback
        try:
            _under_way[me] = True
            # Queueing for the lock keeps a busy sender from starving the others.
            for byte in _core.LOCK_UPDATE_QUEUE, _core.LOCK_UPDATE:
                self._poll(lambda b=byte: self._lock(b, locks), deadline, "was not sent")  # type: ignore[misc]
            self._poll(self._is_idle, deadline, "was not sent")
            version = core.status().version + 1
            self._store.write(version, update, arrays, self._library.copy_in)
            # Where one batcher could fail and another not, all of them try it first.
            has_trial = self._store.manifest.has_loader and len(self._store.outcomes) > 1
            for is_trial in (True, False)[not has_trial :]:
                self._store.places[version % 2]["is_trial"] = is_trial
                core.post()
                fate = "was not sent" if is_trial else "is on its way, whole or not at all"
                self._poll(self._is_idle, deadline, fate)
                self._raise_failure()
            return version
        finally:
            del locks[:]
            _under_way.pop(me, None)

    def _lock(self, byte: int, locks: list[object]) -> bool:
        """On success, replace the lock that the list holds."""
        locks += (self._core.try_lock(byte),)
        if locks[-1] is None:
            del locks[-1]
            return False
        del locks[:-1]
        return True

    def _is_idle(self) -> bool:
        status = self._core.status()
        return status.handled == status.posted and not status.finished

    def _poll(self, attempt: Callable[[], bool], deadline: float, fate: str) -> None:
        began = time.monotonic()
        while not attempt():
            left = max(deadline - time.monotonic(), 0)
            self._core.check_batchers(None if left == math.inf else left)
            if not left:
                raise Timeout(f"the update {fate}: a batcher or another sender took too long")
            _core.pause(min((time.monotonic() - began) / 32 + 20e-6, 0.02, left))

    def _raise_failure(self) -> None:
        for misfit, error in self._store.outcomes[["misfit", "error"]].tolist():
            if error:
                raise (SpecError if misfit else RemoteError)(error.decode(errors="replace"))

    def _check(self, weights: Any, strict: bool, cast: bool) -> tuple[Update, dict[str, Any]]:
        """Return the update with its pickles, and the arrays that are to be copied."""
        weights, own = self._library.state_of(weights), self._store.weights
        if self._store.manifest.backend == "numpy":
            weights = flatten_sent(weights, own)
        if not isinstance(weights, Mapping):
            kind = type(weights).__name__
            raise TypeError(f"weights must be a module or a state dict, got {kind}")
        if not own:
            raise SpecError(
                "the served model has no weights to update: it needs to be a module or a method of "
                "one, or with backend='numpy' to have state_dict() and load_state_dict()"
            )
        # A torch module's own loader may know keys and shapes that its state dict does not have.
        manifest = self._store.manifest
        is_lenient = manifest.has_loader and manifest.backend == "torch"
        names, arrays, pickles = match_keys(weights.keys(), own), {}, dict[str, Any]()
        for key, given in weights.items():
            if key not in names and not (is_lenient and isinstance(key, str)):
                raise SpecError(f"weight {key!r} is not in the model, which has {some(own)}")
            name = names.setdefault(key, key)
            value, got = self._library.as_weight(name, given)
            expected = own.get(name, Weight(name))
            if expected.dtype and not _has_dtype(expected, got, cast):
                raise _misfit(expected, got, value)
            if expected.dtype and expected.shape == got.shape:
                arrays[name] = value
            elif is_lenient or not expected.dtype:
                pickles[name] = _pickled(name, value)
            else:
                raise _misfit(expected, got, value)
        sent = dict.fromkeys(names[key] for key in weights.keys())  # noqa: SIM118
        missing = [key for key, weight in own.items() if weight.dtype and key not in sent]
        if strict and missing and not is_lenient:
            raise SpecError(f"weights {some(missing)} are missing; strict=False updates only some")
        return Update(list(sent), strict, pickles, getattr(weights, "_metadata", None)), arrays


def _has_dtype(expected: Weight, got: Weight, cast: bool) -> bool:
    return expected.dtype == got.dtype or (
        cast and "float" in expected.dtype and "float" in got.dtype
    )


def _misfit(expected: Weight, got: Weight, value: Any) -> SpecError:
    what = f"{got.dtype} {got.shape}" if got.dtype else type(value).__name__
    if not got.dtype and hasattr(value, "is_meta"):
        what = "a sparse, quantized or meta tensor"
    can_cast = expected.shape == got.shape and _has_dtype(expected, got, True)
    return SpecError(
        f"weight {expected.key!r}: expected {expected.dtype} {expected.shape}, got {what}"
        + "; cast=True converts between float types" * can_cast
    )


def _pickled(key: str, value: Any) -> bytes:
    try:
        return pickle.dumps(value.detach().cpu() if hasattr(value, "is_cuda") else value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise SpecError(f"weight {key!r} is no array, and cannot be pickled: {error}") from None
