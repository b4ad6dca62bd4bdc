"""`serve`: checks its arguments, starts the batchers, and makes the channel between them."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ... import _checks
from ..._errors import SpecError
from ..._process import linux
from ..._records.example import Example, read_example
from ..._records.spec import OBJECT_REQUEST
from .._config import Method, WorkerConfig
from .._objects import is_module
from ..backends import _open
from ..backends._protocol import Library
from ._server import Server
from ._start import ChannelShape, DiedInCheck, start_server

if TYPE_CHECKING:
    import torch


def serve(
    model: Any = None,
    *,
    example: Any = None,
    returns: type[object] | None = None,
    methods: Mapping[str, Any] | None = None,
    factory: Callable[[Any], Any] | None = None,
    backend: Literal["torch", "numpy"] = "torch",
    device: "str | torch.device | Sequence[str | torch.device]" = "auto",
    clients: int = 64,
    rows: int | None = None,
    name: str | None = None,
    replace: bool = False,
    max_batch: int | None = None,
    max_wait: float | None = None,
    batch_sizes: Iterable[int] | None = None,
    batch_timeout: float | None = None,
    state: Any = None,
    params: Any = None,
    in_process: bool = False,
    restart: bool = False,
    cuda_graphs: bool = False,
    seed: int | None = None,
    threads: int | None = None,
    eval: bool = True,
    check_batching: bool = True,
) -> Server:
    """Run one copy of a model for many actors, and return once it can answer.

    >>> import numpy as np, torch
    >>> with serve(torch.nn.Linear(4, 2), example=np.zeros(4, np.float32)) as server:
    ...     policy = server.client()  # send this to an actor process
    ...     policy([0.1, 0.2, 0.3, 0.4]).shape
    (2,)

    Args:
        model: Whatever can be called on a batch: an `nn.Module`, a method of one, or a function.
            A batcher process gets a copy, with its tensors on `device`.
        example: One row of a request (see `Ring`), or `Args` of several. A field may be `Ragged`.
            The dry runs use its values. With `object`, the model takes a list of any objects and
            returns as many, and there is no dry run.
        returns: With `object`, the model returns a sequence with any object for each request.
        methods: More methods of the model to serve, each with its example; see `Client.methods`.
        factory: In place of `model`: `factory(device)` builds it inside the batcher.
        backend: With `"numpy"` the model takes NumPy arrays, and nothing imports torch.
        device: `"auto"` (CUDA if there is one), a device, or a list with one batcher each.
        clients: How many clients can be attached at once.
        rows: If set, each request and reply has a leading axis of 0 to this many rows.
        name: For `connect` and `Channel.attach`. The default is a random one.
        replace: Take `name` from the server that has it, once this one can answer. That server
            answers what it had, and closes.
        max_batch: The most rows in a batch. The default fits a byte budget.
        max_wait: The longest that a batch waits for more rows. By default it is tuned.
        batch_sizes: Pad each batch up to one of these, and run each once at start-up. This is for
            a model that is compiled for each size.
        batch_timeout: A batch that runs for longer counts as its batcher's death.
        state: One row's initial recurrent state. The call becomes
            `output, state = model(obs, state=state)`, batch-first.
        params: One row's default parameters. The call gains `params=`, batch-first.
        in_process: Run the batcher as a thread of this process, in its CUDA context.
        restart: Start a batcher again when it dies, while its callers wait.
        cuda_graphs: Pad each batch to a power of two and replay a captured graph. A graph freezes
            the model's Python logic. On the CPU this only pads.
        seed: Seeds torch, NumPy and `random` in the batcher, plus its index in `device`.
            With `in_process=True` those generators are this process's own.
        threads: The batcher's torch threads, or with NumPy its BLAS and OpenMP threads. By
            default they are chosen by timing its batches.
        eval: Put a module in eval mode, or else in training mode.
        check_batching: Test whether a reply depends on the other requests or on padding, and if
            it does, batch only what leaves it unchanged. `Server.stats` gives the outcome.

    Raises:
        RemoteError: The model could not be built, or failed its dry runs.
    """
    if (model is None) == (factory is None):
        raise TypeError("serve() takes either a model or factory=")
    source = factory if model is None else model
    if not callable(source) and (model is None or example is not None):
        which = "factory" if model is None else "model"
        raise TypeError(f"{which} must be callable, got {type(source).__name__}")
    lanes, most_rows = _checks.seats(clients, rows)
    if name is not None:
        _checks.segment_name(name)
    elif replace:
        raise TypeError("replace=True needs name=")
    library = _open.library(backend)
    devices = library.check_devices(device)
    library.check_model(model)
    if seed is not None:
        seed = _checks.count("seed", seed, 2**63 - 1, least=0)
    sizes = _read_batch_sizes(batch_sizes, most_rows)
    cores_each = max(linux.usable_cores() // len(devices), 1)
    must_agree = len(devices) > 1 or bool(restart)
    config = WorkerConfig(
        backend=backend,
        device="",
        source="factory" if model is None else "module" if is_module(model) else "function",
        methods=_read_methods(library, example, methods, returns),
        state=None if state is None else _read(library, "state", state),
        params=None if params is None else _read(library, "params", params),
        positions=-(-lanes // len(devices)) * max(most_rows, 1),
        max_batch=_checks.max_batch(max_batch, most_rows) or max(sizes, default=None),
        batch_sizes=sizes,
        batch_timeout=_checks.seconds("batch_timeout", batch_timeout),
        max_wait=_checks.seconds("max_wait", max_wait),
        cuda_graphs=bool(cuda_graphs),
        seed=seed,
        build_seed=secrets.randbits(63) if seed is None and must_agree else seed,
        threads=1 if threads is None else _checks.count("threads", threads, 1024),
        most_threads=cores_each if threads is None and not in_process else 1,
        eval=bool(eval),
        in_process=bool(in_process),
        restart=bool(restart),
        check_batching=bool(check_batching),
        caller=threading.get_ident(),
        settings=library.settings(),
    )
    _check_combination(config)
    _check_objects(config, most_rows)
    configs = [config._replace(index=i, device=each) for i, each in enumerate(devices)]
    shape = ChannelShape(lanes, most_rows, name, replaces=bool(replace))
    with contextlib.ExitStack() as following:
        if model is not None:
            source = following.enter_context(library.follow(model, devices))
        try:
            server = start_server(source, library, configs, shape)
        except DiedInCheck:  # compiled code may crash or hang on values that no real request has
            configs = [each._replace(makes_up_probes=False) for each in configs]
            server = start_server(source, library, configs, shape)
        server._attached().on_release.append(following.pop_all().close)
    return server


def _read(library: Library, argument: str, value: Any, call: bool = False) -> Example:
    spec, values = read_example(argument, value, call=call)
    library.check_dtypes(argument, spec)
    return Example(
        spec, [each if isinstance(each, str | bytes) else each.copy() for each in values]
    )


def _read_methods(library: Library, example: Any, methods: Any, returns: Any) -> list[Method]:
    def read(number: int, name: str, argument: str, value: Any) -> Method:
        if value is object:
            return Method(number, name, Example(OBJECT_REQUEST, []), returns_objects=True)
        request = _read(library, argument, value, call=True)
        return Method(number, name, request, returns is object and not request.spec.takes_nothing)

    if returns is not None and returns is not object:
        raise TypeError(f"returns must be None or object, got {_checks.brief(returns)}")
    if not isinstance(methods, Mapping | None):
        raise TypeError(f"methods must map each name to an example, got {_checks.brief(methods)}")
    if example is None and not methods:
        raise TypeError("serve() needs example=, one row of a request, or methods=")
    found = [] if example is None else [read(0, "", "example", example)]
    for number, (name, value) in enumerate((methods or {}).items(), 1):
        _checks.method_name(name)
        found.append(read(number, name, f"methods[{name!r}]", value))
    return found


def _read_batch_sizes(given: Any, rows: int) -> tuple[int, ...]:
    if given is None:
        return ()
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise TypeError(f"batch_sizes must be a list of integers, got {_checks.brief(given)}")
    sizes = sorted({_checks.count("each of batch_sizes", size, 2**28) for size in given})
    if not sizes:
        raise ValueError("batch_sizes must have at least one size")
    if sizes[-1] < rows:
        raise ValueError(
            f"the largest of batch_sizes, {sizes[-1]}, is less than rows={rows}: "
            "a request is never split"
        )
    return tuple(sizes)


def _check_batch_options(config: WorkerConfig) -> None:
    if config.batch_timeout == 0:
        raise ValueError("batch_timeout must be None, or more than 0 seconds")
    if config.batch_timeout and config.in_process:
        raise ValueError(
            "batch_timeout= needs a batcher process to end, so it cannot have in_process=True"
        )
    if config.batch_sizes and config.cuda_graphs:
        raise ValueError("cuda_graphs=True pads to powers of two, so it cannot have batch_sizes=")
    if config.batch_sizes and (config.max_batch or 0) > config.batch_sizes[-1]:
        raise ValueError(
            f"max_batch={config.max_batch} is more than the largest of batch_sizes, "
            f"{config.batch_sizes[-1]}"
        )


def _check_objects(config: WorkerConfig, rows: int) -> None:
    if not any(method.returns_objects for method in config.methods):
        return
    first = config.methods[0]
    if rows:
        raise ValueError("objects have no rows=: make a call for each, or send a list as one")
    if config.cuda_graphs:
        raise ValueError("cuda_graphs=True cannot serve objects: a graph runs no Python")
    if config.state and first.returns_objects:
        raise ValueError("state= needs a typed example and a typed reply, not object")
    if config.params and first.request.spec.is_object:
        raise ValueError("params= needs a typed example: put them into each object instead")
    if config.batch_sizes and any(method.request.spec.is_object for method in config.methods):
        raise ValueError("batch_sizes= needs a typed example, on which to run each size")


def _check_combination(config: WorkerConfig) -> None:
    _check_batch_options(config)
    if config.restart and config.in_process:
        raise ValueError("restart=True needs a batcher process, so it cannot have in_process=True")
    if config.cuda_graphs and config.backend != "torch":
        raise ValueError(f"cuda_graphs=True needs backend='torch', got {config.backend!r}")
    fields = [field for method in config.methods for field in method.request.spec.fields]
    if config.cuda_graphs and any(field.is_text for field in fields):
        raise ValueError(
            "cuda_graphs=True cannot serve text: a graph never runs the model's Python"
        )
    first = config.methods[0]
    for argument, given in ("state", config.state), ("params", config.params):
        if given and first.number:
            raise TypeError(f"{argument}= belongs to the plain call, so it needs example=")
        if given and first.request.spec.takes_nothing:
            raise TypeError(f"{argument}= needs an example with at least one argument")
        if given and argument in first.request.spec.keywords:
            raise SpecError(f"example: the keyword {argument!r} is taken by {argument}=")
