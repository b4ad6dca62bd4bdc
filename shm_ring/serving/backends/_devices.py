"""What the pipeline needs of a device, and the CPU as the plain case."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from ... import _core

Pairs: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]  # each a destination and its source
Run: TypeAlias = Callable[[], list[torch.Tensor]]


class Copier(Protocol):
    """One stage's copies, which finish some time after they are started.

    ```
    copier.upload(...)      # the work that follows sees the copies
    ...                     # work
    copier.download(...)    # the copies see that work
    copier.wait()           # only now may the host touch any of those buffers
    ```
    """

    def upload(self, pairs: Pairs) -> None: ...

    def download(self, pairs: Pairs) -> None: ...

    def done(self) -> bool:
        """Say whether `wait` would return at once."""

    def wait(self) -> int:
        """Wait for the download, and return the nanoseconds that the copies took."""


class Device:
    """The CPU, which works on the gathered buffers themselves."""

    where = torch.device("cpu")

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def copier(self) -> Copier | None:
        return None

    def capture(self, run: Run, refill: Callable[[], None]) -> Run:
        """Return what repeats `run` on the same buffers. `refill` readies those for a trial."""
        refill()
        run()  # so that a model which fails at this size does so at start-up, as on CUDA
        return run

    def synchronize(self) -> None:
        """Wait for all work. It raises if the device can do no more."""


def check_devices(device: Any) -> list[str]:
    """Return the name of each batcher's device. Counting GPUs does not start CUDA."""
    several = isinstance(device, Sequence) and not isinstance(device, str)
    devices = list(device) if several else [device]
    if not 1 <= len(devices) <= _core.MAX_READERS:
        raise ValueError(f"device must list 1 to {_core.MAX_READERS} devices, got {len(devices)}")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices = ["cuda" if each == "auto" else each for each in devices]  # the caller's current
    return [each if each == "auto" else _check_device(each) for each in devices]


def _check_device(device: Any) -> str:
    try:
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(
            f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {reprlib.repr(device)}"
        )
    if parsed.type == "cpu":
        return "cpu"
    if parsed.index is None and torch.cuda.is_initialized():
        parsed = torch.device("cuda", torch.cuda.current_device())
    if not 0 <= (parsed.index or 0) < (count := torch.cuda.device_count()):
        raise ValueError(f"device {str(device)!r} is not there: torch sees {count} CUDA devices")
    return str(parsed)
