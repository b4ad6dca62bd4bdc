"""The examples that call a served model as they would call the model."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from test_transport_examples import command, numbers, run_example

from support import PATIENCE, ROOT, wait_until

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def test_self_play_learns_to_beat_a_random_player():
    pytest.importorskip("torch")
    output, _ = run_example("self_play.py --rounds 2 --games 32 --simulations 20 --device cpu")
    wins, losses = numbers(output, "after: wins #%, loses #%")
    assert numbers(output, "before: wins #%")[0] < 60 and wins > 70 and losses < 20
    assert numbers(output, "# moves/s")[0] > 0


@pytest.fixture
def encode(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    try:
        yield pytest.importorskip("embedding_service").load(MODEL, "cpu")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {str(error).splitlines()[0]}")
    finally:
        sys.modules.pop("embedding_service", None)


@contextlib.contextmanager
def service():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = command(f"embedding_service.py --workers 2 --port {port} --device cpu")
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, process_group=0) as process:

        def is_listening():
            with (
                contextlib.suppress(ConnectionError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                return True

        try:
            (batcher,) = numbers(process.stdout.readline(), "in process #")
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}/embed", int(batcher)
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.timeout(300)
def test_the_service_answers_all_but_the_bad_requests_though_its_batcher_is_killed(encode):
    httpx = pytest.importorskip("httpx")
    texts = [f"Sentence {i} is about {'very ' * (i % 9)}fast queues, née rings." for i in range(60)]
    bad = {7: ("  ", "blank"), 40: ("x" * 5000, "4096")}

    async def ask_all(url, batcher):
        async with httpx.AsyncClient(timeout=200, trust_env=False) as http:
            posts = [http.post(url, json={"text": bad.get(i, [t])[0]}) for i, t in enumerate(texts)]
            first = await asyncio.gather(*posts[:20])
            os.kill(batcher, signal.SIGSTOP)  # so that it dies with requests open
            rest = asyncio.gather(*posts[20:])
            await asyncio.sleep(0.5)
            os.kill(batcher, signal.SIGKILL)
            return first + await rest

    with service() as (url, batcher):
        responses = asyncio.run(ask_all(url, batcher))
    for i, (text, response) in enumerate(zip(texts, responses, strict=True)):
        if i in bad:
            assert response.status_code == 422 and bad[i][1] in response.text.replace(",", "")
        else:
            np.testing.assert_allclose(response.json(), encode([text])[0].detach(), atol=1e-5)
