"""Random operators: which ones are known, and fixed values that stand in for their draws."""

# mypy: allow-untyped-calls
from collections.abc import Callable
from typing import Any

import torch

from ...serving.backends._torch_private import OperatorMode, named_arguments, operator_name


def _likeliest(given: dict[str, Any]) -> Any:
    weights, count = given["self"], given["num_samples"]
    return weights.argmax(-1, keepdim=True) if given.get("replacement") else weights.topk(count)[1]


def _near_the_mean(given: dict[str, Any]) -> Any:
    return given.get("mean", 0) + 0.4 * given.get("std", 1)


def _first_argument(given: dict[str, Any]) -> Any:
    return next(iter(given.values()))


# Each is a function of the distribution's parameters, so that whatever changes those changes it.
STAND_INS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "multinomial": _likeliest,
    "normal": _near_the_mean,
    "bernoulli": lambda given: given.get("p", given["self"]),
    **dict.fromkeys(("poisson", "_standard_gamma", "_sample_dirichlet"), _first_argument),
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like"), lambda given: 0.4),
    **dict.fromkeys(("uniform", "exponential", "cauchy", "log_normal"), lambda given: 0.4),
    **dict.fromkeys(("randint", "randint_like"), lambda given: given.get("low", 0)),
    "random": lambda given: given.get("from", 0),
}
_CHOICES = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial"}


class WithoutDraws(OperatorMode):
    """Makes a program deterministic, so that runs of different sizes can be compared.

    A choice can come out the same from scores that differ, so `scores` collects those too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[torch.Tensor] = []

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name, result = operator_name(operator), operator(*args, **kwargs)
        if name in _CHOICES and args[0].is_floating_point():
            self.scores.append(args[0].clone())
        if name in STAND_INS:
            value = STAND_INS[name](named_arguments(operator, args, kwargs))
            result.copy_(value) if isinstance(value, torch.Tensor) else result.fill_(value)
        return result
