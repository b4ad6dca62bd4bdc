"""torch's global settings, which go from the owner to a batcher process."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch

# A getter and a setter each, under `torch`. A release of torch has only some of these.
_FUNCTIONS = (
    ("get_default_dtype", "set_default_dtype"),
    ("get_float32_matmul_precision", "set_float32_matmul_precision"),
    ("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    ("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
    *(
        (f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp")
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
)
# The older names for TF32 come first, since setting one overwrites the newer.
_ATTRIBUTES = (
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.quantized.engine",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    *(
        f"backends.{part}fp32_precision"
        for part in ("", "cudnn.", "cudnn.conv.", "cudnn.rnn.", "cuda.matmul.", "mkldnn.")
    ),
    *(f"backends.mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
    "utils.deterministic.fill_uninitialized_memory",
    "distributions.Distribution._validate_args",
)


def _find(path: str) -> Any:
    return operator.attrgetter(path)(torch)


def _accessors() -> dict[str, tuple[Callable[[], Any], Callable[[Any], None]]]:
    def functions(getter: str, setter: str) -> Any:
        return lambda: _find(getter)(), lambda value: _find(setter)(value)

    def attribute(path: str) -> Any:
        parent, _, name = path.rpartition(".")
        return lambda: _find(path), lambda value: setattr(_find(parent), name, value)

    return {pair[0]: functions(*pair) for pair in _FUNCTIONS} | {
        path: attribute(path) for path in _ATTRIBUTES
    }


def read_settings() -> dict[str, Any]:
    found = {}
    for name, (read, _) in _accessors().items():
        # An older name for TF32 raises RuntimeError if a newer one says what it cannot.
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = read()
    return found


def read_autocast() -> dict[str, torch.dtype]:
    """It is a thread's own, so an `in_process` batcher needs it too."""
    if not hasattr(torch, "get_autocast_dtype"):  # before torch 2.4
        return {}
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def apply_settings(settings: dict[str, Any]) -> None:
    for name, (read, write) in _accessors().items():
        with contextlib.suppress(AttributeError, RuntimeError):
            if read() == settings.get(name):
                continue
        if name in settings:
            write(settings[name])
