"""The pools' errors. `WorkerDied` is apart from the others, as its base is slow to import."""

import traceback
from concurrent.futures.process import BrokenProcessPool

from .._errors import PeerDied
from .._objects.errors import force_attribute


class WorkerDied(PeerDied, BrokenProcessPool):
    """The worker that ran this task was killed or crashed, or no worker could start."""

    __module__ = "shm_ring"


def add_note(error: BaseException, text: str) -> None:
    """Unlike the method, this also works on a frozen dataclass."""
    force_attribute(error, "__notes__", [*getattr(error, "__notes__", ()), text])


def unpickling_failure(error: BaseException, part: str, is_executor: bool) -> BaseException:
    """Return a task's error. An executor's has the standard type, although the pool goes on."""
    text = f"this task's {part} could not be unpickled"
    if not is_executor:
        add_note(error, text)
        return error
    broken = BrokenProcessPool(f"{text}: {traceback.format_exception_only(error)[0].strip()}")
    broken.__cause__ = error
    return broken
