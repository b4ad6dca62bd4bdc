import gc

import pytest

from support import segments, wait_until


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture(scope="module")
def cpu_batcher():
    """Holds a model, so that a file's tests share one batcher and its slow start."""
    torch = pytest.importorskip("torch")
    import shm_ring

    before = segments()
    model = shm_ring.share(torch.nn.Linear(1, 1), device="cpu", threads=1)
    yield
    del model
    gc.collect()
    wait_until(lambda: segments() <= before, 5)
