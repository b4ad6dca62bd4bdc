"""Usage: fuzz_spec.py SEED CASES [FIRST]. Attaches to damaged segments from Python, and uses them.

A case spoils the JSON text or a field's name, under a good checksum, or the words that peers share.
Attaching may raise SegmentError. After that, only the package's own errors may be raised.
"""

import collections
import contextlib
import faulthandler
import json
import os
import random
import sys
import threading

import numpy as np

from shm_ring import Args, Channel, Error, Ragged, Ring, SegmentError, _core
from shm_ring._transport import segment as _segment

Pair = collections.namedtuple("Pair", "left right")
EXAMPLES = [
    0.0,
    np.zeros((2, 3), np.float16),
    {"a": np.zeros(2, np.uint8), 3: (True, np.zeros(0))},
    Pair({"x": 1j, "y": {}}, Pair(1, np.zeros(3, np.int32))),
]
WORDS = ["", "a", "left", "class", "_x", "os", "builtins", "tuple", "Pair", "a.b", "\0", "\ud800"]
ATOMS = [*WORDS, None, True, 0, 3, -1, 2**70, 1.5, float("nan"), [], {}, {"a": 1}, [None]]
BRANCHES = [
    [[], None, None, True, None],
    [[None, None], [0, "a"], None, False, 1],
    [[], None, None, False, None],
    [[None], ["a"], None, False, None],
    [[None, None], ["a", "b"], ["__main__", "Pair", ["left", "right"]], False, None],
    [[None, None], None, ["collections", "namedtuple", "ab"], False, None],
    [[None], None, ["sys", "flags", ["debug"]], False, None],
]
NAME = f"fuzz-spec-{os.getpid()}"
NUMBERS = [0, 1, 2, 3, 5, 255, 4096, 8191, 8192, 2**31, 2**32 - 1, 2**32 + 1, 2**63, 2**64 - 1]

tally = collections.Counter()


def spoil_tree(rng, node):
    if isinstance(node, str) and rng.random() < 0.8:
        return rng.choice(WORDS)
    if not isinstance(node, list) or not node or rng.random() < 0.1:
        return rng.choice(
            [rng.choice(ATOMS), rng.choice(BRANCHES), [[node], None, None, False, None]]
        )
    at, dice = rng.randrange(len(node)), rng.random()
    middle = [] if dice < 0.05 else [node[at]] * 2 if dice < 0.1 else [spoil_tree(rng, node[at])]
    return [*node[:at], *middle, *node[at + 1 :]]


def spoil_text(rng, text):
    dice, at = rng.random(), rng.randrange(len(text))
    if dice < 0.05:
        depth = rng.choice([31, 32, 33, 500, 100_000])
        return (
            b"["
            + b"[[" * depth
            + b"null"
            + b"],null,null,false,null]" * depth
            + b",null,null,null,[]]"
        )
    if dice < 0.2:
        return text[:at] + rng.randbytes(rng.randrange(3)) + text[at + rng.choice([0, 1, 999]) :]
    trees = json.loads(text)
    at = rng.randrange(2)
    trees[at] = spoil_tree(rng, trees[at])
    return json.dumps(spoil_tree(rng, trees) if dice < 0.3 else trees).encode()


def forge(rng, original):
    """Return a segment like the original, or with another text or field name."""
    info = original.info
    sides = [original.core.fields(side)[0] for side in range(_segment.SIDES)]
    fields = [(f.name.decode(), *f[1:4], *f[5:]) for side in sides for f in side]
    text, dice = info.text, rng.random()
    if dice < 0.6:
        text = spoil_text(rng, text)
    elif dice < 0.65 and fields:
        # Cut at the limit, the first of these is not UTF-8.
        fields[0] = (rng.choice(["é" * 200, "%s{}", ""]), *fields[0][1:])
    counts = tuple(map(len, sides))
    plan = info.kind, info.lanes, info.readers, info.rows, info.capacity, 0
    return _core.create(NAME, *plan, counts, fields, text), dice >= 0.65


