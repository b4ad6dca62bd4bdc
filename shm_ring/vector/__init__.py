"""Gymnasium environments that step in worker processes.

`VectorEnv` replaces `gymnasium.vector.AsyncVectorEnv`, and `make_vec` replaces
`gymnasium.make_vec`. For Stable-Baselines3, use `shm_ring.sb3`.
"""

# The modules, each of which uses only those before it:
#
#   _failures                   naming the environment that an exception concerns
#   _memory, _spaces            the shared file, and how spaces map to arrays in it
#   _makers, _known             keeping environments apart: copied functions, and who may share
#   _calls, _rules, _closing    what a worker does to an environment
#   _worker                     a worker's command loop
#   _openmp                     keeping the policy's idle threads off the workers' cores
#   _task, _handle              the owner's hold on one command, and on one worker
#   _checkpoint, _engine        restarts; and starting, waiting and deaths, for all workers
#   _batch                      batches of arguments as commands, and rows as batches
#   _arguments, _infos, _sent, _device, _env    `VectorEnv`; `shm_ring.sb3` is on the same engine
#   _make                       `make_vec`

from ._env import VectorEnv
from ._make import make_vec

VectorEnv.__module__ = __name__

__all__ = ["VectorEnv", "make_vec"]
