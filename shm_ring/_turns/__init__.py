"""Greenlets that take turns wherever one of them waits in this package.

Every wait of the extension asks whether its thread has a scheduler, and if so calls that in place
of sleeping; see csrc/python/endpoint/turns.h. A loop in Python that polls calls `_core.pause`.

    waits.py          what the greenlets of one thread wait for
    scheduler.py      runs the tasks of a pool's worker
    torch_modes.py    keeps each of those tasks in its own modes of torch
    under_gevent.py   leaves the running to gevent's hub
"""
