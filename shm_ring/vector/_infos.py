"""The environments' infos as one dict of arrays, by the installed Gymnasium's own rules."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from ._failures import blame

REFUSALS = AttributeError, LookupError, TypeError, ValueError, OverflowError


class _Batch:
    """As much of a vector environment as `_add_info` needs."""

    _add_info: Any = gymnasium.vector.VectorEnv._add_info

    def __init__(self, count: int) -> None:
        self.num_envs = count


def batch_infos(reports: dict[int, Sequence[Any]], ids: Sequence[int]) -> dict[str, Any]:
    infos: dict[str, Any] = {}
    if reports:
        batch = _Batch(len(ids))
        for row, index in enumerate(ids):
            for info in reports.get(index, ()):
                try:
                    infos = batch._add_info(infos, info, row)
                except REFUSALS as error:
                    raise blame(error, index, " Its info does not batch with the others.") from None
    return infos
