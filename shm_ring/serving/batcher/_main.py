"""The batcher process's entry point. `_launch` starts it."""

import contextlib
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ..._transport import segment as _segment


def main() -> NoReturn:
    owner, connection_fd, model_fd = map(int, sys.argv[1:4])
    del sys.argv[1:]
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()

    import torch

    from ._worker import work

    def load(device: torch.device) -> Any:
        def place(storage: Any, tag: str) -> Any:
            # A module is moved later, but that reaches neither the tensors that a function closes
            # over nor a plain attribute that was on a GPU.
            where = str(device) if config.source == "function" or tag != "cpu" else "cpu"
            return torch.serialization.default_restore_location(storage, where)  # type: ignore[no-untyped-call]

        # Opened anew, because the other batchers share the inherited descriptor's offset.
        with open(f"/proc/self/fd/{model_fd}", "rb") as file:
            os.close(model_fd)
            return torch.load(file, map_location=place, weights_only=False)

    os.set_inheritable(connection_fd, False)
    connection = Connection(connection_fd)
    try:
        config, precision = connection.recv()
        torch.set_float32_matmul_precision(precision)
        work(connection, config, load, keep=_channels.append)
    except BaseException as error:
        if not isinstance(error, EOFError):
            sys.excepthook(type(error), error, error.__traceback__)
        _leave(1)
    _leave(0)


_channels: list[_segment.Segment] = []


def _end_with(owner: int) -> None:
    """End this process when the owner has gone, even if the model hangs.

    PR_SET_PDEATHSIG would fire when the owner's launching thread ends, and forked actors would keep
    a pipe open.
    """
    while os.getppid() == owner:
        time.sleep(0.1)
    _leave(1, flush=False)


def _leave(status: int, flush: bool = True) -> NoReturn:
    """Exit without torch's slow teardown, and remove the segment of an owner that was killed."""
    for segment in _channels:
        segment.core.unlink_if_orphaned()
    for stream in (sys.stdout, sys.stderr) if flush else ():
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
