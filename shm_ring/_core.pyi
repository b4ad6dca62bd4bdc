from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar, final

import numpy as np

RECORDS: int
BYTES: int
OBJECTS: int
CHANNEL: int
LATEST_RECORD: int
LATEST_OBJECT: int
REQUEST: int
REPLY: int
STATE: int
PARAMS: int
SET_PARAMS: int
GET_STATE: int
ROW_RESET: int
ROW_DEFAULT_PARAMS: int
MAX_LANES: int
MAX_READERS: int
MAX_ROWS: int
MAX_METHODS: int
MAX_LENGTH: int
WATCHER_PLACES: int
MAX_FIELDS: int
MAX_DIMENSIONS: int
MAX_FIELD_NAME: int
MAX_NAME: int
MAX_LANE_BYTES: int
ERROR_BYTES: int
EXACT_SIZES: int
LATENCY_STEPS: int
LOCK_UPDATE: int
LOCK_UPDATE_QUEUE: int
LAYOUT_VERSION: int
NAME_PREFIX: str
QUEUE_NAME_PREFIX: str

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
_T = TypeVar("_T")
_P = TypeVar("_P", bound=Pending)
_Form: TypeAlias = tuple[int, int, tuple[list[Any], ...]]

def has_entries(dicts: list[Any], keys: list[Any], values: list[Any], missing: object, /) -> bool:
    """Say whether each dict has that very value for its key, or none if the value is `missing`."""

def has_lengths(containers: list[Any], lengths: list[int], /) -> bool: ...
def join_pieces(array: _Array, start: int, addresses: list[int], sizes: list[int], /) -> None:
    """Copy pieces of memory into an array of bytes, one after the other."""

def split_pieces(array: _Array, start: int, addresses: list[int], sizes: list[int], /) -> None: ...
def array_at(
    owner: object, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], /
) -> _Array:
    """Return an array over memory that `owner` keeps, and that must be that large."""

@final
class Descriptor:
    """A duplicate of a descriptor, which is closed when this is dropped."""

    def __new__(cls, descriptor: int, /) -> Self: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...

class ReleasedWhenDropped:
    """Its finalizer calls `release()`, and does not swallow what a signal handler raises there."""

class Info(NamedTuple):
    id: int
    creator_pid: int
    kind: int
    lanes: int
    readers: int
    rows: int
    capacity: int
    lane_units: int  # the most that `written - read` can be
    lane_bytes: int
    store_bytes: int
    total_bytes: int
    text: bytes
    slots: int  # of a client's lane
    methods: int
    restartable: bool

class Field(NamedTuple):
    name: bytes
    kind: str
    item_bytes: int
    shape: tuple[int, ...]
    offset: int
    ragged: int
    max: int
    pad: bytes

class Record(NamedTuple):
    fields: list[Field]
    size: int

class Seat(NamedTuple):
    state: int
    taken: int
    lost: int
    pid: int

class Lane(NamedTuple):
    seat: Seat
    written: int
    read: int

class Counters(NamedTuple):
    totals: list[int]
    sizes: list[int]
    latencies: list[int]
    batching: list[int]  # of each method, as in enum sr_batching
    busy_since: int  # the monotonic nanoseconds at which its present batch began, or 0

class Status(NamedTuple):
    finished: bool
    lanes_used: int
    posted: int  # how often the weight store has been filled
    version: int  # of the weights that every batcher runs
    handled: int  # the last post that every batcher has dealt with
    abort_text: str | None

def create(
    name: str,
    kind: int,
    lanes: int,
    readers: int,
    rows: int,
    capacity: int,
    store_bytes: int,
    counts: tuple[int, ...],
    fields: list[tuple[Any, ...]],  # as Field, without the offset
    text: bytes,
    restartable: bool = False,
    slots: int = 0,
    /,
) -> Segment: ...
def attach(name: str, /) -> Segment: ...
def sweep(name: str, remove: bool, /) -> bool:
    """Say whether the segment is abandoned. If so, and `remove`, it is gone."""

def copy_uncached(destination: _Array, source: _Array, /) -> None:
    """Copy between contiguous arrays that do not overlap, past the cache."""

def memory_file(label: str, /) -> int: ...
def signal_family(group: int, mark: int, number: int, /) -> int:
    """Signal the other processes of a group that bear a worker's mark, and count them."""

def tie_to_owner(pid: int, link: int, mark: int, signals: bytes, /) -> None:
    """End this process when the link closes, and survive those signals if the owner would."""

def unlink_with_owner(segment: Segment, /) -> None: ...
def pack_object(value: object, /) -> tuple[bytes | list[Any], int]:
    """Pickle a reply as `Batcher._scatter_fields` takes it: its pieces, and their size."""

