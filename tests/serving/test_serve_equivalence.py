"""Served replies equal a local unbatched run, whatever clients do and however they are batched."""

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from serving.models import DEVICES, assert_close, threaded

import shm_ring

from support import PATIENCE

CLIENTS = 3
STATE = {"h": np.full(5, 0.25, np.float32), "steps": np.int64(0)}
PARAMS = np.linspace(-1, 1, 10, dtype=np.float32).reshape(5, 2)
POISON = 99.0

who = st.integers(0, CLIENTS - 1)
sizes = st.integers(0, 3)


class Controller(torch.nn.Module):
    def __init__(self, can_fail):
        super().__init__()
        self.can_fail = can_fail
        self.cell = torch.nn.GRUCell(4, 5)

    def forward(self, x, state, params):
        h = self.cell(x, state["h"])
        action = torch.bmm(h[:, None], params)[:, 0]
        state["steps"] += 1
        params.zero_()  # neither these nor the state are the batcher's own
        if self.can_fail and (x == POISON).any():
            raise ValueError("poisoned")
        return (action, state["steps"]), {"h": h, "steps": state["steps"]}


class Position:
    """What one row position should hold."""

    def __init__(self):
        self.params = PARAMS
        self.reset()

    def reset(self):
        self.state, self.is_known = STATE, True

    def step(self, model, x):
        def batch(value):
            return torch.tensor(value)[None]

        with torch.no_grad():
            (action, steps), state = model(
                batch(x), {key: batch(v) for key, v in self.state.items()}, batch(self.params)
            )
        self.state = {key: value[0].numpy() for key, value in state.items()}
        return action[0].numpy(), steps[0].numpy()


class Clients(RuleBasedStateMachine):
    def __init__(self, server, model, rows):
        super().__init__()
        self.server, self.model, self.rows = server, model, rows
        self.random = np.random.default_rng(0)
        self.clients = [server.client() for _ in range(CLIENTS)]
        self.positions = [self.fresh() for _ in range(CLIENTS)]

    def fresh(self):
        return [Position() for _ in range(self.rows or 1)]

    def draw(self, size, *shape):
        return self.random.normal(size=(size if self.rows else 1, *shape)).astype(np.float32)

    def sent(self, array):
        return array if self.rows else array[0]

    def received(self, array):
        return array if self.rows else array[None]

    def refuses(self, i, call, *args):
        if all(position.is_known for position in self.positions[i]):
            return False
        with pytest.raises(RuntimeError, match=r"reset\(\)"):
            call(*args)
        return True

    @rule(asks=st.dictionaries(who, sizes, min_size=1), victim=st.integers(0, 4 * CLIENTS))
    def ask_together(self, asks, victim):
        flights, poisoned = [], None
        for i, size in asks.items():
            x = self.draw(size, 4)
            if self.refuses(i, self.clients[i], self.sent(x)):
                continue
            if i == victim and len(x) and self.model.can_fail:
                x[-1, 0], poisoned = POISON, i
            flights.append((i, x, self.clients[i].submit(self.sent(x))))
        for i, x, pending in flights:
            try:
                actions, steps = map(self.received, pending.result(timeout=PATIENCE))
            except shm_ring.RemoteError:
                assert i == poisoned
                continue
            assert i != poisoned and actions.shape == (len(x), 2)
            for row in range(len(x)):
                action, step = self.positions[i][row].step(self.model, x[row])
                assert_close(actions[row], action)
                assert steps[row] == step

    @rule(i=who, size=sizes, mask=st.none() | st.lists(st.booleans(), min_size=3, max_size=3))
    def give_up_and_reset(self, i, size, mask):
        x = self.draw(size, 4)
        if not self.refuses(i, self.clients[i], self.sent(x)):
            self.clients[i].submit(self.sent(x))
            for position in self.positions[i][: len(x)]:
                position.is_known = False
        self.reset(i, mask)

    @rule(i=who, mask=st.none() | st.lists(st.booleans(), min_size=1, max_size=3))
    def reset(self, i, mask):
        self.clients[i].reset(mask and self.sent(mask))
        for position, chosen in zip(self.positions[i], mask or [True] * 3, strict=False):
            if chosen:
                position.reset()

    @rule(i=who, size=sizes)
    def set_params(self, i, size):
        theta = self.draw(size, 5, 2)
        self.clients[i].set_params(self.sent(theta))
        for row, position in enumerate(self.positions[i]):
            position.reset()
            position.params = theta[row] if row < len(theta) else position.params

    @rule(i=who)
    def get_state(self, i):
        if not self.refuses(i, self.clients[i].get_state):
            for key, value in self.clients[i].get_state().items():
                assert_close(self.received(value), [p.state[key] for p in self.positions[i]])

    @rule(i=who)
    def leave_the_seat_to_another(self, i):
        self.clients[i].close()
        self.clients[i], self.positions[i] = self.server.client(), self.fresh()

    @rule()
    def update(self):
        self.model.cell.bias_ih.data = torch.from_numpy(self.draw(1, 15)[0])
        self.server.update(self.model)

    def teardown(self):
        for client in self.clients:
            client.close()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("rows", [None, 3])
def test_served_equals_local(device, cuda_graphs, rows):
    torch.manual_seed(0)
    # A graph can hold no test of the input's values.
    model = Controller(can_fail=not (cuda_graphs and device == "cuda"))
    with threaded(
        model,
        device=device,
        state=STATE,
        params=PARAMS,
        clients=CLIENTS,
        rows=rows,
        max_batch=7,
        max_wait=0.001,
        cuda_graphs=cuda_graphs,
    ) as server:
        run_state_machine_as_test(
            lambda: Clients(server, model, rows),
            settings=settings(max_examples=20, stateful_step_count=40),
        )
        assert server.stats()["requests"] > server.stats()["batches"] > 20
