"""Where the C header and sources are, for programs that compile them."""

import os


def _root() -> str:
    package = os.path.dirname(os.path.abspath(__file__))
    installed = os.path.join(package, "csrc")
    return installed if os.path.isdir(installed) else os.path.join(os.path.dirname(package), "csrc")


def get_include() -> str:
    """Return the directory that holds `shm_ring.h`, for a compiler's `-I`."""
    return os.path.join(_root(), "include")


def get_sources() -> list[str]:
    """Return the C files to compile into a program that includes `shm_ring.h`."""
    binding = os.path.join(_root(), "python")
    return sorted(
        os.path.join(folder, name)
        for folder, _, names in os.walk(_root())
        for name in names
        if name.endswith(".c") and os.path.commonpath([folder, binding]) != binding
    )
