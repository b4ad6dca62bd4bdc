"""From a name to its device."""

import torch

from ._cuda import CudaDevice
from ._devices import Device


def open_device(name: str) -> Device:
    """Make the device current for this thread."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(name).type == "cpu":
        return Device()
    return CudaDevice(torch.device(name))
