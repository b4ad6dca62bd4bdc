"""Why a call has to run in its actor."""

GRADIENTS = "it is called with gradients"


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
