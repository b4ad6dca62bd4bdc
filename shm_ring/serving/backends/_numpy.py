"""The NumPy back end, as a `Library` and a `Backend`. The torch ones build on it."""

import contextlib
import copy
import functools
import importlib
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from ... import _checks, _core
from ..._errors import SpecError
from ..._objects.code import ModelPickler
from ..._records.convert import NUMERIC, Array, as_array
from ..._records.spec import Spec
from .._config import Weight, WorkerConfig
from .._nested import flatten_own
from . import _numpy_weights
from ._host import HostStage
from ._protocol import Call, Follower, Stage


def list_devices(device: Any) -> list[Any]:
    several = isinstance(device, Sequence) and not isinstance(device, str)
    devices = list(device) if several else [device]
    if not 1 <= len(devices) <= _core.MAX_READERS:
        raise ValueError(f"device must list 1 to {_core.MAX_READERS} devices, got {len(devices)}")
    return devices


def check_devices(device: Any) -> list[str]:
    devices = list_devices(device)
    if any(str(each) not in ("auto", "cpu") for each in devices):
        raise ValueError(
            f"with backend='numpy', device must be 'auto', 'cpu' or a list of 'cpu', "
            f"got {_checks.brief(device)}"
        )
    return ["cpu"] * len(devices)


def check_dtypes(argument: str, spec: Spec) -> None:
    """A record's dtypes are NumPy's own."""


def check_model(model: Any) -> None:
    """Its dry runs tell all that there is to tell."""


def settings() -> dict[str, Any]:
    return {"errors": np.geterr()}


def environment(threads: int) -> dict[str, str]:
    return {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "OPENBLAS", "MKL")}


def threads_kept() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def save(model: Any, file: IO[bytes]) -> None:
    ModelPickler(file, pickle.HIGHEST_PROTOCOL).dump(model)


def holder_of(model: Any, is_holder: Callable[[Any], bool]) -> Any:
    """Return the object whose weights a callable uses: itself, or a method's or partial's own."""
    if is_holder(model):
        return model
    if isinstance(model, functools.partial):
        given = [each for each in (*model.args, *model.keywords.values()) if is_holder(each)]
        inner = holder_of(model.func, is_holder)
        return given[0] if inner is None and len(given) == 1 else inner
    bound_to = getattr(model, "__self__", None)
    return bound_to if is_holder(bound_to) else None


def _has_weights(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def follow(model: Any, devices: list[str]) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(model)


def private_copy(model: Any) -> Any:
    if holder_of(model, _has_weights) is not None:
        with contextlib.suppress(Exception):  # what cannot be copied is shared
            return copy.deepcopy(model)
    return model


def state_of(weights: Any) -> Any:
    return weights.state_dict() if hasattr(weights, "state_dict") else weights


def _has_small_floats(value: Any) -> bool:
    """These are bfloat16 and the others that ml_dtypes adds to NumPy, for JAX."""
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.type.__module__ == "ml_dtypes"


def _dtype_of(weight: Weight) -> np.dtype[Any]:
    if weight.dtype in np.sctypeDict:
        return np.dtype(weight.dtype)
    scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), weight.dtype)
    return np.dtype(scalar)


def as_weight(key: str, value: Any) -> tuple[Any, Weight]:
    if _has_small_floats(value):
        array = np.asarray(value)
    else:
        try:
            array = as_array(key, value)
        except SpecError:
            return value, Weight(key)
        if array.dtype.kind not in NUMERIC:
            return value, Weight(key)
    return array, Weight(key, array.dtype.name, array.shape, array.nbytes)


def copy_in(memory: Array, weight: Weight, value: Any) -> None:
    np.copyto(np.ndarray(weight.shape, _dtype_of(weight), memory), value, casting="unsafe")


