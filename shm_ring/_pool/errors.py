"""`WorkerDied`. It is apart from the other errors because its base is slow to import."""

from concurrent.futures.process import BrokenProcessPool

from .._errors import PeerDied
from .._objects.errors import force_attribute


class WorkerDied(PeerDied, BrokenProcessPool):
    """The worker that ran this task was killed or crashed, or no worker could start."""

    __module__ = "shm_ring"


def add_note(error: BaseException, text: str) -> None:
    """Unlike the method, this also works on a frozen dataclass."""
    force_attribute(error, "__notes__", [*getattr(error, "__notes__", ()), text])
