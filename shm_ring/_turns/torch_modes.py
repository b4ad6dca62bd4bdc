"""Grad mode, inference mode and autocast, which torch keeps for each thread and not each greenlet.

Between two greenlets the thread is outside inference mode and autocast. Its grad mode is left as
it was, since the next greenlet most often wants the same. This never imports torch.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias


class _Device(NamedTuple):
    """torch's functions for one device's autocast."""

    is_on: Callable[[], bool]
    get_dtype: Callable[[], Any]
    set_on: Callable[[bool], None]
    set_dtype: Callable[[Any], None]


@functools.cache
def _devices(torch: Any) -> list[_Device]:
    """The CPU comes first."""
    if not hasattr(torch, "get_autocast_dtype"):  # before torch 2.4
        return [
            _Device(
                torch.is_autocast_cpu_enabled,
                torch.get_autocast_cpu_dtype,
                torch.set_autocast_cpu_enabled,
                torch.set_autocast_cpu_dtype,
            ),
            _Device(
                torch.is_autocast_enabled,
                torch.get_autocast_gpu_dtype,
                torch.set_autocast_enabled,
                torch.set_autocast_gpu_dtype,
            ),
        ]
    functions = (
        torch.is_autocast_enabled,
        torch.get_autocast_dtype,
        torch.set_autocast_enabled,
        torch.set_autocast_dtype,
    )
    return [
        _Device(*(functools.partial(function, device) for function in functions))
        for device in ("cpu", "cuda", "xpu")
    ]


class _Autocast(NamedTuple):
    depth: int  # how many blocks have been entered
    has_cache: bool
    devices: tuple[tuple[bool, Any], ...]  # whether it is on, and its dtype

    @classmethod
    def read(cls, torch: Any, depth: int) -> "_Autocast":
        devices = [(device.is_on(), device.get_dtype()) for device in _devices(torch)]
        return cls(depth, torch.is_autocast_cache_enabled(), tuple(devices))

    def replace(self, torch: Any, depth_now: int) -> None:
        for _ in range(depth_now):
            torch.autocast_decrement_nesting()
        for _ in range(self.depth):
            torch.autocast_increment_nesting()
        torch.set_autocast_cache_enabled(self.has_cache)
        for device, (is_on, dtype) in zip(_devices(torch), self.devices, strict=True):
            device.set_on(is_on)
            device.set_dtype(dtype)
        torch.clear_autocast_cache()  # its weights may have another greenlet's dtype


@functools.cache
def _no_autocast(torch: Any) -> _Autocast:
    gpus = [(False, torch.float16) for _ in _devices(torch)[1:]]
    return _Autocast(0, True, ((False, torch.bfloat16), *gpus))


# Whether gradients are on; the block that suspends inference mode, or None; and autocast, or None.
Modes: TypeAlias = tuple[bool, Any, _Autocast | None]


def set_aside() -> Modes:
    """Take the thread out of its modes, and return them."""
    torch = sys.modules.get("torch")
    if torch is None:
        return True, None, None
    has_grad, suspension, autocast = torch.is_grad_enabled(), None, None
    if torch.is_inference_mode_enabled():
        suspension = torch.inference_mode(False)
        suspension.__enter__()
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    if depth or torch.is_autocast_enabled():
        autocast = _Autocast.read(torch, depth)
        _no_autocast(torch).replace(torch, depth)
    return has_grad, suspension, autocast


def restore(modes: Modes) -> None:
    torch = sys.modules.get("torch")
    if torch is None:
        return
    has_grad, suspension, autocast = modes
    if suspension:
        suspension.__exit__(None, None, None)
    if autocast:
        autocast.replace(torch, 0)
    if torch.is_grad_enabled() != has_grad:
        torch.set_grad_enabled(has_grad)


def call_in(modes: Modes, function: Callable[[], None]) -> None:
    """Call a function in a copy of these modes, and undo what it leaves behind."""
    has_grad, suspension, autocast = modes
    restore((has_grad, None, autocast))
    if suspension:
        with sys.modules["torch"].inference_mode():
            function()
    else:
        function()
    set_aside()
