"""State, params and padding: the cases that random mixing does not reach."""

import numpy as np
import pytest
import torch
from serving.models import DEVICES, Gate, assert_close, column, count, threaded

import shm_ring
from shm_ring.serving.backends._host import bucket


def test_masks_add_up_and_wait_for_their_row():
    with threaded(count, example=0, state=100, rows=3) as server, server.client() as policy:
        assert policy([1, 2, 3]).tolist() == [101, 102, 103]
        policy.reset([True, False, False])
        policy.reset(np.array([False, False, True]))
        assert policy([5]).tolist() == [105]
        assert policy.get_state().tolist() == [105, 102, 100]
        assert policy([1, 1, 1]).tolist() == [106, 103, 101]


@pytest.mark.parametrize("mask", [[0, 1], [[True]], [True] * 4, True])
def test_a_mask_is_boolean_and_fits_the_rows(mask):
    with threaded(count, example=0, state=0, rows=3) as server, server.client() as policy:
        policy([1, 2, 3])
        with pytest.raises(shm_ring.SpecError, match="mask"):
            policy.reset(mask)
        assert policy.get_state().tolist() == [1, 2, 3]


def test_after_a_timeout_the_state_is_unknown_until_reset():
    gate = Gate(count)
    with threaded(gate, example=0, state=0) as server, server.client() as policy:
        assert policy(5) == 5
        with gate.holding(server.client(), 0), pytest.raises(shm_ring.Timeout):
            policy(1, timeout=0.02)
        for call in (lambda: policy(1), policy.get_state, lambda: policy(1)):
            with pytest.raises(RuntimeError, match=r"reset\(\)"):
                call()
        policy.reset()
        assert policy(7) == 7


def test_a_result_that_is_tried_again_keeps_the_state_known():
    gate = Gate(count)
    with threaded(gate, example=0, state=0) as server, server.client() as policy:
        with gate.holding(policy, 2) as pending, pytest.raises(shm_ring.Timeout):
            pending.result(timeout=0.01)
        assert (pending.result(), policy(3)) == (2, 5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, a, b: (x[:, None], (a, b)),
        lambda x, a, b: (x, (a, b.float())),
        lambda x, a, b: (x, (a,)),
        lambda x, a, b: x,
        lambda x, a, b: (x.to_sparse(), (a, b)),
    ],
    ids=["output", "state dtype", "state nesting", "no state", "sparse"],
)
def test_a_wrong_layout_leaves_the_state_unchanged(spoil):
    def model(x, state):
        a, b = state[0] + 1, state[1] + 1
        return spoil(x, a, b) if x.any() else (x, (a, b))

    with threaded(model, example=0, state=(0, 10)) as server, server.client() as policy:
        policy(0)
        with pytest.raises(shm_ring.RemoteError):
            policy(1)
        assert policy.get_state() == (1, 11)


@pytest.mark.parametrize("rows", [None, 2])
def test_params_need_no_state_and_have_a_leading_axis_exactly_with_rows(rows):
    def model(x, params):
        return x * params["gain"].sum(1)

    one, many = {"gain": [2.0, 3.0]}, {"gain": [[2.0, 3.0]]}
    right, wrong, request = (many, one, [1.0]) if rows else (one, many, 1.0)
    with threaded(model, example=0.0, params={"gain": np.ones(2)}, rows=rows) as server:
        policy, other = server.client(), server.client()
        with pytest.raises(shm_ring.SpecError, match="gain"):
            policy.set_params(wrong)
        assert policy(request) == 2
        policy.set_params(right)
        policy.reset()
        assert (policy(request), other(request)) == (5, 2)
        with pytest.raises(RuntimeError, match="state="):
            policy.get_state()


def test_a_plain_server_has_no_params():
    with threaded(torch.neg, example=0.0) as server, pytest.raises(RuntimeError, match="params="):
        server.client().set_params(1.0)


def test_different_params_share_a_batch():
    gate = Gate(lambda x, params: x * params)
    with threaded(gate, example=0, params=1) as server:
        clients = [server.client() for _ in range(5)]
        for i, client in enumerate(clients):
            client.set_params(i)
        with gate.holding(server.client(), 0):
            flights = [client.submit(10) for client in clients]
        assert [pending.result() for pending in flights] == [0, 10, 20, 30, 40]
        assert gate.sizes[-1] == 5


def test_buckets_are_powers_of_two_up_to_max_batch():
    assert [bucket(rows, 6) for rows in range(1, 7)] == [1, 2, 4, 4, 6, 6]


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_pad_with_the_examples_values(device):
    def total(x):
        return x.sum().expand(len(x)), torch.full_like(x, len(x))

    options = {"rows": 6, "clients": 1, "cuda_graphs": True, "check_batching": False}
    with threaded(total, example=100, device=device, **options) as server:
        policy = server.client()
        for rows in 6, 3, 1, 5, 4, 2:
            sums, sizes = policy([1] * rows)
            assert sizes.tolist() == [bucket(rows, 6)] * rows
            assert sums.tolist() == [rows + 100 * (bucket(rows, 6) - rows)] * rows


@pytest.mark.parametrize("device", DEVICES)
def test_the_state_of_padding_never_advances(device):
    # Or a step count that indexes a table would run off its end.
    def oldest(x, state):
        return state.max().expand(len(x)), state + 1

    options = {"rows": 3, "cuda_graphs": True, "check_batching": False}
    with threaded(oldest, example=0, state=0, device=device, **options) as server:
        policy = server.client()
        for _ in range(5):
            policy.reset()
            assert policy([0, 0, 0]).tolist() == [0, 0, 0]


def test_each_dry_run_sees_the_example_and_the_defaults():
    seen = set()

    def model(x, state, params):
        seen.update(zip(x.tolist(), state.tolist(), params.tolist(), strict=True))
        return column(0, x.add_(1)), state + 1

    threaded(model, example=7, state=8, params=9, check_batching=False).close()
    assert seen == {(7, 8, 9)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_model_may_alter_its_input_in_place(device, cuda_graphs):
    def model(x):
        return x.unsqueeze_(1).mul_(2)

    with threaded(model, example=1.0, rows=3, cuda_graphs=cuda_graphs, device=device) as server:
        policy = server.client()
        for _ in range(3):
            assert_close(policy([1, 2, 3]), [[2], [4], [6]])


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_no_gradient_leaks_from_one_batch_into_the_next(cuda_graphs):
    def slope(x):
        with torch.enable_grad():
            x.requires_grad_().square().sum().backward()
        return x.grad

    with threaded(slope, example=1.0, cuda_graphs=cuda_graphs) as server:
        policy = server.client()
        assert [policy(x) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
