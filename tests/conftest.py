"""What holds for every test: a time limit, seeded examples, and nothing left behind.

`make gpu` runs where pytest has no plugins, so nothing here needs more than pytest itself.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import mmap
import multiprocessing
import os
import re
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

import isolation
from support import START_METHODS, segments

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=40,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.hasplugin("timeout"):
        parser.addini("timeout", "the seconds after which a test ends the run")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return len(os.sched_getaffinity(0)) if isolation.is_allowed() else 0


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "frees_memory: skipped where the kernel cannot free a part")
    if not config.pluginmanager.hasplugin("timeout"):
        config.addinivalue_line("markers", "timeout: a longer limit than the default")
    if isolation.is_allowed():
        isolation.own_dev_shm()
    elif not hasattr(config, "workerinput"):
        isolation.wait_for_turn()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """`-m cuda` passes over a file that needs a package which is not there."""
    report = yield
    absent = re.search(r"No module named '(?!shm_ring(?!\.bench))[\w.]+'", str(report.longrepr))
    if report.failed and absent and collector.config.option.markexpr == "cuda":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, absent[0])
    return report


def pytest_collection_modifyitems(config, items):
    """`make gpu` may run out of time, so it starts with the tests that tell the most."""
    if config.option.markexpr == "cuda":
        first = "test_serve_pong", "test_serve_cuda", "test_serve_graph_memory"
        ranks = {name: rank for rank, name in enumerate(first)}
        items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.option.markexpr == "cuda" and reporter and not reporter.stats.get("passed"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED


@functools.cache
def _has_gpu():
    return bool(find_spec("torch") and importlib.import_module("torch").cuda.device_count())


def _is_simulated(item):
    if item.get_closest_marker("simulator"):
        return True
    return item.get_closest_marker("cuda") and not (item.get_closest_marker("driver") or _has_gpu())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Without a GPU, the `cuda` tests and their fixtures run on the simulator."""
    if not (_is_simulated(item) and find_spec("torch")):
        return (yield)
    import simulator

    with simulator.simulated():
        return (yield)


@functools.cache
def _can_free_shared_pages():
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        try:
            page.madvise(mmap.MADV_REMOVE)
        except OSError:
            return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("frees_memory") and not _can_free_shared_pages():
        pytest.skip("this kernel cannot free a part of shared memory, as gVisor cannot")
    if item.get_closest_marker("driver") and not _has_gpu():
        pytest.skip("it needs CUDA's driver, which is not simulated")
    if _is_simulated(item):
        pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def machine(request):
    """The simulated machine, if the test runs on it. A race there fails the test."""
    simulated = sys.modules["simulator"].current() if _is_simulated(request.node) else None
    yield simulated
    if simulated:
        simulated.running.set()
        assert not (races := simulated.races()), races


@pytest.fixture(autouse=True)
def time_limit_without_the_plugin(pytestconfig, request):
    if pytestconfig.pluginmanager.hasplugin("timeout"):
        yield
        return
    own = request.node.get_closest_marker("timeout")
    seconds = own.args[0] if own else float(pytestconfig.getini("timeout"))
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def _descendants():
    """Return the running ones, without multiprocessing's own long-lived helpers."""
    children = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                children.setdefault(int(parent), []).append(int(folder.name))
    found = list(children.get(os.getpid(), ()))
    helpers = set(filter(_is_helper, found))
    for pid in found:
        found += children.get(pid, ())
    return set(found) - helpers


def _is_helper(pid):
    with contextlib.suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        return b"resource_tracker import" in command or b"forkserver import" in command


@pytest.fixture(autouse=True)
def nothing_left_behind():
    segments_before, processes_before = segments(), _descendants()
    yield
    if segments() - segments_before:
        gc.collect()
    deadline = time.monotonic() + 5
    while (running := _descendants() - processes_before) and time.monotonic() < deadline:
        time.sleep(0.01)
    for pid in running:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not running, "the test left processes running"
    assert not segments() - segments_before, "the test left segments in /dev/shm"


@pytest.fixture(autouse=True)
def no_collection_callbacks():
    """Hypothesis leaves one behind, which swallows the interrupt of a test that it runs in."""
    gc.callbacks.clear()


@pytest.fixture(params=START_METHODS)
def context(request):
    """Each of multiprocessing's start methods."""
    return multiprocessing.get_context(request.param)
