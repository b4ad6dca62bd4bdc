"""The threads that `serve` chooses, beside each fixed number. These cases run on the CPU."""

import dataclasses
from functools import partial

from shm_ring._process.linux import usable_cores

from . import serving
from .isolate import isolated
from .results import Result, Settings, Skipped, missing

CASES = {
    "threads-resnet": "threads=, for 4 callers of ResNet-50",
    "threads-small": "threads=, for 16 actors: CartPole, 64-wide MLP",
}
EXTRA = tuple(CASES)


def _choices() -> dict[str, int | None]:
    """Return the default, the powers of two, and the number of cores."""
    cores = usable_cores()
    fixed = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    return {f"shm_ring, threads={threads}": threads for threads in (None, *fixed)}


def steps(name: str, settings: Settings) -> int:
    return 1 if name == "threads-resnet" else len(_choices()) + settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    return (_run_resnet if name == "threads-resnet" else _run_small)(name, settings)


def _run_small(name: str, settings: Settings) -> list[Result]:
    entries = [
        serving.Entry(contender, "ours", options={"threads": threads})
        for contender, threads in _choices().items()
    ]
    on_the_cpu = dataclasses.replace(settings, device="cpu", start_method="fork")
    return serving.run_case(name, serving.Case(CASES[name], "small", entries), on_the_cpu)


def _run_resnet(name: str, settings: Settings) -> list[Result]:
    def trial() -> list[list[float]]:
        from .resnet import measure

        return measure(list(choices.values()), settings.repeats, settings.seconds)

    choices, new = _choices(), partial(Result, name, CASES[name], "images/s")
    settings.step(CASES[name])
    try:
        if reason := missing(["torch", "transformers"]):
            raise Skipped(reason)
        rates = isolated(trial, patience=300 + 60 * settings.repeats)
    except Skipped as error:
        return [new(contender, skipped=str(error)) for contender in choices]
    return [
        new(contender, samples=[{"value": rate} for rate in own])
        for contender, own in zip(choices, rates, strict=True)
    ]
