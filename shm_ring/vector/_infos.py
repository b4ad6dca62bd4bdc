"""The environments' infos as one dict of arrays, by the installed Gymnasium's own rules."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from ._failures import blame

REFUSALS = AttributeError, LookupError, TypeError, ValueError, OverflowError
_NUMBERS = {int, float, bool, *(np.dtype(char).type for char in "bhilBHILefd")}


class _Batch:
    """As much of a vector environment as `_add_info` needs."""

    _add_info: Any = gymnasium.vector.VectorEnv._add_info

    def __init__(self, count: int) -> None:
        self.num_envs = count


def batch_infos(reports: dict[int, Sequence[Any]], ids: Sequence[int]) -> dict[str, Any]:
    all_report = len(reports) >= len(ids) and all(map(reports.__contains__, ids))
    if all_report and (infos := _batch_numbers([reports[index] for index in ids])):
        return infos
    batch, infos = _Batch(len(ids)), {}
    for row, index in enumerate(ids):
        for info in reports.get(index, ()):
            try:
                infos = batch._add_info(infos, info, row)
            except REFUSALS as error:
                raise blame(error, index, " Its info does not batch with the others.") from None
    return infos


def _batch_numbers(reports: list[Sequence[Any]]) -> dict[str, Any] | None:
    """A key at a time, if every environment gave the same keys, each with one type of number."""
    infos = [report[0] for report in reports if len(report) == 1 and type(report[0]) is dict]
    if len(infos) < len(reports) or len(set(map(tuple, infos))) > 1:
        return None
    batch: dict[str, Any] = {}
    everyone = np.ones(len(infos), bool)
    for key, values in zip(infos[0], zip(*map(dict.values, infos), strict=True), strict=True):
        kind, *others = set(map(type, values))
        is_plain = type(key) is str and key != "final_obs" and not key.startswith("_")
        if others or kind not in _NUMBERS or not is_plain:
            return None
        try:
            batch[key], batch[f"_{key}"] = np.array(values, kind), everyone.copy()
        except OverflowError:
            return None
    return batch
