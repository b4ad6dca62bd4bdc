"""What the owner and a batcher tell each other."""

from typing import Any, Literal, NamedTuple

from .._records.example import Example
from .._records.spec import Spec


class Method(NamedTuple):
    """One way to call the model. Number 0 is the plain call, which has no name."""

    number: int
    name: str
    request: Example
    returns_objects: bool = False


class WorkerConfig(NamedTuple):
    """All that one batcher needs beside the model."""

    backend: str
    device: str
    source: Literal["module", "function", "factory", "job"]  # the last makes a `Job`
    methods: list[Method]
    settings: dict[str, Any]  # the owner's, of the back end's library
    index: int = 0  # type: ignore[assignment]
    state: Example | None = None
    params: Example | None = None
    positions: int = 0  # how many rows its clients can have between them
    max_batch: int | None = None
    max_wait: float | None = None
    cuda_graphs: bool = False
    seed: int | None = None
    build_seed: int | None = None  # what batchers build with, so that a factory gives them equals
    threads: int = 1
    most_threads: int = 1  # if it is more than 1, the batcher chooses among 1 to this many
    batch_sizes: tuple[int, ...] = ()  # in rising order
    batch_timeout: float | None = None
    eval: bool = True
    in_process: bool = False
    restart: bool = False
    check_batching: bool = False
    makes_up_probes: bool = True  # or else the check waits for real requests
    caller: int = 0  # the thread that waits in `serve`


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
    """A batcher can serve, and waits for the word to, which is the channel's final name."""

    explained: bool  # its predecessor died of a request, which has now been refused
