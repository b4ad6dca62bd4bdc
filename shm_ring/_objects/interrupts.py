"""Telling a signal handler's exception from one that the interrupted code raised itself.

An exception is a handler's if it passed through a call of one. `signal` knows which functions those
are, and the traceback knows which function each of its frames ran.
"""

import dis
import functools
import gc
import inspect
import signal
import sys
from types import FrameType, FunctionType, MethodType, TracebackType
from typing import Any

from .._process.signals import runs_handlers

_CHANGES_OF_A_VARIABLE = "STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF"


def is_from_handler(earlier_handlers: list[Any], error: BaseException) -> bool:
    """Say whether a handler raised this, or what it was raised in place of.

    A handler may remove itself, so the caller lists those that there were when its work began.
    """
    if not runs_handlers():
        return False
    handlers = [*earlier_handlers, *map(signal.getsignal, signal.valid_signals())]
    functions = {_function_of(handler) for handler in handlers if callable(handler)}
    link: BaseException | None = error
    while link is not None and link is not sys.exception():  # which is older than the work
        entries = _entries(link.__traceback__)
        if any(_is_handler(entry.tb_frame, functions) for entry in entries):
            return True
        # Python's own handler is in C, and leaves no frame.
        if isinstance(link, KeyboardInterrupt) and not (entries and _is_raise(entries[-1])):
            return True
        link = link.__context__
    return False


def _function_of(handler: Any) -> FunctionType | None:
    """Return the Python function that a call of `handler` enters."""
    while not isinstance(handler, FunctionType):
        if isinstance(handler, MethodType):
            handler = handler.__func__
        elif isinstance(handler, functools.partial):
            handler = handler.func
        elif isinstance(type(handler).__call__, FunctionType):
            handler = type(handler).__call__
        elif hasattr(handler, "__wrapped__"):
            handler = handler.__wrapped__
        else:
            return None
    return handler


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_raise(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def _is_handler(frame: FrameType, functions: set[FunctionType | None]) -> bool:
    # Functions that one decorator made have the same code, so compare the frame's function too.
    held = [value for value in gc.get_referents(frame) if isinstance(value, FunctionType)]
    if not any(value in functions and value.__code__ is frame.f_code for value in held):
        return False
    return not _was_called_by_hand(frame)


def _was_called_by_hand(frame: FrameType) -> bool:
    """Say whether its arguments prove that no signal caused this call, as that passes a frame."""
    positional, starred, _ = inspect.getargs(frame.f_code)
    names = {*positional, starred}
    for instruction in dis.get_instructions(frame.f_code):
        targets = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        if instruction.opname.startswith(_CHANGES_OF_A_VARIABLE) and names.intersection(targets):
            return False
    arguments = [frame.f_locals[name] for name in positional]
    if starred:
        arguments += frame.f_locals[starred]
    return not any(argument is frame.f_back for argument in arguments)
