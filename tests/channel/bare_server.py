"""A server's side of a channel, on the batcher's private interface and without a model."""

import contextlib
import threading

import numpy as np

from shm_ring import Batcher, Channel, Closed, _core
from shm_ring._records.example import read_example
from shm_ring._transport.channel import create_channel


def spec(example):
    return None if example is None else read_example("example", example, call=True).spec


def server_channel(
    request=0, reply=0, state=None, params=None, *, rows=0, methods=None, clients=4, **more
):
    specs = [spec(each) for each in (request, reply, state, params)]
    pairs = {name: (spec(a), spec(b)) for name, (a, b) in (methods or {}).items()}
    channel = Channel._on(
        create_channel(None, specs, clients, rows, methods=pairs, store_bytes=8, **more)
    )
    channel._is_creator = True
    return channel


class Loop:
    """Two stages of buffers for each method. Fields are int64 scalars, or ragged arrays of them."""

    def __init__(self, channel, max_batch=16, round_lengths=False, index=0):
        self.segment = segment = channel._attached()
        self.batcher = Batcher._on(segment, index, max_batch, 0, round_lengths)._seat()
        self.positions, self.flags = np.zeros(max_batch, np.int64), np.zeros(max_batch, np.uint8)
        self.buffers = {}
        for stage in range(2):
            for method in segment.calls:
                request = segment.call_specs(method)[0]
                size = max_batch * max(request.max_length, 1)
                buffers = [np.zeros(size, np.int64) for _ in request.fields]
                self.buffers[stage, method] = buffers
                self.batcher._bind(stage, buffers, self.positions, self.flags, method)

    def gather(self, stage=0, timeout=0):
        """Return the method and its fields, or None."""
        rows, _ = self.batcher._gather(stage, timeout)
        if not rows:
            return None
        method, length, _ = self.batcher._gathered(stage)
        shape = (rows, length) if length else (rows,)
        return method, *(b[: np.prod(shape)].reshape(shape) for b in self.buffers[stage, method])

    def answer(self, model, stage=0):
        method, *fields = self.gather(stage)
        self.batcher._scatter_fields(stage, [model(*fields)])
        return method, fields[0].tolist()

    def die(self):
        self.batcher._close(failed=True)


class Counting(Loop):
    """Replies with each row's sum so far, times its params."""

    def __init__(self, channel):
        super().__init__(channel)
        self.sums, self.gains = np.zeros(128, np.int64), np.ones(128, np.int64)

    def obey(self, positions, flags):
        self.sums[positions[flags & _core.ROW_RESET != 0]] = 0
        self.gains[positions[flags & _core.ROW_DEFAULT_PARAMS != 0]] = 1

    def step(self, timeout=0):
        if gathered := self.gather(timeout=timeout):
            rows = len(gathered[1])
            at = self.positions[:rows]
            self.obey(at, self.flags[:rows])
            self.sums[at] += gathered[1]
            self.batcher._scatter(0, self.sums[at] * self.gains[at])
        while control := self.batcher._next_control():
            first, flags, params = control
            at = np.arange(first, first + len(flags))
            self.obey(at, np.frombuffer(flags, np.uint8))
            if params is not None:
                self.gains[at] = params
            self.batcher._answer_control(self.sums[at])

    @contextlib.contextmanager
    def running(self):
        """Serve for the length of the block, and then die."""

        def run():
            with contextlib.suppress(Closed):
                while True:
                    self.step(None)

        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield self
        finally:
            self.die()
            thread.join()


@contextlib.contextmanager
def answering(model, request=0, reply=0, *, max_batch=None, **options):
    """Yield a channel that a thread answers."""

    def run(batcher):
        with contextlib.suppress(Closed):
            for batch in batcher:
                batch.reply(model(batch.inputs))

    with Channel(request, reply, **options) as channel:
        thread = threading.Thread(target=run, args=(channel.batcher(max_batch=max_batch),))
        thread.start()
        try:
            yield channel
        finally:
            channel.close()
            thread.join()
