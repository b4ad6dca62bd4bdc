"""What the tests' workers do."""

import logging
import os
import subprocess
import sys

from shm_ring._process import exit


def divide(link, number):
    while True:
        link.send(number / link.recv())


def start_helper(link):
    helper = subprocess.Popen(["sleep", "1000"])
    link.send(helper.pid)
    helper.wait()


def log_file(link, descriptor):
    logging.getLogger("jobs").info("%s %s", os.read(descriptor, 99).decode(), os.environ["WHOM"])


def note_at_exit(path, ending):
    exit.ensure(lambda: path.write_text(str(exit.is_failing())), exit.Step.LEAVE_SEATS)
    if ending == "raise":
        raise ValueError
    sys.exit(ending)
