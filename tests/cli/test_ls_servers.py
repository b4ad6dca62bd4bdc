"""`shm-ring ls` on a server with methods and ragged fields, and on a plain terminal."""

import json
import os
import sys

import pytest

import shm_ring
from shm_ring import Args, Ragged

from support import run

LS = [sys.executable, "-m", "shm_ring", "ls", "--interval", "0.01"]


class Model:
    def __call__(self, tokens, prompt):
        assert "?" not in prompt
        return tokens

    def value(self, x):
        return x > 0


def test_methods_ragged_fields_and_failures_are_shown():
    example = Args(Ragged(0, max=9), prompt=Ragged(str, max=2000))
    options = {"methods": {"value": 0.0}, "backend": "numpy", "in_process": True}
    with shm_ring.serve(Model(), example=example, **options) as server:
        with pytest.raises(shm_ring.RemoteError):
            server.client()([1], prompt="?")
        text, (report,) = run(LS).stdout, json.loads(run([*LS, "--json"]).stdout)
    assert (
        "request 0: up to 9 of int64 () prompt: str, up to 2,000 bytes reply up to 9 of int64 () "
        "method value request float64 () reply bool ()"
    ) in " ".join(text.split())
    assert "1 requests, 0 batchers replaced" in text
    assert list(report["layout"]) == ["request", "reply", "value.request", "value.reply"]
    assert report["layout"]["reply"][0]["max"] == 9


@pytest.mark.parametrize(
    "variables",
    [
        {"PYTHONIOENCODING": "latin-1"},
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    ],
)
def test_a_name_that_the_terminal_cannot_show_is_escaped(variables):
    with shm_ring.Ring({"\N{GREEK SMALL LETTER OMEGA}": 0.0}):
        assert "\\u03c9: float64" in run(LS, env=os.environ | variables).stdout