def unpack_object(pieces: bytes | list[Any], /) -> Any:
    """Unpickle a request as `Batcher._gathered` gives it."""

def drain_channel(segment: Segment, /) -> bool:
    """Make the channel take no new request, and say whether it has answered all that it can."""

def free_channel_memory(segment: Segment, /) -> None:
    """Empty the lanes of a finished channel, except those that hold a reply to be collected."""

def parse_timeout(timeout: float | None, /) -> float:
    """Check a timeout, and return its seconds; for None, infinity."""

def sleep_bound() -> float: ...
def set_sleep_bound(seconds: float, /) -> float:
    """For tests: set this process's longest sleep, and return the previous one."""

@final
class Segment:
    def describe(self) -> Info: ...
    def fields(self, side: int, /) -> Record: ...
    def lane(self, index: int, /) -> Lane:
        """Probe a writer's seat, and return it with its cursors."""

    def reader(self, index: int, /) -> Seat: ...
    def counters(self, reader: int, /) -> Counters: ...
    def status(self) -> Status: ...
    def fileno(self) -> int: ...
    def creator_lives(self) -> bool: ...
    def is_open(self) -> bool:
        """Say whether the channel takes requests, and its creator lives."""

    def has_name(self) -> bool:
        """Say whether its name still leads to it."""

    def take_name(self, name: str, /) -> None:
        """In the creator: rename it, in place of any segment that has this name."""

    def note_name(self, name: str, /) -> None:
        """Learn the name that its creator has given it."""

    def check_batchers(self, timeout: float | None = None, /) -> None:
        """Raise Closed or PeerDied unless the channel and all of its batchers go on.

        A server's owner first gets a moment, within `timeout`, to say how a batcher died.
        """

    def abort(self, text: str, /) -> None:
        """In the creator: end the channel, so that everyone raises PeerDied with this text."""

    def finish(self) -> None: ...
    def unlink(self) -> None: ...
    def unlink_if_orphaned(self) -> None:
        """Unlink the segment if its creator is dead."""

    def weight_store(self, offset: int, size: int, allocate: bool, /) -> _Array: ...
    def post(self) -> int:
        """Tell the batchers that the weight store holds new weights, and return their version."""

    def try_lock(self, byte: int, /) -> object | None:
        """Return an object that holds the lock until it is dropped, or None."""

@final
class Codec:
    def __new__(
        cls,
        segment: Segment,
        side: int,
        plan: list[Any],
        conform: Callable[[Any, bool, bool], Any],
        slot_type: type,
        positional: int = -1,
        /,
    ) -> Self: ...

class Endpoint:
    def _seat(self) -> Self: ...
    def _leave(self, failed: bool, /) -> None: ...
    def _announce(self) -> tuple[object, int, int] | None: ...

def has_rung(announced: tuple[object, int, int], /) -> bool: ...
def sleep_on(announced: list[tuple[object, int, int]], seconds: float, /) -> None:
    """Sleep until one of these words changes."""

def set_scheduler(scheduler: object, /) -> None:
    """Make this thread's waits call a `_turns.waits.Waits`, or with None sleep again."""

def takes_turns() -> bool:
    """Say whether this thread's waits let other greenlets run."""

def pause(seconds: float, /) -> None:
    """Sleep, or let other greenlets run, for this long or until a signal comes."""

@final
class Watcher:
    def fileno(self) -> int: ...
    def arm(self, place: int, announced: tuple[object, int, int] = ..., /) -> None:
        """Make the descriptor readable when this word changes; or without one, clear the place."""

    def take_fired(self) -> bytes:
        """Return the places that have fired."""

class Producer(Endpoint):
    def put(self, record: Any, *, timeout: float | None = None) -> None:
        """Check one record and copy it into the ring.

        Raises `SpecError` if it does not fit the example, `Full` after `timeout`, `Closed` after
        `finish()`, and `Closed` or `PeerDied` rather than wait for a consumer that has gone.
        """

    def put_many(self, records: Any, *, timeout: float | None = None) -> int:
        """Send records along a leading axis, or a list of them. Return how many went in.

        All are checked before the first goes in. Fewer than all go in only if `timeout` passes.
        """

    def reserve(
        self, nbytes: int | None = None, *, timeout: float | None = None
    ) -> AbstractContextManager[Any, None]:
        """Lend the next slot to a `with` block, and publish it when the block ends.

        The slot is plain NumPy memory, neither cleared nor checked. An exception or `cancel()`
        publishes nothing. A bytes ring needs `nbytes`, and lends a uint8 array.
        """

    def cancel(self) -> None:
        """Inside `reserve()`: publish nothing when the block ends."""

