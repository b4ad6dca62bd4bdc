"""max_wait=None, on a simulated clock."""

from pathlib import Path

import pytest

from support import ROOT, run

ANY, HALF, ALL = range(3)

# The rates under each quorum, and the one to settle on. They make every change-over.
PHASES = [
    ((100, 80, 80), ANY),
    ((100, 130, 110), HALF),
    ((100, 110, 130), ALL),
    ((130, 80, 100), ANY),
    ((100, 80, 130), ALL),
    ((100, 130, 100), HALF),
]
LAST_PHASE = {
    "steady": ((100, 102, 103), ANY),  # waiting has to be clearly faster
    "random": ((100, 95, 92), ANY),  # a light load, which waiting only slows
}


@pytest.mark.parametrize("load", LAST_PHASE)
def test_it_follows_the_fastest_quorum_and_shrugs_off_one_slow_batch(load, tmp_path):
    phases = [*PHASES, LAST_PHASE[load]]
    program, core = tmp_path / "simulation", ROOT / "csrc"
    simulation = Path(__file__).with_name("tuner_simulation.c")
    run(["cc", "-std=c11", "-I", core, simulation, core / "channel/tuner.c", "-o", program, "-lm"])
    rates = [rate for rates, _ in phases for rate in rates]
    *lines, service_ms = run([program, load, *rates]).stdout.splitlines()
    for line, (rates, best) in zip(lines, phases, strict=True):
        assert float(line.split()[best]) > 0.9, rates
    assert float(service_ms) < 2
