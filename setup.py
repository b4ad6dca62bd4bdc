"""Builds the extensions. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

if sys.platform != "linux":
    sys.exit(f"shm_ring needs Linux (futexes and /dev/shm), and this is {sys.platform}.")

import numpy
from setuptools import Extension, setup


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


def extension(name: str, sources: list[str], depends: list[str]) -> Extension:
    return Extension(
        name,
        sources=sources,
        depends=depends,
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=[
            *("-std=c11", "-O3", "-fvisibility=hidden", "-fno-plt", "-Wall", "-Wextra"),
            *("-isystem", numpy.get_include()),
        ],
        extra_link_args=["-pthread", "-lrt"],
    )


# An abi3 extension works on the Python whose headers built it and on later ones, but not on earlier
# ones: the headers of 3.13, for one, call other functions to parse arguments. The tag says so.
oldest_python = f"cp{sys.version_info.major}{sys.version_info.minor}"

setup(
    ext_modules=[
        extension("shm_ring._core", files("**/*.c"), depends=files("**/*.h")),
        extension("shm_ring.bench._limits", ["bench/limits.c"], depends=[]),
    ],
    options={"bdist_wheel": {"py_limited_api": oldest_python}},
)
