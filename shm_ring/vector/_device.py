"""`device=`: results become torch tensors, and tensors among the actions become arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ._memory import Array


class Device:
    def __init__(self, device: Any) -> None:
        self.device = torch.device(device)
        if self.device.type == "cuda" and (self.device.index or 0) >= torch.cuda.device_count():
            count = torch.cuda.device_count()
            raise ValueError(f"device={str(device)!r}, but torch sees {count} CUDA devices")
        self._stages: dict[int, tuple[torch.Tensor, Any]] = {}

    def upload(self, array: Array, ids: list[int] | None = None) -> torch.Tensor:
        """Return a new tensor of these rows of a shared array. On CUDA it does not wait."""
        if self.device.type != "cuda":
            return torch.from_numpy(array.copy() if ids is None else array[ids]).to(self.device)
        if id(array) not in self._stages:
            dtype = torch.from_numpy(array).dtype
            buffer = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
            self._stages[id(array)] = buffer, torch.cuda.Event()  # type: ignore[no-untyped-call]
        pinned, sent = self._stages[id(array)]
        sent.synchronize()  # the last upload has left the buffer
        if ids is None:
            np.copyto(pinned.numpy(), array)
        else:
            pinned = pinned[: len(ids)]
            np.take(array, ids, 0, pinned.numpy(), "clip")  # "raise" would copy twice
        tensor = pinned.to(self.device, non_blocking=True)
        sent.record(torch.cuda.current_stream(self.device))
        return tensor

    def download(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensor = value.detach().cpu()
            array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
            return array if array.ndim else array[()]  # a scalar, as a batch's item would be
        if isinstance(value, Mapping):
            return {key: self.download(part) for key, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.download, value))
        return value
