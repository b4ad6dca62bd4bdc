"""What a stand-in costs: each call beside a client's, and the first call of a new shape."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import shm_ring

from .isolate import FORK, isolated
from .results import Result, Sample, Settings, missing
from .workloads import example

CASES = {
    "stand-in": ("a caller's own time for one call of the 64-wide MLP", "µs"),
    "first-call": ("the first call of a new shape, on the Nature CNN", "ms"),
}
EXTRA = tuple(CASES)
_CALLS = 2000


def steps(name: str, settings: Settings) -> int:
    return 1


def run(name: str, settings: Settings) -> list[Result]:
    title, unit = CASES[name]
    settings.step(title)
    trials = {"shm_ring share": _first_calls}
    if name == "stand-in":
        trials = {"shm_ring share": _stand_in_costs, "shm_ring, a client of serve": _client_costs}
    results = []
    for contender, trial in trials.items():
        result = Result(name, title, unit, contender, skipped=missing(["torch"]))
        if not result.skipped:
            values: Any = isolated(partial(trial, settings.repeats), patience=120)
            result.samples = [{"value": value} for value in values.values()]
        results.append(result)
    return results


def _in_actor(measure: Callable[[], Sample]) -> Sample:
    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: sender.send(measure()))
    process.start()
    sender.close()
    samples: Sample = receiver.recv()
    process.join()
    return samples


def _own_times(call: Callable[[], object], stats: Callable[[], Any], repeats: int) -> Sample:
    """A call's time, less the time that it spends in the batcher."""
    samples = {}
    call()
    for repeat in range(repeats):
        times = []
        for _ in range(_CALLS):
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
        samples[str(repeat)] = (statistics.median(times) - stats()["latency_p50"]) * 1e6
    return samples


def _stand_in_costs(repeats: int) -> Sample:
    import torch

    from .policies import Policy

    model = shm_ring.share(Policy("small"), device="cpu", threads=1)
    call = partial(model, torch.from_numpy(example("small")[None]))
    with torch.no_grad():
        return _in_actor(partial(_own_times, call, partial(shm_ring.stats, model), repeats))


def _client_costs(repeats: int) -> Sample:
    from .policies import Policy

    with shm_ring.serve(
        Policy("small"), example=example("small"), device="cpu", threads=1
    ) as server:
        call = partial(server.client(), example("small"))
        return _in_actor(partial(_own_times, call, server.stats, repeats))


def _first_calls(repeats: int) -> Sample:
    import torch

    from .policies import Policy

    def first_call(model: Any) -> Sample:
        began = time.perf_counter()
        with torch.no_grad():
            model(torch.from_numpy(example("atari")[None]))
        return {"value": (time.perf_counter() - began) * 1e3}

    torch.set_num_threads(1)
    models = [shm_ring.share(Policy("atari"), device="cpu") for _ in range(repeats)]
    return {str(i): _in_actor(partial(first_call, each))["value"] for i, each in enumerate(models)}
