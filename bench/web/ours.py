"""shm_ring's `serve`, behind FastAPI in one uvicorn worker."""

import fastapi
import uvicorn

import shm_ring

from . import HOST, PATH, Site, model


def run(site: Site) -> None:
    app, text = fastapi.FastAPI(), shm_ring.Ragged(str, max=4096)

    @app.post(PATH)
    async def embed(request: dict[str, str]) -> list[float]:
        vector: list[float] = (await client.acall(request["text"], timeout=60)).tolist()
        return vector

    with shm_ring.serve(factory=lambda device: model.load(), example=text, device="cpu") as server:
        client = server.client()
        uvicorn.run(app, host=HOST, port=site.port, log_level="warning")
