"""What serving needs of a library, of a device, and of a batch's way through that device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, Protocol

import numpy as np

from ..._records.convert import Array
from ..._records.spec import Field, Spec
from .._config import Weight, WorkerConfig


class Library(Protocol):
    """What the owner and the senders of updates ask of a back end. A module provides it."""

    def check_devices(self, device: Any) -> list[str]:
        """Return the name of each batcher's device."""

    def check_dtypes(self, argument: str, spec: Spec) -> None: ...

    def check_model(self, model: Any) -> None:
        """Refuse what cannot be served."""

    def settings(self) -> dict[str, Any]:
        """Return the library's global settings, for `WorkerConfig.settings`."""

    def environment(self, threads: int) -> dict[str, str]:
        """Return what a batcher process must have in its environment from its start."""

    def threads_kept(self) -> AbstractContextManager[Any]:
        """Keep the number of threads that a batcher thread sets from becoming the owner's."""

    def follow(self, model: Any, devices: list[str]) -> AbstractContextManager[Any]:
        """Give what to save or copy, so that batchers follow any weights in shared memory."""

    def save(self, model: Any, file: IO[bytes]) -> None: ...

    def private_copy(self, model: Any) -> Any:
        """Return what a thread can serve while the caller goes on changing its own model."""

    def state_of(self, weights: Any) -> Any:
        """Return the state dict of a model, or anything else as it is."""

    def as_weight(self, key: str, value: Any) -> tuple[Any, Weight]:
        """Return a value as this library's array, if it can be one, and its description."""

    def copy_in(self, memory: Array, weight: Weight, value: Any) -> None: ...


class Call(Protocol):
    """One method of the model, from the columns of a batch to those of its reply."""

    number: int
    inputs: tuple[Field, ...]  # the request's, and then the rows of state and params to use
    filler: list[Any]  # one row of each, for whatever is not a client's request
    reply: Spec

    def __hash__(self) -> int: ...

    def __call__(self, columns: Sequence[Any], rows: int, length: int) -> list[Any]: ...


class Stage(Protocol):
    """One set of buffers, and the batch that is passing through it.

    ```
    gather into stage.columns(call)
    stage.upload(call, rows, length, texts)
    replies = stage.start()     # if it is serial, only once the other stage is done
    if replies is None:
        while not stage.done(): ...
        replies = stage.replies()
    ```
    """

    is_serial: bool
    copy_ns: int  # what the batch's copies to and from the device take

    def add(self, calls: list[Call], max_batch: int) -> None:
        """Make buffers for more calls. Those of earlier calls stay where they are."""

    def remove(self, call: Call) -> None:
        """Let go of everything that refers to the call."""

    def columns(self, call: Call) -> list[Array | None]:
        """Return flat memory for each of the call's inputs, or None for text."""

    def in_place(self, call: Call) -> Callable[[int], Callable[[], list[Array]]] | None:
        """If gathered rows need no upload, return what gives the model's call on so many."""

    def upload(self, call: Call, rows: int, length: int, texts: Sequence[Any]) -> None: ...

    def start(self) -> list[Array] | None: ...

    def done(self) -> bool: ...

    def replies(self) -> list[Array]: ...


class Follower(Protocol):
    """Keeps a batcher's model up with weights that other processes write to."""

    def is_behind(self) -> bool: ...

    def catch_up(self) -> bool:
        """Say whether the weights were seen to change. No batch may be under way."""

    def held_still(self, budget: float) -> AbstractContextManager[Any]: ...

    def stop(self) -> None: ...


class Backend(Protocol):
    """One batcher's device. A column is an array as that device holds it."""

    config: WorkerConfig
    device: Any  # as a factory gets it
    follower: Follower | None

    def running(self) -> AbstractContextManager[Any]:
        """Set this thread up, and on the way out wait for the device."""

    def unpickle(self, file: IO[bytes]) -> Any: ...

    def build(self, source: Any) -> Any:
        """Return the model, made by its factory if need be, on the device and in its mode."""

    def method(self, model: Any, name: str) -> Callable[..., Any]: ...

    def thread_setter(self) -> Callable[[int], None] | None:
        """Return what sets the number of the model's threads, unless that is to be left alone."""

    def seed(self, seed: int) -> None: ...

    def save_generators(self) -> Callable[[], None]:
        """Return what puts the global random generators back in their present states."""

    def weights_held_still(self, budget: float) -> AbstractContextManager[Any]:
        """Keep others' writes from up to `budget` bytes of a model that is followed."""

    def guarded(self) -> AbstractContextManager[Any]:
        """Turn input that the model cannot take into an error that leaves the device usable."""

    def precision(self, run: Callable[[], object]) -> float:
        """Return the machine epsilon of the narrowest float type that `run` computes in, or 0."""

    def likely_cause_of_mixing(self, model: Any) -> str: ...

    def column(self, array: Array) -> Any: ...

    def wrap(self, column: Any) -> Any:
        """Return it as the model takes it: a new object, which the model may reshape in place."""

    def unwrap(self, output: Any) -> tuple[Any, np.dtype[Any]]:
        """Return one of the model's outputs as a column, or raise TypeError to say what it is."""

    def take(self, table: Any, rows: Any) -> Any: ...

    def put(self, table: Any, rows: Any, column: Any) -> None: ...

    def to_host(self, column: Any) -> Array: ...

    def stages(self, calls: list[Call], max_batch: int) -> list[Stage]: ...

    def needs_warming(self) -> bool:
        """Say whether `warm` has anything to do."""

    def warm(self, stages: list[Stage], calls: list[Call], max_batch: int) -> None:
        """Compile or capture now what batches will need."""

    def weights(self, model: Any) -> tuple[Mapping[str, Any], bool]:
        """Return the model's state dict, and whether its own code takes part in a load."""

    def from_memory(self, memory: Array, weight: Weight) -> Any: ...

    def load(self, model: Any, state: dict[str, Any], metadata: Any, strict: bool) -> None:
        """Load the values, which are only lent. A SpecError says that they do not fit."""

    def synchronize(self) -> None:
        """Wait for all work. It raises if the device can do no more."""
