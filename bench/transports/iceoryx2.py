"""iceoryx2's publish and subscribe: polling, and with overflow off so that nothing is dropped."""

import contextlib
import ctypes
import glob
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from .base import BUFFER_BYTES, Receive, Send, Transport, Visit


class Iceoryx2(Transport):
    name = "iceoryx2, polling"
    needs = ("iceoryx2",)
    lends = True
    subscriber: Any = None

    def __init__(self, size: int, producers: int) -> None:
        super().__init__(size, producers)
        self.root = self.cleanup.enter_context(tempfile.TemporaryDirectory())
        self.prefix = f"bench{os.urandom(6).hex()}_"
        self.cleanup.callback(self._remove_files)
        fields = {"_fields_": [("data", ctypes.c_uint8 * size)]}
        self.payload: Any = type("Payload", (ctypes.Structure,), fields)

    def _remove_files(self) -> None:
        for path in glob.glob(f"/dev/shm/{self.prefix}*"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def builder(self) -> Any:
        """Return the builder of a service whose files are this transport's own."""
        import iceoryx2

        iox: Any = iceoryx2
        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(self.root)
        config.global_cfg.prefix = iox.FileName.new(self.prefix)
        builder = iox.NodeBuilder.new().config(config)
        self.node = builder.signal_handling_mode(iox.SignalHandlingMode.Disabled).create(
            iox.ServiceType.Ipc
        )
        return self.node.service_builder(iox.ServiceName.new("bench"))

    def _service(self) -> Any:
        return (
            self.builder()
            .publish_subscribe(self.payload)
            .max_nodes(self.producers + 2)
            .max_publishers(self.producers)
            .max_subscribers(1)
            .history_size(0)
            .enable_safe_overflow(False)
            .subscriber_max_buffer_size(min(max(BUFFER_BYTES // self.size, 2), 1024))
            .open_or_create()
        )

    def _loaner(self) -> Callable[[], Any]:
        loan: Callable[[], Any] = self._service().publisher_builder().create().loan_uninit
        return loan

    def _subscriber(self) -> Callable[[], Any]:
        self.subscriber = self._service().subscriber_builder().create()
        receive: Callable[[], Any] = self.subscriber.receive
        return receive

    def connect(self) -> None:
        if self.subscriber is not None:
            self.subscriber.has_samples()  # a publisher waits only for one that has found it

    def sender(self) -> Send:
        loan, size = self._loaner(), self.size

        def send(buffer: Any) -> None:
            sample = loan()
            source = (
                buffer if type(buffer) is bytes else ctypes.byref(ctypes.c_char.from_buffer(buffer))
            )
            ctypes.memmove(sample.payload_ptr, source, size)
            sample.assume_init().send()

        return send

    def receiver(self) -> Receive:
        receive, size = self._subscriber(), self.size

        def copy_out() -> bytes | None:
            sample = receive()
            return None if sample is None else ctypes.string_at(sample.payload_ptr, size)

        return copy_out

    def _view(self, sample: Any) -> Any:
        return np.frombuffer(self.payload.from_address(sample.payload_ptr), np.uint8)

    def lender(self) -> Callable[[Visit], None]:
        loan = self._loaner()

        def lend(write: Visit) -> None:
            sample = loan()
            write(self._view(sample))
            sample.assume_init().send()

        return lend

    def borrower(self) -> Callable[[Visit], Any]:
        receive = self._subscriber()

        def look(check: Visit) -> Any:
            while (sample := receive()) is None:
                pass
            return check(self._view(sample))

        return look
