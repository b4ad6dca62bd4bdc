"""A text-embedding web service: one model process, and any number of web workers.

    python examples/embedding_service.py                            # the model
    uvicorn embedding_service:app --app-dir examples --workers 4    # the web workers
    curl localhost:8000/embed --json '{"text": "Shared memory is quick."}'
    curl localhost:8000/metrics

To deploy a new model, run the first command again. The new process takes over once it can answer,
the old one ends, and no request fails. docs/services.md explains each part.
"""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

import shm_ring

NAME = os.environ.get("EMBEDDING_NAME", "embedding")
# The seconds that a request may take. To outlast a crash, they must cover loading the model.
TIMEOUT = float(os.environ.get("EMBEDDING_TIMEOUT", "30"))


# The model's process.


def load(name: str, device: Any) -> Callable[[list[str]], Any]:
    """This runs in the batcher, so the web workers never import transformers or torch."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    encoder.to(device)

    def encode(texts: list[str]) -> Any:
        tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        total = (encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return total / total.norm(dim=1, keepdim=True)

    return encode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    server = shm_ring.serve(
        factory=functools.partial(load, args.model),
        example=shm_ring.Ragged(str, max=4096),
        device=args.device,
        name=NAME,
        replace=True,
        restart=True,
        max_batch=32,
        batch_timeout=20,
    )
    print(f"serving {NAME!r} from process {server.pids[0]}", flush=True)
    server.wait()


# The web workers.

app = FastAPI()


@functools.cache
def model() -> shm_ring.Client:
    """One client for all of this worker's requests. It raises until the first model is up."""
    return shm_ring.connect(NAME)


@app.post("/embed")
async def embed(text: Annotated[str, Body(embed=True)]) -> list[float]:
    try:
        return (await model().acall(text, timeout=TIMEOUT)).tolist()
    except shm_ring.SpecError as error:  # the text is too long
        raise HTTPException(422, str(error)) from None
    except (shm_ring.Timeout, shm_ring.PeerDied, shm_ring.SegmentError):
        raise HTTPException(503, "the model is busy or down", {"Retry-After": "1"}) from None


COUNTERS = {
    "requests": "Requests that reached the model.",
    "batches": "Batches that the model has run.",
    "errors": "Requests on which the model failed.",
    "restarts": "Batchers that died and were started again.",
}


class ModelCollector:
    """The counts lie in shared memory, so whichever worker is asked reports for all of them."""

    def collect(self) -> Iterator[Metric]:
        try:
            with shm_ring.Channel.attach(NAME) as channel:
                stats = channel.stats()
        except shm_ring.SegmentError:
            stats = None
        yield GaugeMetricFamily("model_up", "Whether a server has the name.", stats is not None)
        if stats:
            for key, meaning in COUNTERS.items():
                yield CounterMetricFamily(f"model_{key}", meaning, stats[key])
            for key in "latency_p50", "latency_p99":
                yield GaugeMetricFamily(f"model_{key}_seconds", "Since its start.", stats[key])


registry = CollectorRegistry()
registry.register(ModelCollector())


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


if __name__ == "__main__":
    main()
