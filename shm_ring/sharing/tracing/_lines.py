"""Watching a call's Python, to tell `Reads` each name and global before the line that uses it."""

import collections
import contextlib
import dis
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...serving.backends import _torch_private
from . import _trust
from ._reads import Reads
from ._verdict import IMPORTS, Unservable, Verdict

# With these, code can take or set an attribute whose name does not stand in it.
_ANY_NAME = _trust.words("""
    getattr hasattr setattr delattr vars dir __dict__ __getattribute__ __setattr__ attrgetter
    methodcaller copy deepcopy asdict astuple
""")


class _Line(NamedTuple):
    globals: list[str]
    attributes: list[str]
    imports: list[str]


@functools.lru_cache(4096)
def _lines_of(code: types.CodeType) -> dict[int | None, _Line]:
    lines: dict[int | None, _Line] = collections.defaultdict(lambda: _Line([], [], []))
    for instruction in dis.get_instructions(code):
        line = lines[instruction.positions.lineno if instruction.positions else None]
        if instruction.opname == "IMPORT_NAME":
            line.imports.append(instruction.argval)
        elif instruction.opname == "MATCH_CLASS":
            line.attributes.append("__getattribute__")
        elif instruction.opcode in dis.hasname:
            is_global = instruction.opname.endswith(("_GLOBAL", "_NAME"))
            (line.globals if is_global else line.attributes).append(instruction.argval)
    return dict(lines)


class LineWatcher:
    def __init__(self, reads: Reads, verdict: Verdict) -> None:
        self._reads, self._verdict = reads, verdict
        self._seen: set[tuple[types.CodeType, int, int | None]] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous, was_collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # the finalizers that a collection runs would count as the model's code
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            if was_collecting:
                gc.enable()

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._verdict.reason or self._verdict.is_inside_torch:
            return None
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("shm_ring.sharing") or module == _torch_private.__name__:
            return None
        with self._verdict.judging():
            if _trust.is_trusted(module):
                self._on_trusted_call(frame)
                return None
            if module == "importlib._bootstrap":  # it may only be looking up what is imported
                if frame.f_code.co_name == "_find_and_load":
                    raise Unservable(IMPORTS)
                return None
            if _trust.package_of(module) == "numpy" or _trust.is_standard_library(module):
                raise Unservable(f"it calls {module}.{frame.f_code.co_qualname}")
            self._reads.add_names([frame.f_code.co_name], by_user=True)
        return self._on_line

    def _on_trusted_call(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if problem := _torch_private.untraceable_call(frame):
            self._verdict.refuse(problem)
        elif code in _torch_private.MODULE_LOOKUPS:
            self._reads.add_names([frame.f_locals["name"]], by_user=False)
        elif code not in _torch_private.MODULE_CALLS and self._is_new(frame, None):
            self._reads.add_names([code.co_name, *code.co_names], by_user=False)

    def _is_new(self, frame: types.FrameType, line: int | None) -> bool:
        count = len(self._seen)
        self._seen.add((frame.f_code, id(frame.f_globals), line))
        return len(self._seen) > count

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event != "line" or self._verdict.reason or not self._is_new(frame, frame.f_lineno):
            return self._on_line
        if line := _lines_of(frame.f_code).get(frame.f_lineno):
            with self._verdict.judging():
                self._add_line(frame, line)
        return self._on_line

    def _add_line(self, frame: types.FrameType, line: _Line) -> None:
        self._reads.add_names(line.attributes, by_user=True)
        for name in line.globals:
            self._reads.add_global(frame, name)
        for name in line.imports:
            self._add_import(name)
        if not _ANY_NAME.isdisjoint(line.globals + line.attributes):
            self._reads.allow_any_name()

    def _add_import(self, name: str) -> None:
        if name not in sys.modules:
            raise Unservable(IMPORTS)
        self._reads.add(sys.modules.get(name), name)
        self._reads.add(sys.modules.get(_trust.package_of(name)), name)
