"""Between specs and tensors."""

from typing import Any

import numpy as np
import torch

from ..._errors import SpecError
from ..._records.example import Example
from ..._records.spec import Field, Spec
from ..._records.tree import where


def dtype_of(field: Field) -> torch.dtype:
    return torch.from_numpy(np.empty(0, field.dtype)).dtype


def check_dtypes(argument: str, spec: Spec) -> None:
    for field in spec.fields:
        try:
            dtype_of(field)
        except TypeError:
            raise SpecError(
                f"{argument}: {where(field.name)}: torch has no {field.dtype}"
            ) from None
        if argument != "example" and field.dtype.kind == "u" and field.dtype.itemsize > 1:
            raise SpecError(f"{argument}: {where(field.name)}: torch cannot index {field.dtype}")


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def tensors_of(example: Example, device: torch.device) -> list[torch.Tensor]:
    return [torch.tensor(value, device=device) for value in example.values]


def repeated(row: torch.Tensor, rows: int) -> torch.Tensor:
    return row.expand(rows, *row.shape).clone(memory_format=torch.contiguous_format)


class OutputChecker:
    """Checks what a model returned against a spec."""

    def __init__(self, what: str, spec: Spec) -> None:
        self._what = what
        self._spec = spec
        self._expected = [(field, dtype_of(field)) for field in spec.fields]

    def check(self, value: Any, rows: int) -> list[torch.Tensor]:
        """Return its tensors, with bfloat16 widened to float32, or raise SpecError."""
        try:
            tensors = self._spec.flatten(value)
            for i, (field, dtype) in enumerate(self._expected):
                tensor = tensors[i]
                if not is_dense(tensor):
                    got = getattr(tensor, "layout", type(tensor).__name__)
                    raise SpecError(f"{where(field.name)}: expected a dense tensor, got {got}")
                if tensor.dtype is torch.bfloat16 and dtype is torch.float32:
                    tensor = tensors[i] = tensor.float()
                if tensor.dtype is not dtype or tensor.shape != (rows, *field.shape):
                    raise SpecError(
                        f"{where(field.name)}: expected {dtype} {(rows, *field.shape)}, "
                        f"batch-first, got {tensor.dtype} {tuple(tensor.shape)}"
                    )
        except SpecError as error:
            raise SpecError(f"the model's {self._what} for {rows} rows: {error}") from None
        return tensors
