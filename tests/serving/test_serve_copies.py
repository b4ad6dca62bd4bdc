"""The streaming copy that large weights take."""

import numpy as np
import pytest
import torch

import shm_ring
from shm_ring import _core


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 127, 128, 4096, 100_001])
def test_it_copies_every_byte_and_no_other(size):
    source = np.random.default_rng(0).integers(1, 256, size + 3, np.uint8)[3:]
    for offset in range(0, 65, 7):
        memory = np.zeros(size + 128, np.uint8)
        _core.copy_uncached(memory[offset : offset + size], source)
        assert np.array_equal(memory[offset : offset + size], source)
        assert np.count_nonzero(memory) == size


def test_large_weights_arrive_whole_and_load_hooks_still_run():
    def negate(state, prefix, *_):
        state[prefix + "weight"] = -state[prefix + "weight"]

    def build():
        return torch.nn.Sequential(torch.nn.Linear(701, 701), torch.nn.Linear(701, 701))

    served, learner, row = build(), build(), torch.linspace(-1, 1, 701)
    served[1]._register_load_state_dict_pre_hook(negate)
    with shm_ring.serve(served, example=row, device="cpu") as server, torch.no_grad():
        server.update(learner)
        learner[1].weight.neg_()
        np.testing.assert_allclose(server.client()(row), learner(row), atol=1e-5)


@pytest.mark.parametrize("width", [4, 701])
def test_a_learner_can_free_its_weights_after_an_update_and_cannot_send_them_then(width):
    learner, row = torch.nn.Linear(width, width), torch.ones(width)
    expected = learner(row).detach()
    with shm_ring.serve(learner, example=row, device="cpu", in_process=True) as server:
        server.update(learner)
        learner.weight.untyped_storage().resize_(0)
        with pytest.raises(shm_ring.SpecError, match="'weight' has no memory"):
            server.update(learner)
        np.testing.assert_allclose(server.client()(row), expected, atol=1e-5)