class NumpyBackend:
    device: Any = "cpu"
    follower: Follower | None = None

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(**self.config.settings["errors"])

    def unpickle(self, file: IO[bytes]) -> Any:
        return pickle.load(file)

    def build(self, source: Any) -> Any:
        if self.config.source != "factory":
            return source
        with contextlib.ExitStack() as stack:
            if self.config.build_seed is not None:
                stack.callback(self.save_generators())
                self.seed(self.config.build_seed)
            return source(self.device)

    def method(self, model: Any, name: str) -> Callable[..., Any]:
        path = name.split(".")
        holder = model if hasattr(model, path[0]) else getattr(model, "__self__", model)
        method: Callable[..., Any] | None = functools.reduce(_member, path, holder)
        if not callable(method):
            raise TypeError(
                f"methods: the model, a {type(holder).__name__}, has no method {name!r}"
            )
        return method

    def thread_setter(self) -> Callable[[int], None] | None:
        return _set_threads

    def seed(self, seed: int) -> None:
        np.random.seed(seed % 2**32)
        random.seed(seed)

    def save_generators(self) -> Callable[[], None]:
        numpys, pythons = np.random.get_state(), random.getstate()

        def restore() -> None:
            np.random.set_state(numpys)
            random.setstate(pythons)

        return restore

    def weights_held_still(self, budget: float) -> contextlib.AbstractContextManager[Any]:
        return self.follower.held_still(budget) if self.follower else contextlib.nullcontext()

    def guarded(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def precision(self, run: Callable[[], object]) -> float:
        return 0.0

    def likely_cause_of_mixing(self, model: Any) -> str:
        return "a mean, a softmax or another operation runs along the first axis"

    def column(self, array: Array) -> Any:
        return array

    wrap: Any = staticmethod(np.ndarray.view)

    def unwrap(self, output: Any) -> tuple[Any, np.dtype[Any]]:
        if type(output) is not np.ndarray:
            if not (hasattr(output, "__array__") or isinstance(output, memoryview)):
                raise TypeError(type(output).__name__)
            if np.ma.is_masked(output):
                raise TypeError("an array with masked values")
            output = np.asarray(output)
        dtype = output.dtype
        if dtype.kind not in NUMERIC or not dtype.isnative:
            if dtype.name != "bfloat16" and dtype.kind not in NUMERIC:
                raise TypeError(f"an array of {dtype}")
            output = output.astype(dtype.newbyteorder("=") if dtype.kind in NUMERIC else np.float32)
        return output, output.dtype

    def take(self, table: Any, rows: Any) -> Any:
        return table.take(rows, axis=0)

    def put(self, table: Any, rows: Any, column: Any) -> None:
        table[rows] = column

    def to_host(self, column: Any) -> Array:
        return np.asarray(column)

    def stages(self, calls: list[Call], max_batch: int) -> list[Stage]:
        return [HostStage(calls, max_batch, pads=self.config.cuda_graphs)]

    def needs_warming(self) -> bool:
        return False

    def warm(self, stages: list[Stage], calls: list[Call], max_batch: int) -> None:
        """Nothing here knows what such a model compiles."""

    def weights(self, model: Any) -> tuple[Mapping[str, Any], bool]:
        holder = holder_of(model, _has_weights)
        return ({}, False) if holder is None else (flatten_own(holder.state_dict()), True)

    def from_memory(self, memory: Array, weight: Weight) -> Any:
        return np.ndarray(weight.shape, _dtype_of(weight), memory)

    def load(self, model: Any, state: dict[str, Any], metadata: Any, strict: bool) -> None:
        _numpy_weights.load(holder_of(model, _has_weights), state)

    def synchronize(self) -> None:
        """All work is done by the time that a call returns."""


@functools.cache
def _thread_pools() -> Any:
    """Finding them takes milliseconds, so it waits until the model has loaded all that it uses."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def _set_threads(threads: int) -> None:
    _thread_pools().limit(limits=threads)


def _member(holder: Any, name: str) -> Any:
    """Follow one part of a method's dotted name. Return None if it leads nowhere."""
    if isinstance(holder, list | tuple) and name.isdecimal():
        return holder[int(name)] if int(name) < len(holder) else None
    if isinstance(holder, dict) and name in holder:
        return holder[name]
    return getattr(holder, name, None)
