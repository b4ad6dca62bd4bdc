"""Keeps one run of the tests from seeing another's segments.

Each test process gets a /dev/shm of its own, in a new mount namespace that its children inherit.
Where the system forbids that, runs take turns instead, on one core.
"""

import ctypes
import fcntl
import functools
import os
import subprocess
import sys

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_RECURSIVE, _PRIVATE = 0x4000, 0x40000


def _call(function, *args):
    if function(*args):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def own_dev_shm():
    """Call it before any thread starts. A user becomes root in there, and so can call it again."""
    libc = ctypes.CDLL(None, use_errno=True)
    user, group = os.geteuid(), os.getegid()
    _call(libc.unshare, _NEW_MOUNTS | (_NEW_USERS if user else 0))
    if user:
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _call(libc.mount, None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None)
    _call(libc.mount, b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), None)


@functools.cache
def is_allowed():
    if os.geteuid() and len(os.listdir("/proc/self/task")) > 1:
        return False  # a process with threads cannot enter a user namespace
    return subprocess.run([sys.executable, "-S", __file__], capture_output=True).returncode == 0


def wait_for_turn():
    """Hold a lock on the shared /dev/shm until this process ends."""
    fcntl.flock(os.open("/dev/shm", os.O_RDONLY), fcntl.LOCK_EX)


if __name__ == "__main__":
    own_dev_shm()
