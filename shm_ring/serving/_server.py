"""Where pickles from release 0.1.0 look for `Server`."""

from .owner._server import Server

__all__ = ["Server"]