def scribble(rng):
    """Spoil one word past the identity: mostly one that is in use, or else the start of a line."""
    with open(f"{_segment.DIRECTORY}/{_core.NAME_PREFIX}{NAME}", "r+b", buffering=0) as file:
        words = np.frombuffer(file.read(1 << 16), np.uint64)
        starts = np.arange(16, len(words), 16)
        used = np.flatnonzero(words[16:]) + 16
        near = starts[: rng.choice([2, 48])] + rng.choice([0, 0, 1, 2])
        at = int(rng.choice(used if len(used) and rng.random() < 0.6 else near))
        value = rng.choice([rng.choice(NUMBERS), int(words[at]) + rng.randrange(-3, 4)])
        os.pwrite(file.fileno(), (value % 2**64).to_bytes(8, sys.byteorder), 8 * at)


def zeros(segment, side, *rows):
    spec = segment.specs[side]

    def value(field):
        if field.is_text:
            return ["é"] * rows[0] if rows else "é"
        return np.zeros((*rows, *[2] * bool(field.ragged), *field.shape), field.dtype)

    return spec.unflatten(map(value, spec.fields))


def ring_calls(ring, segment, stack):
    out, inp = ring.producer(), ring.consumer()
    stack.callback(out.close)
    stack.callback(inp.close)
    records = segment.info.kind == _core.RECORDS
    one = zeros(segment, 0) if records else b"a message"
    many = zeros(segment, 0, 2) if records else [b"", one]

    def reserve():
        with out.reserve(*() if records else (20,), timeout=0) as slot:
            repr(slot)

    def borrow():
        with inp.borrow(timeout=0) as view:
            repr(view)

    return [
        lambda: out.put(one, timeout=0),
        lambda: out.put_many(many, timeout=0),
        lambda: out.put(None, timeout=0) if records else None,
        reserve,
        lambda: inp.get(timeout=0),
        lambda: inp.get(timeout=0, latest=True),
        lambda: inp.get_many(3, timeout=0),
        borrow,
    ]


def channel_calls(channel, segment, stack):
    client, batcher = channel.client(), channel.batcher(max_wait=0)
    stack.callback(client.close)
    stack.callback(batcher.close)
    request = zeros(segment, 0, *[1] * bool(segment.info.rows))

    def round_trip():
        call = request if isinstance(request, Args) else Args(request)
        pending = client.submit(*call.args, **call.kwargs)
        yield
        # A request that rubbish has hidden leaves the batcher waiting, rightly, for the next one.
        timer = threading.Timer(0.05, channel.finish)
        timer.start()
        try:
            batch = next(batcher, None)
        finally:
            timer.cancel()
            timer.join()
        if batch:
            batch.reply(zeros(segment, 1, len(batch)))
        yield
        pending.result(timeout=0)

    steps = iter(())

    def step():
        nonlocal steps
        if next(steps, StopIteration):
            steps = round_trip()

    return [step]


def run_case(rng, originals):
    original = rng.choice(originals)
    core, scribbles = forge(rng, original._attached())
    with contextlib.ExitStack() as stack:
        stack.callback(core.unlink)
        try:
            handle = stack.enter_context(type(original).attach(NAME))
        except SegmentError:
            tally["refused at attach"] += 1
            return
        segment = handle._attached()
        calls = (ring_calls if isinstance(handle, Ring) else channel_calls)(handle, segment, stack)
        for _ in range(24):
            if scribbles and rng.random() < 0.3:
                scribble(rng)
            tally["calls"] += 1
            try:
                rng.choice(calls)()
            except Error as error:
                tally["refused"] += isinstance(error, SegmentError)


def main(seed, cases, first=0):
    originals = [Ring(bytes, capacity=100, producers=lanes) for lanes in (1, 2)]
    for i, example in enumerate(EXAMPLES):
        originals.append(Ring(example, capacity=4, producers=1 + i % 2))
        originals.append(Channel(example, EXAMPLES[i - 1], clients=2, rows=i % 3 or None))
    tokens = Ragged(np.zeros(2, np.int16), max=5, pad=1)
    for rows in None, 2:
        request = Args(tokens, text=Ragged(str, max=9))
        originals.append(Channel(request, (tokens, None), clients=2, rows=rows))
    for case in range(first, first + cases):
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            run_case(random.Random(f"{seed} {case}"), originals)
        except BaseException as error:
            error.add_note(f"to repeat it: fuzz_spec.py {seed} 1 {case}")
            raise
    print(
        f"fuzz-spec: {cases} cases, {tally['refused at attach']} refused at attach; "
        f"{tally['calls']} calls on the rest, {tally['refused']} refused"
    )
    assert cases < 1000 or all(tally[key] for key in ("refused at attach", "calls", "refused"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
