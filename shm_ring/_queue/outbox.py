"""The queues that this process has pickled, and keeps alive until they are unpickled.

A thread listens on a socket while there are any. A receiver shows the secret that is in its pickle,
and says that it has the queue. If /proc is closed to it, it first asks for a descriptor.
"""

import _thread
import contextlib
import os
import socket
import time
from typing import Any

from .. import _core

SECRET_BYTES = 16

_ASK, _RELEASE = b"?", b"."
_PAUSE = 0.05  # between the thread's looks at whether it is still needed
_PATIENCE = 10  # with a peer that is stopped

_kept: dict[bytes, _core.Queue[Any]] = {}  # by secret
_listeners: list[socket.socket] = []  # each has a thread
_socket_name: bytes | None = None  # of one whose thread will look at `_kept` again


def keep(secret: bytes, handle: _core.Queue[Any]) -> bytes:
    """Keep a queue until it is released, and return the name of the socket that has it."""
    _kept[secret] = handle
    return _socket_name or _start_thread()


def release(socket_name: bytes | None, secret: bytes) -> None:
    """Let the sender drop its queue. This does not wait for it."""
    if _kept.pop(secret, None) is None and socket_name:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sender:
            sender.settimeout(_PATIENCE)
            sender.connect(socket_name)
            sender.sendall(_RELEASE + secret)


def ask(socket_name: bytes, secret: bytes) -> int | None:
    """Return a descriptor from the sender, if that still keeps the queue."""
    with (
        contextlib.suppress(ConnectionError, TimeoutError),
        socket.socket(socket.AF_UNIX) as sender,
    ):
        sender.settimeout(_PATIENCE)
        sender.connect(socket_name)
        sender.sendall(_ASK + secret)
        if descriptors := socket.recv_fds(sender, 1, 1)[1]:
            os.set_inheritable(descriptors[0], False)
            return descriptors[0]
    return None


def _start_thread() -> bytes:
    global _socket_name
    name = b"\0shm_ring." + os.urandom(8).hex().encode()
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        listener.settimeout(_PAUSE)
        _listeners.append(listener)
        _socket_name = name
        _thread.start_new_thread(_listen, (listener, name))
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


def _listen(listener: socket.socket, name: bytes) -> None:
    global _socket_name
    while listener in _listeners:
        try:
            _answer(listener.accept()[0])
        except TimeoutError:
            _socket_name = None  # before the look, so that no newcomer is missed
            if _kept:
                _socket_name = name
            else:
                _close(listener)
        except OSError:  # the receiver has gone, or this process has no descriptor to spare
            time.sleep(_PAUSE)


def _answer(receiver: socket.socket) -> None:
    with receiver:
        receiver.settimeout(_PATIENCE)
        message = receiver.recv(1 + SECRET_BYTES)
        if message[:1] == _RELEASE:
            _kept.pop(message[1:], None)
        elif (handle := _kept.get(message[1:])) is not None:
            socket.send_fds(receiver, [_ASK], [handle._attachment().identify()[1]])


def _forget_parent() -> None:
    global _socket_name
    _kept.clear()
    _socket_name = None
    while _listeners:
        _close(_listeners[0])


os.register_at_fork(after_in_child=_forget_parent)
