"""`shm-ring clean`: removes the segments that no process has open."""

import argparse
import errno
import sys

from .. import _core
from .._errors import SegmentError
from .._transport import segment as _segment
from ._inspect import inspect, inspect_file, printable, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")


def run(options: argparse.Namespace) -> None:
    verb = "would remove" if options.dry_run else "removed"
    count = freed = 0
    for report in filter(None, map(inspect_file, _segment.names())):
        name, size = report["name"], report["allocated_bytes"]
        if report["abandoned"] and (options.dry_run or _remove(name)):
            count, freed = count + 1, freed + size
            print(f"{verb} {name} ({size_text(size)})")
        elif left := inspect(name):
            why = left["problem"] or ("it could not be removed" if left["abandoned"] else None)
            if why:
                print(printable(f"left {name!r}: {why}"), file=sys.stderr)
    total = f"{verb.capitalize()} {count} segment{'s' * (count > 1)}, {size_text(freed)}."
    print(total if count else "No abandoned segments.")


def _remove(name: str) -> bool:
    """Remove the segment, unless a process has opened or removed it in the meantime."""
    try:
        return _core.sweep(name, True)
    except SegmentError as error:
        if error.errno != errno.ENOENT:
            raise
        return False
