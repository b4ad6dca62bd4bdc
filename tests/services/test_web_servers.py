"""gunicorn and uvicorn on loopback, under steady load, while their model is replaced or fails.

One model has all the kinds of web server before it at once, so that they share its start-ups.
"""

import collections
import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from support import PATIENCE, ROOT, files_in_dev_shm, run, unique_name, wait_until

for package in "gevent", "gunicorn", "uvicorn":
    pytest.importorskip(package)

HERE = Path(__file__).parent
GUNICORN = "gunicorn web_app:wsgi --bind fd://{fd} --workers 2 --no-control-socket"
WEB_SERVERS = {
    "sync": GUNICORN,
    "sync, preloaded": f"{GUNICORN} --preload",
    "threads, preloaded": f"{GUNICORN} --threads 3 --preload",
    "gevent": f"{GUNICORN} --worker-class gevent",
    "gevent, preloaded": f"{GUNICORN} --worker-class gevent --preload",
    "uvicorn": "uvicorn web_app:asgi --fd {fd} --workers 2 --lifespan off",
}
CALLERS = 3  # for each web server, and more than its workers
PAUSE = 0.06  # between the requests of one caller. Together they keep the model busy.


class Exchange(NamedTuple):
    kind: str
    number: int
    body: dict

    def is_right(self):
        return self.body.get("double") == 2 * self.number


