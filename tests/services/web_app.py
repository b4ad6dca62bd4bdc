"""The web workers of the tests: `GET /7` asks the served model about 7.

The server's name is in the environment. A reply also tells which worker gave it, and how many calls
that worker had open.
"""

import contextlib
import json
import os

import shm_ring

from support import PATIENCE

model = shm_ring.connect(os.environ["SERVER_NAME"], timeout=PATIENCE)
model(0)  # with --preload, the workers are forked from a process that has a seat
open_calls = set()


@contextlib.contextmanager
def answering(number):
    body = {"worker": os.getpid(), "open_calls": len(open_calls) + 1}
    open_calls.add(number)
    try:
        yield body
    except shm_ring.Error as error:
        body["error"] = f"{type(error).__name__}: {error}"
    finally:
        open_calls.discard(number)


def wsgi(environ, start_response):
    number = int(environ["PATH_INFO"].removeprefix("/"))
    with answering(number) as body:
        body["double"], body["deployment"] = model(number, timeout=PATIENCE).tolist()
    start_response("500 Internal Server Error" if "error" in body else "200 OK", [])
    return [json.dumps(body).encode()]


async def asgi(scope, receive, send):
    number = int(scope["path"].removeprefix("/"))
    with answering(number) as body:
        body["double"], body["deployment"] = (await model.acall(number, timeout=PATIENCE)).tolist()
    await send({"type": "http.response.start", "status": 500 if "error" in body else 200})
    await send({"type": "http.response.body", "body": json.dumps(body).encode()})
