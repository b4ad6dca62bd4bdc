"""A text-embedding web service: several uvicorn workers, and one copy of the model for all.

    python examples/embedding_service.py --workers 4 --port 8000
    curl localhost:8000/embed --json '{"text": "Shared memory is quick."}'

The workers import no torch. Their requests are batched together, a bad one fails alone, and if the
batcher is killed they only wait for its successor.
"""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, HTTPException

from shm_ring import Channel, Client, Ragged, RemoteError, SpecError, serve

app = FastAPI()


@functools.cache
def model() -> Client:
    """One client for all of this worker's requests."""
    return Channel.attach(os.environ["EMBEDDING_SERVER"]).client()


@app.post("/embed")
async def embed(text: Annotated[str, Body(embed=True)]) -> list[float]:
    try:
        return (await model().acall(text)).tolist()
    except (SpecError, RemoteError) as error:
        raise HTTPException(422, str(error).splitlines()[0]) from None


def load(name: str, device: Any) -> Callable[[list[str]], Any]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    encoder.to(device)

    def encode(texts: list[str]) -> Any:
        if not all(text.strip() for text in texts):
            raise ValueError("the text is blank")
        tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        total = (encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return total / total.norm(dim=1, keepdim=True)

    return encode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    with serve(
        factory=functools.partial(load, args.model),
        example=Ragged(str, max=4096),
        device=args.device,
        restart=True,
    ) as server:
        print(f"the model is in process {server.pids[0]}", flush=True)
        os.environ["EMBEDDING_SERVER"] = server.name
        here = Path(__file__)
        uvicorn.run(
            f"{here.stem}:app",
            app_dir=str(here.parent),
            host="127.0.0.1",
            port=args.port,
            workers=args.workers,
            log_level="warning",
        )


if __name__ == "__main__":
    main()
