"""A few seconds of what `make soak` does for ten minutes."""

import re
import sys

import pytest

from support import ROOT, run

pytestmark = pytest.mark.slow


def test_a_short_soak():
    output = run([sys.executable, ROOT / "tests/soak.py", "--seconds", 4, "--actors", 8]).stdout
    assert re.search(r"in all: right [1-9][\d,]+, wrong 0, lost 0, repeated 0, ", output)
    assert re.search(r"in all: .* kills [1-9].* batchers killed [1-9]", output)
    assert output.endswith("passed\n")


def test_a_short_soak_of_a_shared_model_in_a_pool():
    output = run([sys.executable, ROOT / "tests/soak_sharing.py", "--seconds", 2]).stdout
    assert re.search(r"in all: .*right [1-9]", output) and output.endswith("passed\n")
