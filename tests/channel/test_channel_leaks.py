"""The paths of many calls, Args and Ragged keep no memory or reference, on errors either."""

import asyncio

import numpy as np
import pytest

from shm_ring import Args, Channel, Ragged, RemoteError, SpecError, Timeout

from leaks import assert_no_leak
from support import alone

TOKENS, TEXT = np.arange(3), "text" * 2


@alone
def test_nothing_grows():
    async def call_twice(client):
        cancelled = asyncio.ensure_future(client.acall(TOKENS, text=TEXT))
        with pytest.raises(Timeout):
            await client.acall(TOKENS, text=TEXT, timeout=0)
        cancelled.cancel()

    def turn():
        with channel.client() as client:
            for error, kwargs in (TypeError, {"txet": TEXT}), (SpecError, {"text": TEXT * 9}):
                with pytest.raises(error):
                    client(TOKENS, **kwargs)
            pendings = [client.submit(TOKENS, text=TEXT) for _ in range(3)]
            next(batcher).fail(ValueError())
            with pytest.raises(RemoteError):
                pendings[0].result()
            asyncio.run(call_twice(client))
            pending, batch = client.submit(TOKENS, text=TEXT), next(batcher)
            batch.reply(batch.inputs.args[0])
            assert pending.result().tolist() == [0, 1, 2] and client.version == 0

    tokens = Ragged(0, max=4)
    with Channel(Args(tokens, text=Ragged(str, max=9)), tokens) as channel:
        batcher = channel.batcher(max_wait=0)
        assert_no_leak(turn, TOKENS, TEXT, batcher, channel._attached().core)
