"""`python -m tests.simulator COMMAND...` runs a command on the simulator, and fails on a race."""

import signal
import subprocess
import sys

from . import simulated

# An interrupt reaches the command too, which then has time to clean up.
signal.signal(signal.SIGINT, lambda *_: None)
with simulated() as machine:
    status = subprocess.run(sys.argv[1:]).returncode
    races = machine.races()
sys.exit(races or status)
