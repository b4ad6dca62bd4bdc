"""Gymnasium environments that step in worker processes: a replacement for `AsyncVectorEnv`.

The modules, each of which uses only those before it:

    _pickling, _failures   what crosses between processes: objects, and exceptions
    _memory, _spaces       the shared file, and how spaces map to arrays in it
    _rules, _worker        a worker: how each library steps an environment, and the command loop
    _process, _task        the owner's hold on one worker, and on one command
    _checkpoint            what a dead worker's successor must know
    _engine, _pool         tasks of all workers: waiting, deaths and closing; and batches as tasks
    _arguments, _infos     Gymnasium's rules for what goes in, and for infos
    _device, _env          the Gymnasium face; `shm_ring.sb3` is the other
"""

from ._env import VectorEnv

VectorEnv.__module__ = __name__

__all__ = ["VectorEnv"]
