"""Which code is known to have no effect and no hidden state, and which values never change."""

import dataclasses
import enum
import re
import sys
import types
from typing import Any

import numpy as np
import torch


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRUSTED_PACKAGES = words("""
    annotationlib typing_extensions
    torch numpy math cmath operator _operator functools _functools itertools typing collections
    _collections _collections_abc numbers abc _abc enum dataclasses copy copyreg contextlib
    types builtins weakref _weakrefset string re
""")
# The members of those packages that draw, write, wait, or read what no guard sees.
_UNTRUSTED_MEMBER = re.compile(
    r"""random | .*seed | .*rng.* | Generator | set_(?!grad_enabled).* | seterr.* | use_.* | save.*
    | load.* | from_?file | genfromtxt | memmap | datetime64 | backends | distributed | hub | jit
    | compile | multiprocessing | print | open | input | exec | eval | id | hash | globals
    | breakpoint | exit | quit | __import__ | tofile | register_.*""",
    re.VERBOSE,
)

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), frozenset),
    *(type(NotImplemented), enum.Enum, re.Pattern, np.generic, np.dtype, dataclasses.Field),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.CodeType),
)
_C_MEMBERS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType)


def package_of(module_name: Any) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def is_trusted(module_name: Any) -> bool:
    if package_of(module_name) not in _TRUSTED_PACKAGES:
        return False
    return not module_name.startswith(("numpy.random", "torch.distributed", "torch.random"))


def is_trusted_member(name: str) -> bool:
    return not _UNTRUSTED_MEMBER.fullmatch(name)


def is_standard_library(module_name: Any) -> bool:
    """A user's own `types.py` or `code.py` lies elsewhere than the standard library's."""
    package = package_of(module_name)
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or file.startswith(sys.base_prefix)


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or type(value).__module__ == "typing"


def keeps_all_in_its_dict(cls: type) -> bool:
    """Say whether an instance has no state but its attributes: no slots, and no part in C."""
    for base in cls.__mro__:
        if base is not object and base is not types.SimpleNamespace:
            for member in vars(base).values():
                if isinstance(member, _C_MEMBERS) and member.__objclass__ is base:
                    return False
    return True
