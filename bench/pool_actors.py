"""The pool cases that need torch: unchanged actors, a tree search, and a DataLoader."""

import importlib
from functools import partial

from .isolate import isolated
from .results import Result, Settings, missing

CASES = {
    "pool-actors": ("256 unchanged CartPole actors", "steps/s"),
    "pool-search": ("an unchanged recursive tree search, on an MLP 1,024 wide", "calls/s"),
    "loader-small": ("a DataLoader of small samples", "samples/s"),
    "loader-images": ("a DataLoader of images", "samples/s"),
}
EXTRA = tuple(CASES)


def steps(name: str, settings: Settings) -> int:
    return settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    new = partial(Result, name, *CASES[name])
    if lacks := missing(["torch", "gymnasium"] if name == "pool-actors" else ["torch"]):
        return [new("shm_ring", skipped=lacks)]
    # Here, so that the trials, which are forks, need not each import torch.
    trials = importlib.import_module(".pool_trials", __package__).TRIALS[name]
    results = [new(contender) for contender in trials]
    for _ in range(settings.repeats):
        settings.step(CASES[name][0])
        for result, trial in zip(results, trials.values(), strict=True):
            result.record(partial(isolated, partial(trial, settings), 180))
    return results
