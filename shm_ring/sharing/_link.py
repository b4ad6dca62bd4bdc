"""What one process knows of one shared model: its batcher, its status, and its plans."""

import contextlib
import errno
import hashlib
import os
import pickle
import time
import weakref
from multiprocessing import reduction
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._errors import Closed, Error, PeerDied
from .._transport.client import Client
from ..serving.owner._server import Server
from . import _plan, _status
from ._allowance import Allowance
from ._plan import About, Install, Lookup, Plan, Refusal, Report, Ticket
from ._status import Status

_ANSWER_BYTES = 2048
_LOOKUP_PAUSE = 0.005
_MOST_KNOWN = 1024
_Answer = TypeVar("_Answer", bound=Ticket | Refusal)


class Facts(NamedTuple):
    """What the owner decided. It travels with the model."""

    identity: int
    owner_pid: int
    server: Server
    most_bytes: int  # of a request or a reply
    is_on_gpu: bool  # the batcher is
    may_run_in_actors: bool
    is_mirror: bool
    files: frozenset[tuple[int, int]]  # those of its shared weights
    modes: tuple[Any, ...]  # that were in force in the owner, and are no reason not to serve


class Link:
    """Every copy of the model in this process refers to it, and so holds the model."""

    def __init__(self, facts: Facts, status: Status) -> None:
        self.facts, self.status, self.words = facts, status, status.words
        self.call_counter = _status.call_counter()
        self.has_batcher = True
        self.known: dict[bytes, Ticket | Refusal] = {}  # by the digest of a traced call
        self.allowance = Allowance(free=64)
        self._client: Client | None = None
        self._reported: set[tuple[str, str]] = set()
        _links[facts.identity] = self

    @property
    def is_owners(self) -> bool:
        return self.facts.owner_pid == os.getpid()

    def client(self) -> Client:
        if self._client is None:
            self._client = self.facts.server.client()
        return self._client

    def note_failure(self, error: Error) -> None:
        """Other failures, such as a full /dev/shm or a lack of seats, may pass."""
        if isinstance(error, Closed | PeerDied) or getattr(error, "errno", None) == errno.ENOENT:
            self.has_batcher = False

    def look_up(self, call: str, digest: bytes) -> Ticket | Refusal | None:
        """Return None if this process is to make the plan. Wait while another one does."""
        while (answer := self._ask(Lookup(self._about(call), digest, os.getpid()))) == _plan.BUSY:
            time.sleep(_LOOKUP_PAUSE)
        return None if answer == _plan.YOURS else self._remember(digest, answer)

    def install(self, call: str, digest: bytes, plan: Plan) -> Ticket | Refusal:
        answer: Ticket | Refusal = self._ask(Install(self._about(call), digest, plan))
        return self._remember(digest, answer)

    def give_up(self, call: str, digest: bytes, refusal: Refusal) -> None:
        """Say that this process, which was to make the plan, has none."""
        self._ask(Report(self._about(call), self._remember(digest, refusal), digest))

    def report(self, call: str, reason: str) -> None:
        """Tell `stats` and the logger why a call runs here."""
        if (call, reason) not in self._reported and self.has_batcher:
            self._reported.add((call, reason))
            with contextlib.suppress(Error):
                self._ask(Report(self._about(call), Refusal(reason)))

    def _remember(self, digest: bytes, answer: _Answer) -> _Answer:
        if len(self.known) >= _MOST_KNOWN:
            self.known.clear()
        if not isinstance(answer, Refusal) or answer.is_lasting:
            self.known[digest] = answer
        return answer

    def _about(self, call: str) -> About:
        return About(self.facts.identity, self.status.path, self.facts.may_run_in_actors, call)

    def _ask(self, message: Any) -> Any:
        request = pickle.dumps(message).ljust(_ANSWER_BYTES, b"\0")
        return pickle.loads(self.client().methods.control(np.frombuffer(request, np.uint8)))


_links: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()


def digest_of(*parts: object) -> bytes:
    """A pickle would differ with the identity of equal objects, and their text does not."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def link_to(facts: Facts, status: Status) -> Link:
    """Return this process's link to the model, which is new only if it had none."""
    link = _links.get(facts.identity)
    if link is None:
        return Link(facts, status)
    link.facts = link.facts._replace(files=link.facts.files | facts.files)
    return link


def _arrive(facts: Facts, descriptor: Any) -> Link:
    return link_to(facts, Status(descriptor.detach()))


def _reduce(link: Link) -> tuple[Any, ...]:
    return _arrive, (link.facts, reduction.DupFd(link.status.descriptor))


def _after_fork() -> None:
    for link in list(_links.values()):
        link.call_counter = _status.call_counter()


reduction.ForkingPickler.register(Link, _reduce)
os.register_at_fork(after_in_child=_after_fork)
