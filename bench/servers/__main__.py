"""A job's first process. It stops the job when its standard input closes."""

import gc
import importlib
import json
import sys

from ..job import Job
from ..program import end_with_input

if __name__ == "__main__":
    end_with_input()

    from ..policies import probes

    job = Job(*json.loads(sys.argv[1]))
    server = importlib.import_module(f".{job.server}", __package__)
    if job.start_method == "fork" and not job.synthetic:
        importlib.import_module("gymnasium")  # or each actor would load a copy of its own
    gc.freeze()  # or one full collection in a forked actor would copy 40 MB of torch's objects
    server.run(job._replace(probes=probes(job.workload)))
    sys.exit("an actor ended")
