"""The batcher's loop, for the CPU and CUDA alike. It does no Python work per request."""

import time
from collections import deque
from collections.abc import Callable

import torch

from ..._transport.batcher import Batcher, describe
from ..backends._devices import Device
from ..backends._weights import WeightStore
from ._forward import Forward
from ._stage import Stage

# While a batch is on the device, how long to look for the next before asking the device again.
_POLL = 50e-6


class Pipeline:
    """With a device that copies, batch k + 1 is gathered and uploaded while batch k runs."""

    def __init__(
        self,
        batcher: Batcher,
        device: Device,
        forward: Forward,
        run: Callable[[list[torch.Tensor]], list[torch.Tensor]],
        store: WeightStore,
    ) -> None:
        self.batcher = batcher
        self._device, self._forward, self._run, self._store = device, forward, run, store
        self._version = 0
        self._free = [Stage(0, batcher, device, forward)]
        if self._free[0].copier:
            self._free.append(Stage(1, batcher, device, forward))
        self._busy: deque[Stage] = deque()  # a stage is freed only once its copies are done
        device.synchronize()

    def run(self) -> None:
        """Serve until the channel ends, which raises `Closed` or `PeerDied`."""
        free, busy, gather = self._free, self._busy, self.batcher._gather
        while True:
            rows, needed = gather(free[-1].index, self._patience() if busy else None)
            if rows:
                self._launch(rows)
            while busy and (needed or not free or self._is_done(busy[0])):
                self._finish()
            if needed:
                self._attend()

    def _patience(self) -> float:
        """Ask less often as a batch runs on, which makes its replies at most a sixteenth late."""
        return max(_POLL, (time.monotonic() - self._busy[0].launched_at) / 16)

    def _launch(self, rows: int) -> None:
        stage = self._free.pop()
        try:
            if memory := self._forward.memory:
                memory.apply_resets(stage.positions[:rows], stage.flags[:rows])
            stage.download(self._run(stage.upload(rows)), rows)
        except Exception as error:
            self._fail(stage, error)
        else:
            stage.launched_at = time.monotonic()
            self._busy.append(stage)

    @staticmethod
    def _is_done(stage: Stage) -> bool:
        try:
            return stage.done()
        except RuntimeError:  # the device failed, and _finish() will tell the clients
            return True

    def _finish(self) -> None:
        stage = self._busy.popleft()
        try:
            replies, copy_ns = stage.replies()
        except Exception as error:
            self._fail(stage, error)
        else:
            self.batcher._scatter(stage.index, replies, copy_ns)
            self._free.append(stage)

    def _fail(self, stage: Stage, error: Exception) -> None:
        """Tell the batch's clients, and go on unless the device is ruined, as by an assert."""
        self.batcher._fail(stage.index, describe(error))
        try:
            self._device.synchronize()
        except Exception:
            for other in self._busy:
                self.batcher._fail(other.index, describe(error))
            raise
        self._free.append(stage)

    def _attend(self) -> None:
        """Run control requests and an update between batches, so that none spans two versions."""
        memory = self._forward.memory
        while memory and (control := self.batcher._next_control()):
            self.batcher._answer_control(memory.run_control(*control))
        if (posted := self._store.posted()) != self._version:
            self._store.load(self._forward.model)
            self._device.synchronize()
            self.batcher._adopt(posted)
            self._version = posted
