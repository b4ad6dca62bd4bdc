"""Why a call has to run in its actor."""

import contextlib
from collections.abc import Iterator

GRADIENTS = "it is called with gradients"
IMPORTS = "it imports a module"


class Unservable(Exception):
    """The call cannot be served. The message is the reason, as `stats` shows it."""


class Verdict:
    """The first reason found in one traced call.

    The user's real call runs to its end whatever is found. A call that only explores is stopped
    before it can have an effect.
    """

    def __init__(self, *, stops_the_call: bool) -> None:
        self.reason = ""
        self.is_inside_torch = False  # a torch function is running, which counts as one step
        self._stops_the_call = stops_the_call

    def refuse(self, reason: str) -> None:
        self.reason = self.reason or reason
        if self._stops_the_call:
            raise Unservable(self.reason)

    @contextlib.contextmanager
    def judging(self) -> Iterator[None]:
        """Whatever goes wrong in the tracer is a reason too, and never the error of a real call."""
        try:
            yield
        except Unservable as error:
            self.refuse(str(error))
        except Exception as error:
            self.refuse(f"it cannot be traced ({type(error).__name__}: {str(error)[:200]})")
