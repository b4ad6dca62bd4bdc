"""`serve`: checks its arguments, starts the batchers, and makes the channel between them."""

import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ... import _checks
from ..._errors import RemoteError
from ..._records.example import Example, read_example
from ..._transport.channel import create_channel
from ..._transport.segment import Segment
from .._config import ChannelAddress, ModelSignature, WorkerConfig
from ._server import Server

if TYPE_CHECKING:
    import torch

    from ._launch import WorkerGroup


def serve(
    model: Callable[..., Any] | None = None,
    *,
    example: Any,
    factory: "Callable[[torch.device], Callable[..., Any]] | None" = None,
    device: "str | torch.device | Sequence[str | torch.device]" = "auto",
    clients: int = 64,
    rows: int | None = None,
    name: str | None = None,
    max_batch: int | None = None,
    max_wait: float | None = None,
    state: Any = None,
    params: Any = None,
    in_process: bool = False,
    cuda_graphs: bool = False,
    seed: int | None = None,
    threads: int = 1,
    eval: bool = True,
) -> Server:
    """Run one copy of a model for many actors, and return once it can answer.

    >>> import numpy as np, torch
    >>> with serve(torch.nn.Linear(4, 2), example=np.zeros(4, np.float32)) as server:
    ...     policy = server.client()  # send this to an actor process
    ...     policy([0.1, 0.2, 0.3, 0.4]).shape
    (2,)

    Args:
        model: An `nn.Module`, or a function from a batch of tensors to a batch of tensors.
            A batcher process gets a copy, with its tensors on `device`.
        example: One row of a request (see `Ring`). The dry runs and padding use its values.
        factory: In place of `model`: `factory(device)` builds it inside the batcher.
        device: `"auto"` (CUDA if there is one), a device, or a list with one batcher each.
        clients: How many clients can be attached at once.
        rows: If set, each request and reply has a leading axis of 0 to this many rows.
        name: For `Channel.attach`. The default is a random one.
        max_batch: The most rows in a batch. The default fits a byte budget.
        max_wait: The longest that a batch waits for more rows. By default it is tuned.
        state: One row's initial recurrent state. The call becomes
            `output, state = model(obs, state=state)`, batch-first.
        params: One row's default parameters. The call gains `params=`, batch-first.
        in_process: Run the batcher as a thread of this process, in its CUDA context.
        cuda_graphs: Pad each batch to a power of two and replay a captured graph. A graph freezes
            the model's Python logic. On the CPU this only pads.
        seed: Seeds torch, NumPy and `random` in the batcher, plus its index in `device`.
            With `in_process=True` those generators are this process's own.
        threads: The batcher's torch threads.
        eval: Put a module in eval mode, or else in training mode.

    Raises:
        RemoteError: The model could not be built, or failed its dry runs.
    """
    if (model is None) == (factory is None):
        raise TypeError("serve() takes either a model or factory=")
    source = factory if model is None else model
    if not callable(source):
        which = "factory" if model is None else "model"
        raise TypeError(f"{which} must be callable, got {type(source).__name__}")
    lanes, most_rows = _checks.seats(clients, rows)
    if name is not None:
        _checks.segment_name(name)
    _require_torch()
    from torch.nn import Module

    from ..backends._devices import check_devices
    from ._launch import WorkerGroup

    devices = check_devices(device)
    if seed is not None:
        seed = _checks.count("seed", seed, 2**63 - 1, least=0)
    is_module = isinstance(model, Module)
    config = WorkerConfig(
        index=0,
        device="",
        source="factory" if factory is not None else "module" if is_module else "function",
        request=_read("example", example),
        state=None if state is None else _read("state", state),
        params=None if params is None else _read("params", params),
        positions=-(-lanes // len(devices)) * max(most_rows, 1),
        max_batch=_checks.max_batch(max_batch, most_rows),
        max_wait=_checks.seconds("max_wait", max_wait),
        cuda_graphs=bool(cuda_graphs),
        seed=seed,
        build_seed=secrets.randbits(63) if seed is None and len(devices) > 1 else seed,
        threads=_checks.count("threads", threads, 1024),
        eval=bool(eval),
    )
    workers, segment = WorkerGroup(), None
    try:
        configs = [config._replace(index=i, device=each) for i, each in enumerate(devices)]
        workers.start(source, configs, in_process)
        segment = _open_channel(workers, config, name, lanes, most_rows)
        workers.invite(
            ChannelAddress(segment.name, segment.info.id, model is None and len(configs) > 1)
        )
    except BaseException:
        if segment:
            segment.release()
        workers.stop(grace=0)
        raise
    segment.on_release.append(workers.stop)
    server = Server._on(segment)
    server._is_creator = True
    return server


def _require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError("serve() needs torch: pip install torch", name="torch") from None


def _read(argument: str, value: Any) -> Example:
    from ..backends._tensors import check_dtypes

    spec, values = read_example(argument, value)
    check_dtypes(argument, spec)
    return Example(spec, [array.copy() for array in values])


def _open_channel(
    workers: "WorkerGroup", config: WorkerConfig, name: str | None, clients: int, rows: int
) -> Segment:
    from ..backends._weights import store_bytes, write_manifest

    surveys: list[ModelSignature] = workers.surveys()
    survey = surveys[0]
    if any(other != survey for other in surveys):
        raise RemoteError(
            "the model's reply or weights differ in layout from one device to another"
        )
    specs = [
        config.request.spec,
        survey.reply,
        *(e and e.spec for e in (config.state, config.params)),
    ]
    segment = create_channel(
        name, specs, clients, rows, readers=len(surveys), store_bytes=store_bytes(survey.weights)
    )
    try:
        write_manifest(segment, survey.weights)
    except BaseException:
        segment.release()
        raise
    return segment
