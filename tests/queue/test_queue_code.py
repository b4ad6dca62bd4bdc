"""The codec for code and the remote error, as a worker uses them over a queue."""

import multiprocessing

import numpy as np
import pytest

from shm_ring import Queue
from shm_ring._objects import code
from shm_ring._objects.errors import Failure

from support import PATIENCE, running


def work(tasks, results):
    for task in iter(tasks.get, None):
        try:
            results.put(code.with_code(task()))
        except Exception as error:
            results.put(Failure.of(error))


def test_a_closure_travels_with_its_data_and_its_error_comes_back_as_itself():
    class Refused(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def refuse():
        raise Refused(1, 2)

    tasks, results = Queue(), Queue()
    code.name_classes()
    with running(work, tasks, results):
        array, (near, far) = np.frombuffer(bytes(9000)), multiprocessing.Pipe()
        tasks.put(code.with_code(lambda: (far.send("through"), array.flags.writeable, Refused)))
        assert results.get(timeout=PATIENCE) == (None, True, Refused) and near.recv() == "through"
        tasks.put(code.with_code(refuse))
        failure = results.get(timeout=PATIENCE)
        with pytest.raises(Refused, match="1 and 2"):
            raise failure.rebuild()
        assert "in refuse" in failure.trace