class Latest(Endpoint):
    @property
    def version(self) -> int:
        """The version of the newest value that this handle has returned, or 0."""

    def put(self, value: Any) -> int:
        """Replace the value, and return its version, from 1. This never waits for a reader."""

    def get(self, *, timeout: float | None = None, out: Any = None) -> Any:
        """Return a copy of the newest value, waiting until it is one that this handle has not seen.

        `out` is a record of arrays or CPU tensors to fill instead of a new one. Raises `Empty`
        after `timeout`, and `Closed` or `PeerDied` once the creator has gone.
        """

    def peek(self, *, out: Any = None) -> Any:
        """Return a copy of the newest value, seen or not. Raises `Empty` before the first."""

    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...

class Consumer(Endpoint):
    def get(self, *, timeout: float | None = None, out: Any = None, latest: bool = False) -> Any:
        """Return a copy of the next record, or with `latest` of the newest.

        `out` is a record of arrays or CPU tensors to fill instead of a new one. Raises `Empty`
        after `timeout`, `Closed` at the end of the stream, and `PeerDied` once for each producer
        that was lost.
        """

    def get_many(self, count: int, *, timeout: float | None = None, out: Any = None) -> Any:
        """Wait for one record, then take up to `count`: along a leading axis, or as a list.

        `out` has at least `count` rows, and the result is views of those that were filled.
        """

    def borrow(
        self, *, timeout: float | None = None, latest: bool = False
    ) -> AbstractContextManager[Any, None]:
        """Lend a read-only view of the next record to a `with` block, after which it is reused."""

    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...

class ClientSeat(Endpoint):
    @property
    def _batcher(self) -> int:
        """The batcher on which it would like to be, or -1 for any."""

    def _poll(self) -> tuple[int, int]:
        """Publish, and raise if the channel has a reason to fail all that is open.

        Return when the first request that waits for a slot was asked, or else a later time than
        any; and how many of the seat's clients have been closed.
        """

    def _ready(self, waiting: Mapping[Any, object], /) -> list[Any]:
        """Return the keys of the requests that have been answered, or have ended."""

    def _drain(self, timeout: float | None, /) -> None:
        """Take no new request, and wait for the replies of all of its clients."""

