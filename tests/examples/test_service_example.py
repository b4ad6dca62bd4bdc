"""examples/embedding_service.py, as its docstring runs it: a model process, and uvicorn."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from test_transport_examples import command, numbers

from support import PATIENCE, ROOT, unique_name

httpx = pytest.importorskip("httpx")
parser = pytest.importorskip("prometheus_client.parser")

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [f"Sentence {i} is about {'very ' * (i % 9)}fast queues, née rings." for i in range(40)]


@pytest.fixture
def expected(monkeypatch):
    """What the model gives on each text alone."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    try:
        encode = pytest.importorskip("embedding_service").load(MODEL, "cpu")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {str(error).splitlines()[0]}")
    finally:
        sys.modules.pop("embedding_service", None)
    return [encode([text])[0].detach().numpy() for text in TEXTS]


class Service:
    def __init__(self, stack):
        self._stack, self._name = stack, unique_name()

    def _start(self, line, timeout=200, **options):
        settings = {"EMBEDDING_NAME": self._name, "EMBEDDING_TIMEOUT": str(timeout)}
        process = subprocess.Popen(line, env=os.environ | settings, process_group=0, **options)
        self._stack.enter_context(process)
        self._stack.callback(kill_group, process)
        return process

    def deploy(self):
        """Return the model's process, and its batcher's id."""
        line = command("embedding_service.py --device cpu")
        process = self._start(line, stdout=subprocess.PIPE, text=True)
        return process, int(numbers(process.stdout.readline(), "from process #")[0])

    def start_uvicorn(self, workers, timeout):
        """Return its process and its address."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd, port = listener.fileno(), listener.getsockname()[1]
            line = f"-m uvicorn embedding_service:app --app-dir examples --workers {workers}"
            line += f" --fd {fd} --log-level warning"
            process = self._start([sys.executable, *line.split()], timeout, pass_fds=[fd], cwd=ROOT)
        return process, f"http://127.0.0.1:{port}"


def kill_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def service():
    with contextlib.ExitStack() as stack:
        yield Service(stack)


def post(url, text):
    return httpx.post(f"{url}/embed", json={"text": text}, timeout=200, trust_env=False)


async def embed_all(url, meanwhile=lambda: None):
    async with httpx.AsyncClient(timeout=200, trust_env=False) as http:
        posts = asyncio.gather(*(http.post(f"{url}/embed", json={"text": t}) for t in TEXTS))
        await asyncio.to_thread(meanwhile)
        return [response.raise_for_status().json() for response in await posts]


def metrics(url):
    text = httpx.get(f"{url}/metrics", timeout=PATIENCE, trust_env=False).text
    families = parser.text_string_to_metric_families(text)
    return {sample.name: sample.value for family in families for sample in family.samples}


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_embedding_service_from_its_start_to_its_models_death(service, expected):
    web, url = service.start_uvicorn(workers=2, timeout=200)
    hasty, hasty_url = service.start_uvicorn(workers=1, timeout=0.1)
    assert post(url, "too early").status_code == 503
    first, _ = service.deploy()
    np.testing.assert_allclose(asyncio.run(embed_all(url)), expected, atol=1e-5)
    too_long = post(url, "x" * 5000)
    assert too_long.status_code == 422 and "4096" in too_long.text.replace(",", "")
    found = metrics(url)
    assert (found["model_up"], found["model_requests_total"]) == (1, len(TEXTS))
    assert 0 < found["model_batches_total"] < len(TEXTS) and found["model_latency_p99_seconds"] > 0
    for worker in psutil.Process(web.pid).children():
        assert "libtorch" not in Path(f"/proc/{worker.pid}/maps").read_text()

    second, batcher = service.deploy()
    assert first.wait(PATIENCE) == 0
    os.kill(batcher, signal.SIGSTOP)  # so that it dies with requests open

    def refuse_one_and_kill():
        assert post(hasty_url, "too late").status_code == 503
        os.kill(batcher, signal.SIGKILL)

    np.testing.assert_allclose(
        asyncio.run(embed_all(url, refuse_one_and_kill)), expected, atol=1e-5
    )
    assert metrics(url)["model_restarts_total"] == 1

    kill_group(second)
    second.wait(PATIENCE)
    assert metrics(url) == {"model_up": 0}
    assert post(hasty_url, "nobody home").status_code == 503
    for process in web, hasty:
        process.terminate()
        assert process.wait(PATIENCE) in (0, -signal.SIGTERM)
