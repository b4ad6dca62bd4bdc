"""The queues that this process has pickled, and keeps alive until they are unpickled.

The receiver opens the sender's descriptor through /proc, and then signs a receipt in the queue. A
process that has changed its user is closed to that, so the sender also hands its descriptor out on
a socket, to whoever shows the secret that is in the pickle.
"""

import _thread
import contextlib
import os
import socket
import time
from typing import Any

from .. import _core

SECRET_BYTES = 16

_LEAST_PAUSE = 0.01
_MOST_UNCHECKED = 16  # pickles that are made between two looks for receipts, while few are kept
_PATIENCE = 60  # seconds that a receiver waits for a sender which is stopped

_kept: "dict[bytes, tuple[_core.Queue[Any], int]]" = {}  # by secret: a handle, and the receipt
_look_at = _MOST_UNCHECKED
_listeners: list[socket.socket] = []  # each has a thread
_socket_name: bytes | None = None  # of one whose thread will look at `_kept` again


def keep(secret: bytes, handle: "_core.Queue[Any]", receipt: int) -> bytes:
    """Keep a queue until its receipt is signed, and return the name of the socket that has it."""
    if len(_kept) >= _look_at:  # to wait for the thread's next look would cost many descriptors
        _drop_arrived()
    _kept[secret] = handle, receipt
    return _socket_name or _start_thread()


def drop(secret: bytes) -> bool:
    """Let a queue go, and say whether it was kept here."""
    return _kept.pop(secret, None) is not None


def ask(socket_name: bytes, secret: bytes) -> int | None:
    """In the receiver: return a descriptor from the sender, if that still keeps the queue."""
    with socket.socket(socket.AF_UNIX) as sender:
        sender.settimeout(_PATIENCE)
        with contextlib.suppress(ConnectionError, TimeoutError):
            sender.connect(socket_name)
            sender.sendall(secret)
            if descriptors := socket.recv_fds(sender, 1, 1)[1]:
                os.set_inheritable(descriptors[0], False)
                return descriptors[0]
    return None


def _drop_arrived() -> bool:
    global _look_at
    any_arrived = False
    for secret, (handle, receipt) in list(_kept.items()):
        if handle._attachment().collect_receipt(receipt):
            any_arrived |= drop(secret)
    _look_at = len(_kept) + max(_MOST_UNCHECKED, len(_kept) // 8)
    return any_arrived


def _start_thread() -> bytes:
    global _socket_name
    name = b"\0shm_ring." + os.urandom(8).hex().encode()
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        _listeners.append(listener)
        _socket_name = name
        _thread.start_new_thread(_watch, (listener, name))
    except BaseException as error:
        _close(listener)
        _socket_name = None
        if not isinstance(error, RuntimeError):  # with no thread, the queue is kept for longer
            raise
    return name


def _close(listener: socket.socket) -> None:
    listener.close()
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)


def _watch(listener: socket.socket, name: bytes) -> None:
    global _socket_name
    pause = _LEAST_PAUSE
    while listener in _listeners:
        _answer_for(pause, listener)
        pause = _LEAST_PAUSE if _drop_arrived() else min(1.2 * pause, 1)
        pause = max(pause, len(_kept) / 5000)
        _socket_name = None  # before the look, so that no newcomer is missed
        if not _kept:
            return _close(listener)
        _socket_name = name


def _answer_for(seconds: float, listener: socket.socket) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        try:
            listener.settimeout(left)
            with listener.accept()[0] as receiver:
                receiver.settimeout(1)
                if entry := _kept.get(receiver.recv(SECRET_BYTES)):
                    socket.send_fds(receiver, [b"."], [entry[0]._attachment().identify()[1]])
        except TimeoutError:
            pass
        except OSError:  # the receiver has gone, or this process has no descriptor to spare
            time.sleep(_LEAST_PAUSE)


def _forget_parent() -> None:
    global _socket_name, _look_at
    _kept.clear()
    _socket_name, _look_at = None, _MOST_UNCHECKED
    while _listeners:
        _close(_listeners[0])


os.register_at_fork(after_in_child=_forget_parent)
