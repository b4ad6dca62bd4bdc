"""Sentence embeddings behind HTTP on loopback, beside other servers. The sites are in web/.

Each peer runs in two ways: with its dynamic batching, and with a copy of the model on each core.
On a CPU the second can be faster, as a batch is padded to its longest text.
"""

import contextlib
import socket
import time
from functools import partial
from typing import Any

import numpy as np

from shm_ring._process.linux import usable_cores

from . import machine
from .isolate import isolated
from .program import START_PATIENCE, Program
from .results import Result, Sample, Settings, Skipped, missing
from .web import HOST, Site, callers, model

CASES = {"http": (f"{callers.CALLERS} callers over HTTP: all-MiniLM-L6-v2", "requests/s")}
EXTRA = tuple(CASES)

_TEXTS_PER_SECOND = 128  # of a sample
_MOST_COPIES = 8
_WORDS = "the a of and in river city light music paper green small old runs finds makes"


def _contenders() -> dict[str, tuple[list[str], Site]]:
    """Return each with the modules that it needs."""
    contenders = {"shm_ring, FastAPI": (["fastapi", "uvicorn"], Site("ours"))}
    copies = min(usable_cores(), _MOST_COPIES)
    for peer, module in ("LitServe", "litserve"), ("mosec", "mosec"):
        batched = Site(f"{module}_site", max_batch=8, max_wait_ms=10)
        contenders[f"{peer}, batches of {batched.max_batch}"] = [module], batched
        contenders[f"{peer}, {copies} unbatched"] = [module], Site(batched.server, copies=copies)
    return contenders


def steps(name: str, settings: Settings) -> int:
    return 1 + settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    contenders, title = _contenders(), CASES[name][0]
    results = [
        Result(name, *CASES[name], contender, skipped=missing(["torch", "transformers", *needs]))
        for contender, (needs, _) in contenders.items()
    ]
    settings.step(f"{title}: starting")
    texts = _texts(max(round(_TEXTS_PER_SECOND * settings.seconds), callers.CALLERS))
    try:
        expected = isolated(partial(_embed_each_alone, texts), START_PATIENCE)
    except Skipped as reason:
        for result in results:
            result.skipped = result.skipped or str(reason)
        return results
    with contextlib.ExitStack() as stack:
        sites = [
            (result, _RunningSite(site, texts, expected, stack))
            for result, (_, site) in zip(results, contenders.values(), strict=True)
            if not result.skipped
        ]
        for result, site in sites:
            try:
                site.warm_up()
            except Skipped as reason:
                result.skipped = str(reason)
        for _ in range(settings.repeats):
            settings.step(title)
            for result, site in sites:
                result.record(site.sample)
    return results


def _texts(count: int) -> list[str]:
    """Each word is one token. As in sentences.py, there are 5 to 200, and the median is 18."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(18), 0.9, count), 5, 200).astype(int)
    return [" ".join(random.choice(_WORDS.split(), length - 2)) for length in lengths]


def _embed_each_alone(texts: list[str]) -> Any:
    embed = model.load(threads=1)
    return np.concatenate([embed([text]) for text in texts])


class _RunningSite:
    def __init__(
        self, site: Site, texts: list[str], expected: Any, stack: contextlib.ExitStack
    ) -> None:
        # This socket keeps the port from being given to another program, but lets the site bind it.
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        self._port = holder.getsockname()[1]
        self._texts, self._expected = texts, expected
        self._program = Program("web", site._replace(port=self._port), stack)

    def warm_up(self) -> None:
        """Wait until it answers, and then give it a sample that does not count."""
        deadline = time.monotonic() + START_PATIENCE
        with self._program.resumed():
            while not callers.is_answered(self._port):
                self._program.check()
                if time.monotonic() > deadline:
                    raise Skipped(f"hung: no answer in {START_PATIENCE} s")
                time.sleep(0.2)
            callers.sample(self._port, self._texts, self._expected)

    def sample(self) -> Sample:
        pids = machine.family(self._program.pid)
        before = machine.cpu_seconds(pids)
        with self._program.resumed():
            sample = callers.sample(self._port, self._texts, self._expected)
        cpu_us = (machine.cpu_seconds(pids) - before) / len(self._texts) * 1e6
        return {**sample, "cpu_us": cpu_us, "memory_mb": machine.memory_mb(pids)}
