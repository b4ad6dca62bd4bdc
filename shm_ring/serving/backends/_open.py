"""From a back end's name to its code, which is imported only then."""

from typing import Any

from ... import _checks
from .._config import WorkerConfig
from . import _numpy
from ._protocol import Backend, Library


def library(name: Any) -> Library:
    if not isinstance(name, str) or name not in ("numpy", "torch"):
        raise ValueError(f"backend must be 'torch' or 'numpy', got {_checks.brief(name)}")
    if name == "numpy":
        return _numpy
    try:
        from . import _torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        advice = "serve() needs torch: pip install torch, or pass backend='numpy'"
        raise ModuleNotFoundError(advice, name="torch") from None
    return _torch


def open_backend(config: WorkerConfig) -> Backend:
    if config.backend == "numpy":
        return _numpy.NumpyBackend(config)
    import torch

    from ._cuda import CudaBackend
    from ._torch import TorchBackend

    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return TorchBackend(config)
    return CudaBackend(config, int(config.device.partition(":")[2] or 0))
