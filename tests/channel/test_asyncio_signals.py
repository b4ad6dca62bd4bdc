"""A signal handler that raises inside a coroutine."""

import asyncio
import contextlib

import numpy as np
import pytest
from bare_server import Counting, answering, server_channel

from shm_ring import (
    Misuse,
    Ring,
)

from support import PATIENCE, signal_at_each_point


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_signal_at_any_point_of_a_coroutine_leaves_its_endpoint_usable():
    def first_step(make):
        coroutine = make()
        try:
            coroutine.send(None)
        except StopIteration:
            pass
        finally:
            started_ones.append(coroutine)

    async def main():
        for make in (lambda: client.acall(1), lambda: client.submit(1).__await__(), inp.aget):
            for _ in signal_at_each_point(lambda make=make: first_step(make)):
                while started_ones:
                    started_ones.pop().close()
                assert await client.acall(2, timeout=PATIENCE) == -2
                asyncio.get_running_loop().call_soon(out.put, 3)
                assert await inp.aget() == 3
            started_ones.pop().close()

    started_ones = []
    with answering(np.negative) as channel, Ring(0) as ring:
        client, out, inp = channel.client(), ring.producer(), ring.consumer()
        with contextlib.closing(asyncio.new_event_loop()) as loop:  # run() would catch SIGINT
            loop.run_until_complete(main())


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_signal_as_a_coroutine_resumes_loses_no_record_and_hides_no_step():
    async def suspended(coroutine):
        """Step it by hand until it waits for a future."""
        while (future := coroutine.send(None)) is None:
            pass
        future._asyncio_future_blocking = False
        return coroutine, future

    async def next_get():
        step = await suspended(inp.aget(timeout=PATIENCE))
        out.put(5)
        await step[1]
        return step[0]

    async def next_call():
        client.reset()
        step = await suspended(client.acall(1, timeout=PATIENCE))
        await step[1]
        return step[0]

    def finish(coroutine):
        try:
            coroutine.send(None)
        except StopIteration as stop:
            return stop.value

    async def main():
        held[0] = await next_get()
        for interrupt in signal_at_each_point(lambda: finish(held[0])):
            held[0].close()
            assert interrupt and await inp.aget(timeout=0) == 5
            held[0] = await next_get()
        held[0] = await next_call()
        for _ in signal_at_each_point(lambda: finish(held[0])):
            held[0].close()
            with pytest.raises(Misuse, match=r"reset\(\)"):
                await client.acall(1)
            held[0] = await next_call()

    held = [None]
    with Ring(0) as ring, server_channel(state=0) as channel, Counting(channel).running():
        client, out, inp = channel.client(), ring.producer(), ring.consumer()
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(main())
