"""The examples that only a call can have: several arguments, and fields of varying length."""

from typing import Any

from .. import _checks, _core


class Args:
    """The example of a call with several arguments, and on a `Channel` its `batch.inputs`.

    >>> from shm_ring import Channel
    >>> with Channel(Args(0, scale=1.0), 0.0) as channel:
    ...     pending = channel.client().submit(3, scale=0.5)
    ...     batch = next(channel.batcher())
    ...     batch.reply(batch.inputs.args[0] * batch.inputs.kwargs["scale"])
    ...     float(pending.result())
    1.5

    The client passes the same positions and keywords. The keyword `timeout` is the client's own.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"Args({', '.join([*map(repr, self.args), *named])})"


class Ragged:
    """The example of a field with a leading axis of 0 to `max` items.

    >>> from shm_ring import Channel
    >>> with Channel(Ragged(0, max=8, pad=-1), 0) as channel:
    ...     pendings = [channel.client().submit(tokens) for tokens in ([1, 2, 3], [4])]
    ...     next(channel.batcher()).inputs.tolist()
    [[1, 2, 3], [4, -1, -1]]

    Args:
        item: One item, as a scalar or an array. All such fields of a request have one length. Or
            `str` or `bytes`, for a text of up to `max` bytes, which a batch holds as a list.
        max: The most items.
        pad: What fills each row of a batch up to the longest.
    """

    def __init__(self, item: Any, *, max: int, pad: Any = 0) -> None:
        self.item = item
        self.max = _checks.count("max", max, _core.MAX_LENGTH)
        self.pad = pad

    def __repr__(self) -> str:
        item = self.item.__name__ if isinstance(self.item, type) else repr(self.item)
        return f"Ragged({item}, max={self.max}, pad={self.pad!r})"