class Service:
    def __init__(self, stack, folder):
        self._stack, self._folder, self._name = stack, folder, unique_name()
        self._numbers = itertools.count(1)
        self._ports = {}
        self.models, self.web_servers, self.exchanges = [], [], []

    def _start(self, command, **options):
        paths = os.pathsep.join([str(HERE), str(ROOT / "tests"), *sys.path])
        environment = os.environ | {"SERVER_NAME": self._name, "PYTHONPATH": paths}
        process = self._stack.enter_context(
            subprocess.Popen(command, env=environment, cwd=self._folder, process_group=0, **options)
        )
        self._stack.callback(kill_group, process)
        return process

    def deploy(self, inside=()):
        arguments = HERE / "model_process.py", self._name, str(len(self.models)), "log"
        self.models += [self._start([*inside, sys.executable, *arguments], stdout=subprocess.PIPE)]
        assert self.models[-1].stdout.readline() == b"serving\n"

    def start_web_servers(self, kinds=WEB_SERVERS):
        for kind in kinds:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self._ports[kind] = listener.getsockname()[1]
                line = WEB_SERVERS[kind].format(fd=listener.fileno())
                command = [sys.executable, "-m", *line.split(), "--log-level", "warning"]
                self.web_servers += [self._start(command, pass_fds=[listener.fileno()])]

    def ask(self, kind, number):
        connection = http.client.HTTPConnection("127.0.0.1", self._ports[kind], timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request("GET", f"/{number}")
            return Exchange(kind, number, json.load(connection.getresponse()))

    @contextlib.contextmanager
    def under_load(self):
        def keep_asking(kind):
            while not stop.wait(PAUSE):
                self.exchanges.append(self.ask(kind, next(self._numbers)))

        stop, kinds = threading.Event(), list(self._ports) * CALLERS
        with ThreadPoolExecutor(len(kinds)) as pool:
            callers = [pool.submit(keep_asking, kind) for kind in kinds]
            try:
                self.await_replies()
                yield
                self.await_replies()
            finally:
                stop.set()
                for caller in callers:
                    caller.result()

    def await_replies(self):
        """Wait until each web server has passed on a new reply of the newest deployment."""
        seen, newest = len(self.exchanges), len(self.models) - 1

        def have_replied():
            new = self.exchanges[seen:]
            return {each.kind for each in new if each.body.get("deployment") == newest}

        wait_until(lambda: have_replied() == set(self._ports))

    def failures(self):
        return [each for each in self.exchanges if not each.is_right()]

    def workers(self):
        return {each.body["worker"] for each in self.exchanges}

    def batcher(self):
        (batcher,) = psutil.Process(self.models[-1].pid).children()
        return batcher

    def runs(self):
        """Return how often the model has run on each number."""
        return collections.Counter(map(int, (self._folder / "log").read_text().split()))

    def stop(self):
        """The model gets its signal as under systemd, with all of its processes."""
        for process in self.web_servers:
            process.terminate()
        assert {process.wait(PATIENCE) for process in self.web_servers} == {0}
        os.killpg(self.models[-1].pid, signal.SIGTERM)
        assert self.models[-1].wait(PATIENCE) == 0


def kill_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def service(tmp_path):
    before = files_in_dev_shm()
    with contextlib.ExitStack() as stack:
        yield Service(stack, tmp_path)
    assert files_in_dev_shm() == before


class Holdings(NamedTuple):
    descriptors: int
    mappings: int  # of segments
    threads: int
    memory: int


def holdings(pid):
    process = psutil.Process(pid)
    memory = process.memory_info()
    mappings = Path(f"/proc/{pid}/maps").read_text().count("/dev/shm/")
    return Holdings(process.num_fds(), mappings, process.num_threads(), memory.rss - memory.shared)


def holdings_at_rest(pids):
    time.sleep(0.3)  # for connections to close, and an event loop's helper thread to end
    return {pid: holdings(pid) for pid in pids}


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_twenty_redeployments_fail_no_request_and_leave_nothing_behind(service):
    def redeploy(times):
        for _ in range(times):
            service.deploy()
            service.await_replies()

    service.deploy()
    service.start_web_servers()
    with service.under_load():
        wait_until(lambda: len(service.workers()) == 2 * len(WEB_SERVERS))
        redeploy(4)
    early = holdings_at_rest(service.workers())
    with service.under_load():
        redeploy(16)
    late = holdings_at_rest(service.workers())

    assert not service.failures()
    runs = service.runs()
    assert {runs[each.number] for each in service.exchanges} == {1}
    assert {process.wait(PATIENCE) for process in service.models[:-1]} == {0}
    overlapping = {each.kind for each in service.exchanges if each.body["open_calls"] > 1}
    assert overlapping == {kind for kind in WEB_SERVERS if not kind.startswith("sync")}
    assert late.keys() == early.keys()
    for pid, then in early.items():
        assert late[pid].descriptors <= then.descriptors
        assert late[pid].mappings <= then.mappings
        assert late[pid].threads <= then.threads
        assert late[pid].memory < then.memory + (1 << 20)
    service.stop()


def test_a_killed_batcher_fails_no_request_and_a_hung_one_only_the_request_at_fault(service):
    service.deploy()
    service.start_web_servers()
    with service.under_load():
        for _ in range(3):
            killed = service.batcher()
            killed.kill()
            killed.wait(PATIENCE)
            for kind in WEB_SERVERS:
                assert service.ask(kind, 0).is_right()
        at_fault = service.ask("uvicorn", -1)
    assert at_fault.body["error"].startswith("RemoteError")
    assert not service.failures()
    service.stop()


def test_requests_wait_while_the_model_is_stopped_and_started_again(service):
    service.deploy()
    service.start_web_servers(["gevent", "uvicorn"])
    with service.under_load():
        os.killpg(service.models[0].pid, signal.SIGTERM)
        assert service.models[0].wait(PATIENCE) == 0
        service.deploy()
    assert not service.failures()
    service.stop()


def test_deployments_need_share_only_dev_shm_as_containers_do(service):
    """Each is process 1 of its own namespace."""
    apart = ["unshare", "--pid", "--ipc", "--net", "--mount-proc", "--kill-child"]
    try:
        run([*apart, "true"])
    except (AssertionError, FileNotFoundError):
        pytest.skip("unshare may not make namespaces here")
    service.deploy(inside=apart)
    service.start_web_servers(["sync"])
    with service.under_load():
        service.deploy(inside=apart)
        assert service.models[0].wait(PATIENCE) == 0
        service.await_replies()
        service.deploy()
        assert service.models[1].wait(PATIENCE) == 0
    assert not service.failures()
    service.stop()
