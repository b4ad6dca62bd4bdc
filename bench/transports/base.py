"""What a contender has to provide."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, ClassVar

# Room for messages in flight, for the peers that let it be chosen.
BUFFER_BYTES = 4 << 20

Send = Callable[[Any], object]
Receive = Callable[[], Any]
Visit = Callable[[Any], Any]  # gets a buffer to write or check


class Transport:
    """Made once, and then forked. Each process asks for its own end.

    The ends are the library's own methods wherever they can be, so that no wrapper is measured. A
    `Send` that returns False is repeated, and so is a `Receive` that returns None.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()
    largest: ClassVar[float] = math.inf  # message
    batches: ClassVar[bool] = False
    lends: ClassVar[bool] = False
    gives_arrays: ClassVar[bool] = False

    def __init__(self, size: int, producers: int) -> None:
        self.size, self.producers = size, producers
        self.cleanup = contextlib.ExitStack()  # for whichever process pushes onto it

    def connect(self) -> None:
        """Called in each process once all ends are open, and before any is used."""

    def prepare(self, payload: bytes) -> Any:
        """Return a small payload in the form that the sender takes."""
        return payload

    def sender(self) -> Send:
        raise NotImplementedError

    def receiver(self) -> Receive:
        raise NotImplementedError

    def prepare_batch(self, payloads: list[bytes]) -> Any:
        return payloads

    def batch_sender(self) -> Send:
        """Return what sends a whole batch."""
        raise NotImplementedError

    def batch_receiver(self, most: int) -> Callable[[], bytes]:
        """Return what receives some messages, joined."""
        raise NotImplementedError

    def lender(self) -> Callable[[Visit], None]:
        """Return what lets its argument write a message in place."""
        raise NotImplementedError

    def borrower(self) -> Callable[[Visit], Any]:
        """Return what lets its argument read a message in place, and gives back the result."""
        raise NotImplementedError
