"""One call of the model: from a batch's columns to its reply's, with state and params between."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._errors import SpecError
from ..._records.example import read_example
from ..._records.spec import Spec
from .._config import WorkerConfig
from ..backends._tensors import OutputChecker, repeated, tensors_of
from ._memory import ClientState


class Forward:
    """Takes a tensor for each field of the request and, if there is a `memory`, the positions."""

    reply: Spec
    _reply_layout: OutputChecker

    def __init__(self, model: Any, config: WorkerConfig, device: torch.device) -> None:
        self.model = model
        self.request = config.request.spec
        self.memory = ClientState(config, device) if config.state or config.params else None
        # One row of each column, for whatever is not a client's request.
        self.filler = tensors_of(config.request, device)
        if self.memory:
            self.filler.append(torch.tensor(self.memory.scratch, device=device))

    def __call__(self, columns: list[torch.Tensor]) -> list[torch.Tensor]:
        rows = columns[0].shape[0]
        output, state = self._call_model(columns)
        replies = self._reply_layout.check(output, rows)
        memory = self.memory
        if memory and memory.state and memory.state_layout:
            # Last, so that any error leaves the state unchanged.
            memory.state.put(columns[-1], memory.state_layout.check(state, rows))
        return replies

    def _call_model(self, columns: list[torch.Tensor]) -> tuple[Any, Any]:
        inputs = columns[0] if self.request.tree is None else self.request.unflatten(columns)
        memory = self.memory
        if memory is None:
            return self.model(inputs), None
        extras = {"params": memory.params.take(columns[-1])} if memory.params else {}
        if not memory.state:
            return self.model(inputs, **extras), None
        result = self.model(inputs, state=memory.state.take(columns[-1]), **extras)
        if not isinstance(result, tuple | list) or len(result) != 2:
            got = type(result).__name__
            raise SpecError(f"with state=, the model must return (output, state), got {got}")
        return result[0], result[1]

    def restore_filler(self) -> None:
        """Keep the filler's state at its default, or a step count in it would grow for ever."""
        if self.memory and self.memory.state:
            self.memory.state.restore_one(self.memory.scratch)

    def survey(self, sizes: tuple[int, int]) -> Spec:
        """Learn the reply's layout from dry runs at two batch sizes."""
        try:
            return self._dry_run(sizes)
        except Exception as error:
            fields = ", ".join(map(str, self.request.fields[:8]))
            error.add_note(
                "This was a dry run on the values of example=. The model gets them as one "
                f"argument, with a leading axis and the example's own dtypes: {fields}"
            )
            raise

    def _dry_run(self, sizes: tuple[int, int]) -> Spec:
        output, _ = self._call_model([repeated(row, sizes[0]) for row in self.filler])
        self.reply = read_example("the model's output", _blank_row(output)).spec
        self._reply_layout = OutputChecker("output", self.reply)
        self._reply_layout.check(output, sizes[0])
        for rows in reversed(sizes):
            self([repeated(row, rows) for row in self.filler])
            self.restore_filler()
        return self.reply


def _blank_row(output: Any) -> Any:
    """Return an example of one row, nested as the batch is."""
    if isinstance(output, Mapping):
        return {key: _blank_row(value) for key, value in output.items()}
    if isinstance(output, tuple | list):
        rows = [_blank_row(value) for value in output]
        return output._make(rows) if hasattr(output, "_make") else tuple(rows)
    if not isinstance(output, torch.Tensor):
        got = type(output).__name__
        raise SpecError(f"the model must return tensors, or dicts and tuples of them, got {got}")
    dtype = torch.float32 if output.dtype is torch.bfloat16 else output.dtype
    return np.broadcast_to(torch.zeros((), dtype=dtype).numpy(), tuple(output.shape[1:]))
