"""A stand-in for a GPU: its copies finish late, and what touches their buffers early gets NaN."""

import threading
import time

import torch

from shm_ring.serving.backends import _devices, _open

from support import PATIENCE


class LateDevice(_devices.Device):
    """Copies take `delay` seconds, and none finishes while `running` is clear."""

    def __init__(self, monkeypatch, delay=0.0):
        self.delay = delay
        self.running = threading.Event()
        self.running.set()
        self.in_flight = self.most_in_flight = 0
        self.is_ruined = False
        monkeypatch.setattr(_open, "open_device", lambda name: self)

    def copier(self):
        return LateCopier(self)

    def synchronize(self):
        if self.is_ruined:
            raise RuntimeError("device-side assert triggered")


class LateCopier:
    def __init__(self, device):
        self._device = device

    def upload(self, pairs):
        # The CPU runs the model at once, so `wait` settles what a late upload would have read.
        self._device.synchronize()
        self._uploads = [(source, source.clone()) for _, source in pairs]
        for destination, source in pairs:
            destination.copy_(source)

    def download(self, pairs):
        device = self._device
        self._downloads = [(destination, source.clone()) for destination, source in pairs]
        for destination, _ in pairs:
            _spoil(destination)
        self._due = time.monotonic() + device.delay
        device.in_flight += 1
        device.most_in_flight = max(device.most_in_flight, device.in_flight)

    def done(self):
        self._device.synchronize()
        return self._device.running.is_set() and time.monotonic() >= self._due

    def wait(self):
        device = self._device
        assert device.running.wait(PATIENCE)
        time.sleep(max(self._due - time.monotonic(), 0))
        device.in_flight -= 1
        device.synchronize()
        untouched = all(torch.equal(source, was) for source, was in self._uploads)
        for destination, result in self._downloads:
            destination.copy_(result) if untouched else _spoil(destination)
        return int(device.delay * 1e9)


def _spoil(tensor):
    tensor.fill_(float("nan") if tensor.is_floating_point() else -1)
