"""The torch back end: the `Library`, and the `Backend` of the CPU, whose columns are NumPy's."""

# mypy: allow-untyped-calls
import contextlib
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import torch

from ..._errors import SpecError
from ..._records.spec import Spec
from ..._records.tree import where
from .._objects import reachable
from . import _torch_models, _torch_probing, _torch_weights
from ._host import buckets, max_length, padded_shapes, rehearse
from ._numpy import NumpyBackend, list_devices
from ._protocol import Call, Stage
from ._torch_following import FollowedModel
from ._torch_models import check_model, module_of, save
from ._torch_private import has_compiled
from ._torch_settings import apply_settings, read_autocast, read_settings
from ._torch_shared import find_shared
from ._torch_weights import as_weight, copy_in, state_of

# The `Library`.
__all__ = [
    "as_weight",
    "check_devices",
    "check_dtypes",
    "check_model",
    "copy_in",
    "environment",
    "follow",
    "private_copy",
    "save",
    "settings",
    "state_of",
    "threads_kept",
]

# After this many shapes torch.compile compiles no more, even where it is told not to generalise.
_RECOMPILES = 8


def check_devices(device: Any) -> list[str]:
    """Counting GPUs does not start CUDA."""
    devices = list_devices(device)
    if torch.cuda.is_initialized():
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


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def check_dtypes(argument: str, spec: Spec) -> None:
    for field in spec.fields:
        try:
            torch_dtype(np.dtype(np.uint8) if field.is_text else field.dtype)
        except TypeError:
            raise SpecError(
                f"{argument}: {where(field.name)}: torch has no {field.dtype}"
            ) from None
        if argument in ("state", "params") and field.dtype.kind == "u" and field.dtype.itemsize > 1:
            raise SpecError(f"{argument}: {where(field.name)}: torch cannot index {field.dtype}")


def settings() -> dict[str, Any]:
    on_cuda = torch.get_default_device().type == "cuda"
    return {**read_settings(), "on_cuda": on_cuda, "autocast": read_autocast()}


def environment(threads: int) -> dict[str, str]:
    return {}


@contextlib.contextmanager
def follow(model: Any, devices: list[str]) -> Iterator[Any]:
    shared = find_shared(model, module_of(model))
    if shared is None:
        yield model
        return
    if torch.cuda.device_count() and set(devices) != {"cpu"}:
        shared.count_loads()
    try:
        yield shared
    finally:
        shared.release()


def private_copy(model: Any) -> Any:
    with torch.inference_mode(False):  # or the copy could take no update
        model = _torch_models.private_copy(model)
    if torch.cuda.is_initialized():  # a batcher reads the model on streams of its own
        tensors = [part for part, _ in reachable(model) if isinstance(part, torch.Tensor)]
        devices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
        for device in devices or {torch.cuda.current_device()}:
            torch.cuda.synchronize(device)
    return model


@contextlib.contextmanager
def threads_kept() -> Iterator[None]:
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


class TorchBackend(NumpyBackend):
    device: Any = torch.device("cpu")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(self.config.threads)
        if not self.config.in_process:
            apply_settings(self.config.settings)
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for kind, dtype in self.config.settings["autocast"].items():
                # Its cache of cast weights would outlive an update.
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield

    def unpickle(self, file: IO[bytes]) -> Any:
        return _torch_models.load(file, self.device, self.config.source != "function")

    def build(self, source: Any) -> Any:
        if isinstance(source, FollowedModel):
            source.follower.start(self.device, source.loads)
            self.follower, source = source.follower, source.model
        with torch.enable_grad():
            model = super().build(source)
        if (module := module_of(model)) is not None:
            module.to(self.device)
            _torch_models.set_mode(module, not self.config.eval)
        return model

    def method(self, model: Any, name: str) -> Callable[..., Any]:
        while isinstance(model, _torch_models.Unwrapped):
            model = model.module
        module = module_of(model)
        is_its_own = module is None or hasattr(model, name.partition(".")[0])
        return super().method(model if is_its_own else module, name)

    def thread_setter(self) -> Callable[[int], None] | None:
        has_set_its_own = torch.get_num_threads() != self.config.threads
        return None if has_set_its_own or self.device.type != "cpu" else torch.set_num_threads

    def _generators(self) -> list[torch.Generator]:
        return [torch.default_generator]

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for generator in self._generators():
            generator.manual_seed(seed)

    def save_generators(self) -> Callable[[], None]:
        restore_others = super().save_generators()
        states = [(generator, generator.get_state()) for generator in self._generators()]

        def restore() -> None:
            restore_others()
            for generator, state in states:
                generator.set_state(state)

        return restore

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        if self.device.type == "cpu":
            yield
        else:
            with _torch_probing.uncompiled(), _torch_probing.DeviceGuard():
                yield

    def precision(self, run: Callable[[], object]) -> float:
        return _torch_probing.precision(run, self.config.settings)

    def likely_cause_of_mixing(self, model: Any) -> str:
        return _torch_probing.likely_cause_of_mixing(model) or super().likely_cause_of_mixing(model)

    wrap: Any = staticmethod(torch.from_numpy)

    def unwrap(self, output: Any) -> tuple[Any, np.dtype[Any]]:
        try:
            array = output.numpy()
        except (AttributeError, RuntimeError, TypeError):  # always forcing would cost more
            if not isinstance(output, torch.Tensor):
                return super().unwrap(output)
            array = dense(output).numpy(force=True)
        return array, array.dtype

    def needs_warming(self) -> bool:
        return self.config.cuda_graphs or has_compiled()

    def warm(self, stages: list[Stage], calls: list[Call], max_batch: int) -> None:
        for call in calls:
            for rows, length in self._shapes(call, max_batch):
                rehearse(stages[0], call, rows, length)
                self.synchronize()
        # Whatever the shapes above have missed runs as it is. The stance is a whole process's.
        has_process = not self.config.in_process
        if has_process and not self.config.cuda_graphs and hasattr(torch.compiler, "set_stance"):
            torch.compiler.set_stance("eager_on_recompile")

    def _shapes(self, call: Call, max_batch: int) -> list[tuple[int, int]]:
        least = 1 if self.config.eval else min(2, max_batch)  # batch norm cannot train on one row
        if self.config.cuda_graphs:
            return list(padded_shapes(call, max_batch))
        most = min(max_batch, self.config.positions)
        sizes = {*range(least, min(_RECOMPILES, most) + 1), *buckets(most)}
        longest = max_length(call)
        shapes = [(rows, min(2, longest)) for rows in sorted(sizes) if rows >= least]
        others = {min(length, longest) for length in (1, 3, longest)} - {0}
        return shapes + [(rows, n) for rows, _ in shapes[:2] for n in sorted(others)]

    def weights(self, model: Any) -> tuple[Mapping[str, Any], bool]:
        module = module_of(model)
        if module is None:
            return {}, False
        return module.state_dict(), _torch_weights.has_loader(module)

    from_memory: Any = staticmethod(_torch_weights.from_memory)

    def load(self, model: Any, state: dict[str, Any], metadata: Any, strict: bool) -> None:
        module = module_of(model)
        assert module is not None
        _torch_weights.load(module, state, metadata, strict)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a dtype that NumPy has, or raise TypeError."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise TypeError("a tensor that is not dense")
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor
