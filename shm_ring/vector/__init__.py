"""Gymnasium environments that step in worker processes: a replacement for `AsyncVectorEnv`.

The modules, each of which uses only those before it:

    _pickling, _failures        what crosses between processes: objects, and exceptions
    _memory, _spaces            the shared file, and how spaces map to arrays in it
    _signals                    what ends a worker
    _calls, _rules, _worker     a worker: what it does to an environment, and its command loop
    _process, _task             the owner's hold on one worker, and on one command
    _checkpoint, _engine        restarts; and waiting, deaths and closing, for all workers
    _pool                       batches of arguments as commands, and rows as batches
    _arguments, _infos, _sent, _device, _env    the Gymnasium face; `shm_ring.sb3` is the other
"""

from ._env import VectorEnv

VectorEnv.__module__ = __name__

__all__ = ["VectorEnv"]
