"""The check of batching: whether a model's reply to one request depends on the rest of its batch.

`_probes` makes up the rows, `_compare` says what counts as the same reply, and `_check` runs the
tests. All of it works on NumPy arrays, and knows a model only as a `Subject`.
"""

from ._check import Finding, check_batching
from ._compare import differ
from ._probes import Probes, RealProbes, Row, are_equal, made_up_probes
from ._summaries import Summaries

__all__ = [
    "Finding",
    "Probes",
    "RealProbes",
    "Row",
    "Summaries",
    "are_equal",
    "check_batching",
    "differ",
    "made_up_probes",
]
