"""A job's first process. It stops the job when its standard input closes."""

import gc
import importlib
import json
import os
import signal
import sys
import threading

from ..isolate import exit_on_sigterm
from ..job import Job


def _stop_at_end_of_input(descriptor: int) -> None:
    os.read(descriptor, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    exit_on_sigterm()
    threading.Thread(target=_stop_at_end_of_input, args=(os.dup(0),), daemon=True).start()

    from ..policies import probes

    job = Job(*json.loads(sys.argv[1]))
    server = importlib.import_module(f".{job.server}", __package__)
    if job.start_method == "fork" and not job.synthetic:
        importlib.import_module("gymnasium")  # or each actor would load a copy of its own
    gc.freeze()  # or one full collection in a forked actor would copy 40 MB of torch's objects
    server.run(job._replace(probes=probes(job.workload)))
    sys.exit("an actor ended")
