"""LitServe, with the ZeroMQ queue that it advises above 100 requests a second."""

from typing import Any

import litserve

from shm_ring._process.linux import usable_cores

from . import HOST, PATH, Site, model


class Embedding(litserve.LitAPI):  # type: ignore[misc]
    def __init__(self, site: Site) -> None:
        super().__init__(site.max_batch, batch_timeout=site.max_wait_ms / 1000, api_path=PATH)
        self._site = site

    def setup(self, device: str) -> None:
        self._embed = model.load(threads=usable_cores() // self._site.copies)

    def decode_request(self, request: dict[str, str]) -> str:
        return request["text"]

    def predict(self, texts: str | list[str]) -> Any:
        """It gets a list only if batching is on."""
        if isinstance(texts, str):
            return self._embed([texts])[0].tolist()
        return self._embed(texts).tolist()


def run(site: Site) -> None:
    server = litserve.LitServer(
        Embedding(site),
        accelerator="cpu",
        workers_per_device=site.copies,
        timeout=60,
        fast_queue=True,
    )
    server.run(HOST, site.port, log_level="warning", generate_client_file=False)
