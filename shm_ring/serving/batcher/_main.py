"""The batcher process's entry point."""

import os
from typing import Any

from ..._process import linux
from ..._process.child import Link
from ..backends._protocol import Backend
from ._worker import work


def main(link: Link, model_fd: int, memfd: int) -> None:
    def load(backend: Backend) -> Any:
        # Opened anew, because the other batchers share the inherited descriptor's offset.
        with open(linux.descriptor_path(model_fd), "rb") as file:
            os.close(model_fd)
            return backend.unpickle(file)

    work(link, link.recv(), load, memfd)
