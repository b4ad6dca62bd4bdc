"""What Linux says about this machine, and about a tree of processes."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

_PACKAGES = (
    *("shm-ring", "numpy", "torch", "gymnasium", "ale-py", "torchrl"),
    *("faster-fifo", "pyzmq", "iceoryx2", "cloudtoid-interprocess", "dejaq", "posix-ipc"),
    *("stable-baselines3", "pufferlib", "batched", "transformers"),
    *("joblib", "loky", "pebble", "litserve", "mosec", "fastapi", "uvicorn"),
)


def describe() -> dict[str, object]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "linux": platform.release().partition("-")[0],
        "python": platform.python_version(),
        "versions": versions,
    }


def gpu_query(device: str, field: str) -> list[str]:
    """Return what nvidia-smi says of each GPU, or nothing."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if device != "cpu":
            return subprocess.check_output(command, text=True, timeout=30).strip().splitlines()
    return []


def _read(pid: int | str, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:  # it has gone
        return ""


def _stat(pid: int | str) -> list[str]:
    """Return the fields of /proc/PID/stat that follow the command, from the state on."""
    return _read(pid, "stat").rpartition(")")[2].split()


def family(root: int) -> list[int]:
    """Return a process and all of its descendants."""
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _stat(name)):
            children.setdefault(int(fields[1]), []).append(int(name))
    found = [root]
    for pid in found:
        found += children.get(pid, [])
    return found


def resident_mb(pids: Iterable[int]) -> float:
    """For growth. Unlike `memory_mb`, it stays the same when a fork copies its parent's pages."""
    statuses = "".join(_read(pid, "status") for pid in pids)
    sizes = re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+) kB", statuses, re.MULTILINE)
    return sum(map(int, sizes)) * 1024 / 1e6


def memory_mb(pids: Iterable[int]) -> float:
    """Return what the processes take together, with each shared page counted once.

    Anonymous and shared memory count by proportional set size. Mapped files count as much as the
    one process that maps most, because other jobs map the same libraries and would take a share.
    """
    own = files = 0
    for pid in pids:
        lines = re.findall(r"^(\w+):\s+(\d+) kB", _read(pid, "smaps_rollup"), re.MULTILINE)
        sizes = {key: int(size) for key, size in lines}
        own += sizes.get("Pss", 0) - sizes.get("Pss_File", 0)
        if mapped := re.search(r"^RssFile:\s+(\d+)", _read(pid, "status"), re.MULTILINE):
            files = max(files, int(mapped[1]))
    return (own + files) * 1024 / 1e6


def cpu_seconds(pids: Iterable[int]) -> float:
    ticks = sum(int(field) for pid in pids for field in _stat(pid)[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")
