"""A POSIX message queue, through posix_ipc, as deep as any user may make one."""

from pathlib import Path

from .base import Receive, Send, Transport


class PosixQueue(Transport):
    name = "POSIX message queue"
    needs = ("posix_ipc",)
    largest = 8192  # Linux's default limit

    def __init__(self, size: int, producers: int) -> None:
        from posix_ipc import O_CREX, MessageQueue

        super().__init__(size, producers)
        depth = int(Path("/proc/sys/fs/mqueue/msg_max").read_text())
        self.queue = MessageQueue(None, O_CREX, max_messages=depth, max_message_size=size)
        self.queue.unlink()  # forked processes have its descriptor
        self.cleanup.callback(self.queue.close)

    def sender(self) -> Send:
        send: Send = self.queue.send
        return send

    def receiver(self) -> Receive:
        receive = self.queue.receive
        return lambda: receive()[0]  # it comes with its priority
