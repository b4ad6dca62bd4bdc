"""The examples that call a served model as they would call the model."""

import pytest
from test_transport_examples import numbers, run_example


@pytest.mark.slow
def test_self_play_learns_to_beat_a_random_player():
    pytest.importorskip("torch")
    output, _ = run_example("self_play.py --rounds 2 --games 32 --simulations 20 --device cpu")
    wins, losses = numbers(output, "after: wins #%, loses #%")
    assert numbers(output, "before: wins #%")[0] < 60 and wins > 70 and losses < 20
    assert numbers(output, "# moves/s")[0] > 0
