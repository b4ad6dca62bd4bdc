"""mosec, with one stage."""

import os
from typing import Any

import mosec

from shm_ring._process.linux import usable_cores

from . import HOST, PATH, Site, model


class Embedding(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._embed = model.load(threads=int(os.environ["OMP_NUM_THREADS"]))

    def forward(self, requests: dict[str, str] | list[dict[str, str]]) -> Any:
        """It gets a list only if batching is on."""
        if isinstance(requests, dict):
            return self._embed([requests["text"]])[0].tolist()
        return self._embed([request["text"] for request in requests]).tolist()


def run(site: Site) -> None:
    os.environ.update(
        MOSEC_ADDRESS=HOST,
        MOSEC_PORT=str(site.port),
        MOSEC_TIMEOUT="60000",
        MOSEC_LOG_LEVEL="warning",
    )
    server = mosec.Server()
    server.append_worker(
        Embedding,
        num=site.copies,
        max_batch_size=site.max_batch,
        max_wait_time=site.max_wait_ms,
        env=[{"OMP_NUM_THREADS": str(usable_cores() // site.copies)}] * site.copies,
        route=PATH,
    )
    server.run()
