"""A batch's way to the GPU and back: one packed upload, and downloads into one pinned buffer."""

# mypy: allow-untyped-calls
import functools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._records.convert import Array
from ..._records.spec import Field
from ._host import head, room_for, shape_of
from ._protocol import Call
from ._torch import torch_dtype

_ALIGNMENT = 256
_PROBE_BYTES = 1 << 20


class CopyCost(NamedTuple):
    """Measured once, because timing each batch's copies would double its calls to CUDA."""

    fixed_ns: float
    ns_per_byte: float


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def time_copies(stream: torch.cuda.Stream) -> CopyCost:
    host = _pinned(_PROBE_BYTES)
    device = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=stream.device)

    def once(size: int) -> int:
        began = time.perf_counter_ns()
        device[:size].copy_(host[:size])
        return time.perf_counter_ns() - began

    small, large = (min(once(size) for _ in range(3)) for size in (1, _PROBE_BYTES))
    return CopyCost(2 * small, max(large - small, 0) / _PROBE_BYTES)


def _offsets(fields: Sequence[Field], rows: int, length: int | None = None) -> list[int]:
    """Return where each field starts when they are packed, and then their size."""
    offsets = [0]
    for field in fields:
        items = math.prod(shape_of(field, rows, field.max if length is None else length))
        offsets.append(offsets[-1] + -(-items * field.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
    return offsets


def _view(memory: torch.Tensor, offset: int, field: Field, rows: int, length: int) -> torch.Tensor:
    """Not a view to autograd, so that a change in place to one field leaves the others valid."""
    tensor = torch.empty(0, dtype=torch_dtype(field.dtype), device=memory.device)
    shape = shape_of(field, rows, length)
    return tensor.set_(memory.untyped_storage(), offset // field.dtype.itemsize, shape)  # type: ignore[call-overload,no-any-return]


class Packing(NamedTuple):
    """Views of a stage's buffers, for one call at one size and length."""

    moves: list[tuple[Array, Array | None, Any]]  # a packed input, where it was gathered, filler
    source: torch.Tensor
    destination: torch.Tensor
    columns: list[Any]
    downloads: list[torch.Tensor]
    replies: list[Array]
    copy_ns: int


class Buffers:
    """The largest field is gathered straight into pinned memory, and the rest move in behind it."""

    def __init__(self, calls: list[Call], max_batch: int, device: Any, cost: CopyCost) -> None:
        self.max_batch, self._cost = max_batch, cost
        self._order = {
            call: sorted(
                (i for i, field in enumerate(call.inputs) if not field.is_text),
                key=lambda i, fields=call.inputs: -room_for(fields[i], 1),  # type: ignore[misc]
            )
            for call in calls
        }
        up = max(_offsets(self._arrays(call), max_batch)[-1] for call in calls)
        down = max(_offsets(call.reply.fields, max_batch)[-1] for call in calls)
        self.host_inputs, self.host_replies = _pinned(up + 1), _pinned(down + 1)
        self._device_inputs = torch.empty(up + 1, dtype=torch.uint8, device=device)
        self.gathered: dict[Call, list[Array | None]] = {}
        for call, order in self._order.items():
            memory = self.gathered[call] = [None] * len(call.inputs)
            for i in order:
                size = room_for(call.inputs[i], max_batch)
                is_first = i == order[0]
                memory[i] = (
                    self.host_inputs.numpy()[:size] if is_first else np.empty(size, np.uint8)
                )

    def _arrays(self, call: Call) -> list[Field]:
        return [call.inputs[i] for i in self._order[call]]

    def packing(self, call: Call, size: int, length: int) -> Packing:
        order, host = self._order[call], self.host_inputs.numpy()
        *starts, up = _offsets(self._arrays(call), size, length)
        moves, columns = [], list[Any]([None] * len(call.inputs))
        for i, start in zip(order, starts, strict=True):
            field, memory = call.inputs[i], self.gathered[call][i]
            gathered = (
                head(memory, field, size, length) if memory is not None and i != order[0] else None
            )
            moves.append((head(host[start:], field, size, length), gathered, call.filler[i]))
            columns[i] = _view(self._device_inputs, start, field, size, length)
        *starts, down = _offsets(call.reply.fields, size, length)
        downloads = [
            _view(self.host_replies, start, field, size, length)
            for field, start in zip(call.reply.fields, starts, strict=True)
        ]
        return Packing(
            moves,
            self.host_inputs[:up],
            self._device_inputs[:up],
            columns,
            downloads,
            [tensor.numpy() for tensor in downloads],
            int(self._cost.fixed_ns + (up + down) * self._cost.ns_per_byte),
        )


def download(packing: Packing, outputs: list[Any]) -> list[tuple[Array, Array]]:
    """Start the copies from the device, and return those that are the host's to make."""
    on_host = []
    for pinned, reply, output in zip(packing.downloads, packing.replies, outputs, strict=True):
        if isinstance(output, np.ndarray):
            on_host.append((reply, output))
        else:
            pinned.copy_(output, non_blocking=True)
    return on_host


class CudaStage:
    """Uploads on a stream of its own, so that they overlap the other stage's batch."""

    copy_ns = 0

    def __init__(
        self,
        calls: list[Call],
        max_batch: int,
        stream: torch.cuda.Stream,
        compute: torch.cuda.Stream,
        cost: CopyCost,
    ) -> None:
        self._stream, self._compute, self._cost = stream, compute, cost
        self.buffers: dict[Call, Buffers] = {}
        if calls:
            self.add(calls, max_batch)
        self._packing_of = functools.lru_cache(1024)(Buffers.packing)
        self._uploaded, self._downloaded = torch.cuda.Event(), torch.cuda.Event()

    def add(self, calls: list[Call], max_batch: int) -> None:
        """These calls share one set of buffers."""
        buffers = Buffers(calls, max_batch, self._stream.device, self._cost)
        self.buffers.update(dict.fromkeys(calls, buffers))

    def remove(self, call: Call) -> None:
        del self.buffers[call]
        self._packing_of.cache_clear()
        vars(self).pop("_call", None)

    def columns(self, call: Call) -> list[Array | None]:
        return self.buffers[call].gathered[call]

    def in_place(self, call: Call) -> None:
        return None

    def _send(self, packing: Packing, rows: int) -> None:
        """Leaves the stage's stream as the current one."""
        self._packing, self._rows, self.copy_ns = packing, rows, packing.copy_ns
        for packed, gathered, filler in packing.moves:
            if gathered is not None:
                packed[:rows] = gathered[:rows]
            if rows < len(packed):
                packed[rows:] = filler
        torch.cuda.set_stream(self._stream)
        packing.destination.copy_(packing.source, non_blocking=True)

    def replies(self) -> list[Array]:
        return [reply[: self._rows] for reply in self._packing.replies]


class EagerStage(CudaStage):
    """The model and the downloads are on the compute stream, which keeps batches in order."""

    is_serial = False

    def upload(self, call: Call, rows: int, length: int, texts: Sequence[Any]) -> None:
        self._call, self._length, self._texts = call, length, iter(texts)
        self._send(self._packing_of(self.buffers[call], call, rows, length), rows)
        torch.cuda.set_stream(self._compute)
        self._uploaded.record(self._stream)

    def start(self) -> None:
        self._compute.wait_event(self._uploaded)
        columns = [next(self._texts) if c is None else c for c in self._packing.columns]
        for reply, output in download(self._packing, self._call(columns, self._rows, self._length)):
            reply[...] = output
        self._downloaded.record(self._compute)

    def done(self) -> bool:
        return bool(self._downloaded.query())
