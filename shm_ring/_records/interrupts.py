"""Telling a signal handler's exception from one that the interrupted code raised itself."""

import dis
import signal
from types import FrameType, FunctionType

_CO_VARARGS = 4


def is_from_handler(error: BaseException) -> bool:
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    # A closure's code can be a decorator's, which other functions share.
    codes = {f.__code__ for f in handlers if isinstance(f, FunctionType) and not f.__closure__}
    entry, was_statement = error.__traceback__, False
    while entry:
        frame = entry.tb_frame
        if frame.f_code in codes or _was_given_its_caller(frame):
            return True
        was_statement = frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]
        entry = entry.tb_next
    # Python's own handler is in C, and leaves no frame.
    return isinstance(error, KeyboardInterrupt) and not was_statement


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler gets the frame that it interrupts. That marks a wrapped or removed one."""
    code, caller = frame.f_code, frame.f_back
    starred = bool(code.co_flags & _CO_VARARGS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    for value in map(frame.f_locals.get, names):
        if caller and any(item is caller for item in (value if type(value) is tuple else [value])):
            return True
    return False