class Client:
    def __call__(self, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        """Send a request, or the arguments of an `Args`, and return the reply.

        Raises `SpecError` if it does not fit the example, `RemoteError` if the model raised,
        `Timeout` after `timeout`, and `Closed` or `PeerDied` if the other side has gone.
        """

    @property
    def version(self) -> int | None:
        """The version of the weights that gave this thread or task its last reply, or None."""

    def _call(self, method: int, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...
    def _submit(
        self,
        kind: type[_P],
        method: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        staged: bool = False,
        patience: float | None = None,  # after how long its caller will give up
        /,
    ) -> _P:
        """A staged request never waits, and the batcher sees it only after the next `_poll`."""

    def _seat(self, timeout: float | None = None, /) -> Self: ...
    def _drain(self, timeout: float | None, /) -> None:
        """Take no new request, wait for the replies, and give each `Pending` its own."""

    def _leave(self, failed: bool, /) -> None: ...
    @property
    def _params(self) -> tuple[int, bytes] | None:
        """How many rows of params have been set, and their records."""

    def _start_with_params(self, rows: int, records: bytes, /) -> None: ...
    def _control(self, operation: int, value: Any, timeout: float | None, /) -> Any: ...
    def _reset(self, mask: bytes | None, /) -> None: ...

class Pending:
    def done(self) -> bool:
        """Say whether `result()` would return or raise without waiting."""

    def result(self, *, timeout: float | None = None) -> Any:
        """Wait for the reply. After a `Timeout` it may be tried again.

        With `state=` or `params=`, that holds until the client sends another request.
        """

    @property
    def _seat(self) -> ClientSeat | None: ...
    @property
    def _passed_over(self) -> bool:
        """Whether its `Timeout` was the batcher's word that it would be late."""

    @property
    def _queued_at(self) -> int:
        """When it was asked, if it waits for a slot behind all that were asked before; or 0."""

    def _give_up(self, seat: ClientSeat, /) -> None: ...
    def _unclaim(self) -> None:
        """Let the next request of a client with state or params give this one up."""

class Batcher(Endpoint):
    def _restart_clock(self) -> None:
        """Count the running time of the batch that is under way from now."""

    def _inherit(self) -> bool:
        """Count a restart, and queue the open requests to run one by one.

        One that the last batcher died on, while it ran it so, is failed; and then this is true.
        """

    def _bind_fields(
        self,
        stage: int,
        inputs: list[_Array | None],
        positions: _Array,
        flags: _Array,
        method: int,
        /,
    ) -> None: ...
    def _gather(self, stage: int, timeout: float | None, /) -> tuple[int, bool]:
        """Return the rows gathered, and whether a control request or an update is waiting."""

    def _gathered(self, stage: int, /) -> _Form:
        """Return the batch's method, its padded length or 0, and a list for each text field."""

    def _lengths(self, stage: int, /) -> _Array | None: ...
    def _next(self) -> tuple[int, int, Any, _Array | None] | None:
        """Fail stage 0's open batch, and wait for another. Return its serial, rows and so on.

        The rest are its inputs and lengths; but for Args or Ragged, `_gathered` for the inputs.
        None means that the stage has no buffers yet.
        """

    def _scatter(self, stage: int, replies: Any, copy_ns: int = 0, serial: int = 0, /) -> None:
        """With a serial, answer no batch but that one. The same goes for `_fail`."""

    def _scatter_fields(self, stage: int, fields: Any, copy_ns: int = 0, /) -> None:
        """The same, from a list or tuple of the reply's fields."""

    def _fail(self, stage: int, text: bytes, serial: int = 0, /) -> None: ...
    def _next_control(self) -> tuple[int, bytes, Any] | None:
        """Return its first position, its rows' flags, and its params or None to ask for state."""

    def _answer_control(self, state: Any, /) -> None: ...
    def _split(self, stage: int, /) -> bool:
        """Give a batch of several requests back, as two halves that are gathered next."""

    def _set_batching(self, method: int, batching: int, /) -> None:
        """From now on, this method's requests share a batch only as the rule allows."""

    def _adopt(self, posted: int, version: int = ..., /) -> None:
        """Note that this post is dealt with, and that replies now come from `version`."""

def create_queue(maxsize: int, helper: ModuleType, /) -> Attachment: ...
def adopt_queue(descriptor: int, identity: int, helper: ModuleType, /) -> Attachment:
    """Take over the descriptor, whatever the result."""

@final
class Attachment:
    def identify(self) -> tuple[int, int]:
        """Return the queue's id, and its descriptor here."""

    def finish(self) -> None:
        """At exit: put back what was not delivered, and end this process's stream of puts."""

    def _announce(self) -> tuple[object, int, int]:
        """For an event loop that waits for room."""

CLAIM_WORDS: int
WORDS_PER_CURSOR: int

@final
class Claims:
    """Which worker of a pool has each task; see csrc/python/queue/claims.h."""

    def __new__(cls, memory: Any, /) -> Self: ...
    def claim(self, ticket: int, holder: int, /) -> bool: ...
    def holder(self, ticket: int, /) -> int | None: ...
    def begin(self, worker: int, ticket: int, /) -> None:
        """Set a worker's cursor to the start of a chunk."""

    def advance(self, worker: int, /) -> bool:
        """Count one more item as begun, and return True, unless the chunk was stopped."""

    def count_begun(self, worker: int, ticket: int, /) -> int | None:
        """Return None if the cursor is in another chunk."""

    def stop(self, worker: int, ticket: int, /) -> int:
        """Let it begin no more items, and count those begun. With 0 it was not stopped."""

class Queue(Generic[_T]):
    def put(self, obj: _T, block: bool = True, timeout: float | None = None) -> None:
        """Copy an object into the queue. Raises `Full` if it stays full, or what pickling does."""

    def put_nowait(self, obj: _T) -> None:
        """The same as `put(obj, False)`."""

    def put_many(self, items: Iterable[_T], *, timeout: float | None = None) -> int:
        """Put each item, and return how many went in: fewer than all only if `timeout` passes."""

    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        """Remove and return the oldest item. Raises `Empty` if there is none in time."""

    def get_nowait(self) -> _T:
        """The same as `get(False)`."""

    def get_many(self, count: int, *, timeout: float | None = None) -> list[_T]:
        """Wait for one item, then take up to `count`."""

    def qsize(self) -> int:
        """Return the number of items."""

    def empty(self) -> bool:
        """Say whether a `get` would wait."""

    def full(self) -> bool:
        """Say whether a `put` would wait."""

    def close(self) -> None:
        """End this object's puts and gets. Other holders carry on."""

    def _put_wrapped(self, value: _T, wrap: Callable[[Any], object], /) -> tuple[int, Any]:
        """Put it, as `wrap(value)` unless it is plain. Return its size, and its references."""

    def _take_packed(
        self, timeout: float | None, claims: Claims = ..., worker: int = ..., /
    ) -> tuple[int, int, Any] | None:
        """Return the next item's ticket, size and pieces, or None after `timeout`."""

    def _unpack(self, pieces: Any, /) -> _T: ...
    def _task_done(self) -> None: ...
    def _join(self, timeout: float | None, /) -> None: ...
    def _bind(self, attachment: Attachment, /) -> bool:
        """Return False if the attachment has let go of its queue."""

    def _attachment(self) -> Attachment: ...
    def _announce(self) -> tuple[object, int, int] | None:
        """For an event loop that waits for an item."""
