"""The end-to-end cases: real environments, a torch policy, and steps per second."""

import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .results import Result, Settings, Skipped, missing

if TYPE_CHECKING:
    from .running import Running

_NAMES = {
    "small": "CartPole, 64-wide MLP",
    "wide": "CartPole, 1,024-wide MLP",
    "atari": "Pong, CNN",
}
_WAITS = (0, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)


class Entry(NamedTuple):
    """A contender, and the job that it runs."""

    name: str
    server: str
    actors: int = 16
    rows: int | None = None
    options: dict[str, Any] = {}  # noqa: RUF012


def _one_process(workload: str, name: str, count: int) -> list[Entry]:
    """torch's default is a thread per core, which helps a large model and hurts a small one."""
    choices = {", 1 thread": 1} if workload == "small" else {", 1 thread": 1, "": None}
    return [
        Entry(name + note, "vector_env", 1, count, {"kind": name, "threads": threads})
        for note, threads in choices.items()
    ]


def _peers(workload: str) -> list[Entry]:
    return [
        Entry("shm_ring", "ours"),
        Entry("a model in each actor", "own_model"),
        Entry("a queue server", "queue_server"),
        *_one_process(workload, "shm_ring VectorEnv", 16),
        *_one_process(workload, "AsyncVectorEnv", 16),
        *_one_process(workload, "SyncVectorEnv", 16),
        Entry("TorchRL", "torchrl_server"),
    ]


class Case(NamedTuple):
    title: str
    workload: str
    entries: list[Entry]


CASES = {
    **{key: Case(f"16 actors: {name}", key, _peers(key)) for key, name in _NAMES.items()},
    **{
        f"share-{key}": Case(
            f"16 actors on a shared model: {name}",
            key,
            [Entry("shm_ring share", "shared"), Entry("share_memory()", "shared_memory")],
        )
        for key, name in _NAMES.items()
    },
    "rows": Case(
        f"128 environments: {_NAMES['small']}",
        "small",
        [
            Entry("shm_ring, 4 actors with rows=32", "ours", 4, 32),
            *_one_process("small", "SyncVectorEnv", 128),
            Entry("a model in each of 4 actors", "own_model", 4, 32),
        ],
    ),
    "actors": Case(
        f"more and more actors: {_NAMES['small']}",
        "small",
        [
            *(Entry(f"shm_ring, actors={count}", "ours", count) for count in (16, 1, 4, 64, 256)),
            *(Entry(f"no model, actors={count}", "no_model", count) for count in (16, 64, 256)),
        ],
    ),
    **{
        f"max-wait-{key}": Case(
            f"max_wait: {name}",
            key,
            [
                Entry(f"shm_ring, max_wait={wait}", "ours", options={"max_wait": wait})
                for wait in (None, *_WAITS)
            ],
        )
        for key, name in _NAMES.items()
    },
}
EXTRA = tuple(name for name in CASES if name not in ("small", "share-wide"))


def _entries(case: Case, settings: Settings) -> list[Entry]:
    entries = list(case.entries)
    if settings.device != "cpu":
        entries = [entry for entry in entries if entry.options.get("threads", 1)]
        first = entries[0]
        graphs = {**first.options, "cuda_graphs": True}
        entries.insert(1, first._replace(name=f"{first.name}, graphs", options=graphs))
    return entries


def steps(name: str, settings: Settings) -> int:
    return len(_entries(CASES[name], settings)) + settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    return run_case(name, CASES[name], settings)


def run_case(name: str, case: Case, settings: Settings) -> list[Result]:
    results = []
    jobs: list[tuple[Result, Running]] = []
    with contextlib.ExitStack() as stack:
        for entry in _entries(case, settings):
            settings.step(f"{case.title}: starting {entry.name}")
            size = entry.actors if name == "actors" else None
            results.append(result := Result(name, case.title, "steps/s", entry.name, size))
            try:
                jobs.append((result, _start(case, entry, settings, stack)))
            except Skipped as reason:
                result.skipped = str(reason)
        for _ in range(settings.repeats):
            settings.step(case.title)
            for result, job in jobs:
                result.record(partial(job.sample, settings.seconds))
    return results


def _start(case: Case, entry: Entry, settings: Settings, stack: contextlib.ExitStack) -> "Running":
    needs = ["torch", "gymnasium"]
    needs += ["ale_py"] * (case.workload == "atari") + ["torchrl"] * (entry.name == "TorchRL")
    if reason := missing(needs):
        raise Skipped(reason)
    from .job import Job
    from .running import Running

    # Where shm_ring meets only itself at one size, memory is not in question, and forking is quick.
    alike = settings.device == "cpu" and "max_wait" in entry.options
    where = settings.device, "fork" if alike else settings.start_method
    job = Job(entry.server, case.workload, entry.actors, entry.rows, *where, entry.options)
    return Running(job, stack)
