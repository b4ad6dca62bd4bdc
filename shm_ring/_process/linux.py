"""What Python asks of Linux: files in memory, locks, /proc, and the count of cores.

It works on a Python that was built for an old libc, as conda's is, and under gVisor.
"""

import contextlib
import errno
import fcntl
import math
import os
from collections.abc import Iterator
from pathlib import Path

from .. import _core

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def memory_file(label: str) -> int:
    """Return a descriptor of a new file, which can grow but never shrink.

    The size of /dev/shm does not limit it, and it goes with its last holder.
    """
    return _core.memory_file(f"shm_ring {label}")


def allocate(descriptor: int, offset: int, size: int) -> None:
    """Give a range of a file its memory now, so that a write to a mapping of it cannot fail."""
    try:
        os.posix_fallocate(descriptor, offset, size)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        text = f"{offset + size:,} bytes of shared memory exceed the file size limit (ulimit -f)"
        raise OSError(errno.EFBIG, text) from None


def lock(descriptor: int, byte: int, *, wait: bool) -> bool:
    """Lock one byte of a file, until this process unlocks it or dies. Say whether it did."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(descriptor: int, byte: int, count: int = 1) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_UN, count, byte)


def descriptor_path(descriptor: int, pid: int | None = None) -> str:
    """Return the path by which a process's open file is opened anew, with an offset of its own."""
    return f"/proc/{pid or 'self'}/fd/{descriptor}"


def all_descriptor_paths(*, near: int) -> Iterator[str]:
    """Yield those of every process that may be looked at, the likely relatives of one first."""
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    for pid in sorted(pids, key=lambda pid: abs(pid - near)):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            yield from (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))


def working_folder() -> str:
    """Unlike `os.getcwd`, this also works when the folder has been deleted."""
    return os.readlink("/proc/self/cwd")


def is_running(pid: int) -> bool:
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return False
    state = stat.rpartition(b") ")[2][:1]
    return state not in (b"Z", b"X")


def has_terminal() -> bool:
    """Say whether this process has a controlling terminal."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def usable_cores() -> int:
    """Return how many cores this process can keep busy, by its affinity and its cgroups' limits."""
    cores = len(os.sched_getaffinity(0))
    for folder in _cpu_cgroups():
        with contextlib.suppress(OSError, ValueError):  # no limit: no such file, or "max"
            if (folder / "cpu.max").exists():
                quota, period = (folder / "cpu.max").read_text().split()
            else:
                quota = (folder / "cpu.cfs_quota_us").read_text()
                period = (folder / "cpu.cfs_period_us").read_text()
            if int(quota) > 0:
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _cpu_cgroups() -> list[Path]:
    """Return the folders of this process's cgroups and their ancestors, of either version."""
    folders = []
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                root = _CGROUPS / "cpu" if controllers else _CGROUPS
                own = Path(name.lstrip("/"))
                folders += [root / each for each in (own, *own.parents)]
    return folders
