"""Sentence embeddings for 32 threads: all-MiniLM-L6-v2 on 5 to 200 tokens, mostly few."""

import contextlib
import importlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import shm_ring

from .payloads import WrongPayload
from .results import Sample, missing

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CALLERS = 32
LONGEST = 200

Embed = Callable[[Any], Any]


class Encoder(torch.nn.Module):
    """The mean of the tokens' vectors. Token 0 is padding."""

    def __init__(self) -> None:
        super().__init__()
        import transformers

        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.bert = transformers.AutoModel.from_pretrained(MODEL).eval()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = ids != 0
        vectors: torch.Tensor = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _sentences(count: int) -> list[Any]:
    """Random tokens, which cost what real ones do. The median length is 18."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(18), 0.9, count), 5, LONGEST).astype(int)
    return [random.integers(1000, 30000, length) for length in lengths]


def _padded(ids: Any, length: int) -> Any:
    return np.pad(ids, (0, length - len(ids)))


def _contenders(model: Encoder, threads: int, stack: contextlib.ExitStack) -> dict[str, Embed]:
    def embed_all(batch: list[Any]) -> list[Any]:
        longest = max(map(len, batch))
        with torch.no_grad():
            return list(model(torch.tensor(np.stack([_padded(s, longest) for s in batch]))).numpy())

    def embed_many(batch: list[Any]) -> list[Any]:
        torch.set_num_threads(threads)
        return embed_all(batch)

    def embed_alone(ids: Any) -> Any:
        with cores:
            torch.set_num_threads(1)
            return embed_all([ids])[0]

    def served(example: Any) -> shm_ring.Client:
        server = shm_ring.serve(model, example=example, device="cpu", threads=threads)
        return stack.enter_context(server).client()

    cores, fixed = threading.Semaphore(threads), served(np.ones(LONGEST, np.int64))
    contenders: dict[str, Embed] = {
        "shm_ring, Ragged": served(shm_ring.Ragged(np.int64(1), max=LONGEST)),
        "shm_ring, padded to max": lambda ids: fixed(_padded(ids, LONGEST)),
        "unbatched": embed_alone,
    }
    if not missing(["batched"]):
        processor = importlib.import_module("batched").dynamically(embed_many)
        stack.callback(processor.shutdown)
        contenders["batched"] = lambda ids: processor([ids])[0]
    return contenders


def measure(threads: int, repeats: int) -> Sample:
    """Return sentences a second, as "repeat contender". Each model may use `threads` cores."""
    sample = {}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(CALLERS) as pool:
        contenders = _contenders(Encoder(), threads, stack)
        sentences = _sentences(8 * CALLERS)
        expected = [contenders["unbatched"](ids) for ids in sentences[:CALLERS]]
        for repeat in range(-1, repeats):  # the first only warms up
            for name, embed in contenders.items():
                brief = repeat < 0 or "padded" in name  # whose cost is the same for any sentence
                some = sentences[:CALLERS] if brief else sentences
                began = time.perf_counter()
                vectors = list(pool.map(embed, some))
                sample[f"{repeat} {name}"] = len(some) / (time.perf_counter() - began)
                if not np.allclose(vectors[:CALLERS], expected, atol=1e-3):
                    raise WrongPayload
    return sample
