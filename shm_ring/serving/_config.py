"""What the owner and a batcher tell each other."""

from typing import Any, Literal, NamedTuple

from .._records.example import Example
from .._records.spec import Spec


class Method(NamedTuple):
    """One way to call the model. Number 0 is the plain call, which has no name."""

    number: int
    name: str
    request: Example


class WorkerConfig(NamedTuple):
    """All that one batcher needs beside the model."""

    index: int  # type: ignore[assignment]
    backend: str
    device: str
    source: Literal["module", "function", "factory"]
    methods: list[Method]
    state: Example | None
    params: Example | None
    positions: int  # how many rows its clients can have between them
    max_batch: int | None
    max_wait: float | None
    cuda_graphs: bool
    seed: int | None
    build_seed: int | None  # what batchers build with, so that a factory gives them equals
    threads: int
    eval: bool
    in_process: bool
    restart: bool
    check_batching: bool
    makes_up_probes: bool  # or else the check waits for real requests
    caller: int  # the thread that waits in `serve`
    settings: dict[str, Any]  # the owner's, of the back end's library


class Weight(NamedTuple):
    """One entry of a state dict. One with no dtype is no plain array, and travels pickled."""

    key: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    nbytes: int = 0
    tied_to: str = ""  # the first key with the same memory, if that is another


class ModelSignature(NamedTuple):
    """What a batcher found in its dry runs."""

    replies: list[Spec]  # one for each method
    weights: list[Weight]
    has_loader: bool  # its own code takes part in a load, so a load may fail or rename keys


class ChannelAddress(NamedTuple):
    """The channel, once the owner has made it."""

    name: str
    identity: int
    equalise: bool = False  # the first batcher's weights are to become everyone's
    is_successor: bool = False


class Seated(NamedTuple):
    """A batcher can serve, and waits for the word to."""

    explained: bool  # its predecessor died of a request, which has now been refused
