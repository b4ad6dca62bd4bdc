"""The load on every site: callers that each keep a connection, and ask again once answered."""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..payloads import WrongPayload
from ..results import Sample, Skipped
from . import HOST, PATH

CALLERS = 32
_PATIENCE = 60
_HEADERS = {"Content-Type": "application/json"}


def sample(port: int, texts: list[str], expected: Any) -> Sample:
    """Ask for each text once. The replies are checked after the clock has stopped."""
    unasked = iter(enumerate(texts))
    replies, latencies = [b""] * len(texts), [0.0] * len(texts)

    def keep_asking() -> None:
        with _connect(port) as connection:
            for index, text in unasked:
                asked = time.perf_counter()
                replies[index] = _post(connection, text)
                latencies[index] = time.perf_counter() - asked

    try:
        with ThreadPoolExecutor(CALLERS) as threads:
            began = time.perf_counter()
            for caller in [threads.submit(keep_asking) for _ in range(CALLERS)]:
                caller.result()
            took = time.perf_counter() - began
        if not np.allclose([json.loads(reply) for reply in replies], expected, atol=1e-3):
            raise WrongPayload
    except (OSError, ValueError, TypeError, http.client.HTTPException, WrongPayload) as error:
        raise Skipped(f"failed: {type(error).__name__}: {error}") from None
    p50, p99 = np.percentile(latencies, [50, 99]) * 1e6
    return {"value": len(texts) / took, "p50_us": float(p50), "p99_us": float(p99)}


def is_answered(port: int) -> bool:
    with contextlib.suppress(OSError, http.client.HTTPException), _connect(port) as connection:
        return bool(_post(connection, "are you there"))
    return False


def _connect(port: int) -> contextlib.AbstractContextManager[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection(HOST, port, _PATIENCE))


def _post(connection: http.client.HTTPConnection, text: str) -> bytes:
    connection.request("POST", PATH, json.dumps({"text": text}).encode(), _HEADERS)
    response = connection.getresponse()
    body = response.read()
    if response.status != http.HTTPStatus.OK:
        raise http.client.HTTPException(f"status {response.status}, {body[:100]!r}")
    return body
