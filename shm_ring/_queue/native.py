"""The queue's part of the extension, under a name that has a stub."""

from .. import _core

globals().update(
    {name: value for name, value in vars(_core.queues).items() if not name.startswith("_")}
)
