"""What the owner and a batcher tell each other at start-up."""

from typing import Literal, NamedTuple

from .._records.example import Example
from .._records.spec import Spec


class WorkerConfig(NamedTuple):
    """All that one batcher needs beside the model."""

    index: int  # type: ignore[assignment]
    device: str
    source: Literal["module", "function", "factory"]
    request: Example
    state: Example | None
    params: Example | None
    positions: int  # how many rows its clients can have between them
    max_batch: int | None
    max_wait: float | None
    cuda_graphs: bool
    seed: int | None
    build_seed: int | None  # what several batchers build with, so that a factory gives them equals
    threads: int
    eval: bool


class Weight(NamedTuple):
    """One entry of a state dict."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class ModelSignature(NamedTuple):
    """What a batcher found in its dry runs."""

    reply: Spec
    weights: list[Weight]


class ChannelAddress(NamedTuple):
    """The channel, once the owner has made it."""

    name: str
    identity: int
    equalise: bool  # the first batcher's weights are to become everyone's
