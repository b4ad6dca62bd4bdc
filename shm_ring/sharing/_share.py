"""`share`, `attach_model` and `stats`. They import torch only when they are called."""

from typing import TYPE_CHECKING, Any, TypeVar

from .._transport.stats import Stats

if TYPE_CHECKING:
    import torch

_M = TypeVar("_M", bound="torch.nn.Module")


class ModelStats(Stats):
    """What `stats` returns."""

    pids: list[int]  # the batchers'
    unserved: dict[str, str]  # each call that ran in an actor, with the reason


def share(
    module: _M,
    *,
    device: "str | torch.device" = "auto",
    name: str | None = None,
    cuda_graphs: bool = False,
    threads: int | None = None,
) -> _M:
    """Do what `module.share_memory()` does, and batch the calls that other processes make.

    >>> import torch
    >>> model = share(torch.nn.Linear(4, 2))  # was: torch.nn.Linear(4, 2).share_memory()

    In this process the module stays what it was, and you can train it. A process that gets it by
    `fork` or through multiprocessing has a stand-in, whose calls without gradients run on `device`
    together with the others' calls. A call that cannot be shown to give the same result there runs
    in its own process, and `stats(model)["unserved"]` says why.

    Batching can change the last digits of a result. A batched call draws its random numbers in the
    batcher, so sample outside the model where an actor's seed has to decide them.

    Args:
        module: It is returned. If it is on a GPU it stays there, and its weights are mirrored.
        device: Where the batches run. With `"auto"` that is a GPU if there is one. Without one, the
            actors also run their calls themselves while that is measured to be faster.
        name: A name by which `attach_model` finds it, from any process.
        cuda_graphs: Replay a captured graph for each batch.
        threads: The batcher's threads on the CPU. By default they are chosen by measuring.
    """
    from . import _owner

    _owner.share(module, device, name, bool(cuda_graphs), threads)
    return module


def attach_model(name: str, *, timeout: float | None = 0) -> Any:
    """Return a stand-in for the model that some process of this user shared under this name.

    It waits up to `timeout` for the name to appear.
    """
    from . import _names

    return _names.attach(name, timeout)


def stats(model: "torch.nn.Module") -> ModelStats:
    """Return what `Server.stats` does, for a shared model and all of its processes.

    `pids` has the batcher's process id, and `unserved` maps each call that ran in an actor, such as
    `"forward"` or `"encoder.act"`, to the reason.
    """
    from . import _marks

    link = _marks.link_of(model)
    if link is None:
        raise ValueError(f"stats() takes a model from share(), got a {type(model).__name__}")
    server = link.facts.server
    result: ModelStats = server.stats() | link.status.figures() | {"pids": server.pids}
    return result
