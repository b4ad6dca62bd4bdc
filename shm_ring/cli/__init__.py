"""The `shm-ring` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from .._errors import Error

_COMMANDS = {
    "demo": "run one program with share_memory() and with share, and compare the two",
    "bench": "measure shm_ring against its peers on this machine",
    "ls": "list the segments in /dev/shm",
    "clean": "remove the segments that no process has open",
}


class _Version(argparse.Action):
    """argparse's own action needs the version up front, and looking it up slows every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import distributions

        versions = (each.version for each in distributions(name="shm-ring"))
        print(parser.prog, next(versions, "(not installed)"))
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="shm-ring", description="Shared-memory rings and batched inference."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:  # the others' imports would only slow this one down
            module = importlib.import_module(f"._{name}", __name__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help()
        return 0
    try:
        return int(options.run(options) or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError, ValueError, ModuleNotFoundError) as error:
        print(f"shm-ring {options.command}: {error}", file=sys.stderr)
        return 1
