"""Watching a call's use of torch. Each function becomes a line, and each operator is vetted."""

# mypy: allow-untyped-calls
import sys
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...serving.backends import _torch_private
from ...serving.backends._torch_private import (
    OperatorMode,
    named_arguments,
    operator_name,
    storage_id,
)
from ...serving.backends._torch_probing import tensors_in
from . import _source
from ._reads import Reads
from ._sampling import STAND_INS
from ._trust import words
from ._verdict import GRADIENTS, Unservable, Verdict

# What these return follows from a tensor's shape and dtype alone.
_METADATA = words("""
    size dim ndim ndimension shape numel nelement __len__ dtype device layout type element_size
    is_cuda is_cpu is_meta is_mps is_sparse is_nested is_quantized is_mkldnn is_floating_point
    is_complex is_contiguous is_leaf requires_grad result_type get_device is_same_size
""")
_REFUSED = {"as_strided", "grad", "set_", "cuda", "share_memory_", "pin_memory", "backward"}
_LOOKUPS = {"embedding", "embedding_bag", "__getitem__", "index_select"}
# These read a value only to check their arguments. `__bool__` is judged by its caller.
_MAY_READ_VALUES = {"__bool__", "one_hot", "multinomial", "normal", "bernoulli", "poisson"}
_MOST_LINES = 5000
_TO_PYTHON = "it turns a tensor into a Python value"


class Recorder(TorchFunctionMode):
    """Enter it, and its `operators`, around the call."""

    def __init__(self, inputs: list[torch.Tensor], reads: Reads, verdict: Verdict) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.integers: list[int] = []
        self.functions: list[str] = []
        self.assertions: list[str] = []
        self.weights: list[torch.Tensor] = []  # the tensors of Python state that the lines use
        self.computed_with: set[int] = set()  # the ids of those that are not only looked up in
        self.touched: set[int] = set()  # the inputs that any function was given
        self.operators = _Operators(self, verdict)
        self.current = ""  # the name of the function that is running
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}
        self._names = {id(tensor): f"x{index}" for index, tensor in enumerate(inputs)}
        self._results: list[torch.Tensor] = []  # kept, so that no id is used twice
        self._reads, self._verdict = reads, verdict
        self._guarded: set[int] = set()
        self._from_inputs = set(map(storage_id, inputs))  # storages whose values depend on those
        self.sizes: dict[str, int] = {}  # of each result that does
        functions, operators, *rest = _torch_private.modes_in_force()
        self._modes = functions, operators + 1, *rest  # as they are while this one has a function
        self.owners = {storage_id(tensor): "an argument" for tensor in inputs}

    def name_of(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            if id(tensor) not in self._reads.tensors:
                raise Unservable("it makes a tensor in a way that cannot be traced")
            self._names[id(tensor)] = f"w{len(self.weights)}"
            self.weights.append(tensor)
        return self._names[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, verdict = kwargs or {}, self._verdict
        if verdict.reason or verdict.is_inside_torch:
            return func(*args, **kwargs)
        verdict.is_inside_torch = True
        try:
            given = tensors_in([*args, *kwargs.values()])
            with verdict.judging():
                self._before(func, args, kwargs, given)
            try:
                result = func(*args, **kwargs)
            except Exception:
                verdict.reason = verdict.reason or "torch raises an error in it"
                raise
            if not verdict.reason:
                with verdict.judging():
                    self._after(func, args, kwargs, given, result, sys._getframe(1))
            return result
        finally:
            verdict.is_inside_torch = False

    def _before(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> None:
        name = getattr(func, "__name__", "")
        self.current = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name == "__set__" or self.current in _REFUSED:
            raise Unservable(f"it uses a tensor's {self.current.replace('__set__', 'setter')}")
        if name == "one_hot" and kwargs.get("num_classes", [*args, -1][1]) == -1:
            raise Unservable("it calls one_hot with no num_classes")
        if _torch_private.is_autocast_on() or _torch_private.modes_in_force() != self._modes:
            raise Unservable("it uses autocast, a mode or a transform")
        if len(self.lines) >= _MOST_LINES:
            raise Unservable(f"it calls torch more than {_MOST_LINES:,} times")
        for tensor in given:
            self._note_use(tensor)

    def _note_use(self, tensor: torch.Tensor) -> None:
        identity = id(tensor)
        if identity in self._inputs:
            self.touched.add(self._inputs[identity])
        if identity in self._reads.tensors and identity not in self._guarded:
            label = self._reads.tensors[identity]
            if not is_plain(tensor):
                raise Unservable(f"it uses {label!r}, which is no dense tensor on the CPU")
            self._guarded.add(identity)
            self._reads.guard.note_tensor(tensor)
            self.owners[storage_id(tensor)] = repr(label)

    def _after(
        self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor], result: Any, caller: Any
    ) -> None:
        made = tensors_in(result)
        if not made and self.current != "__setitem__":
            if self.current == "__bool__" and result and _torch_private.is_validation(caller):
                self.assertions.append(self.name_of(given[0]))
            elif given and self.current not in _METADATA:
                raise Unservable(_TO_PYTHON)
            return
        if any(tensor.requires_grad for tensor in made) and torch.is_grad_enabled():
            raise Unservable(GRADIENTS)
        if not all(map(is_plain, made)):
            raise Unservable("it makes a tensor that is not a dense one on the CPU")
        if self.current not in _LOOKUPS:
            self.computed_with.update(map(id, given))
        call = self._call_text(func, args, kwargs, given, made)
        self.functions.append(self.current)
        self.lines.append(f"{self._target(result)} = {call}")
        if self._depends_on_inputs(given):
            self._from_inputs.update(map(storage_id, made or given[:1]))
            self.sizes.update({self.name_of(each): each.numel() for each in made or given[:1]})

    def _depends_on_inputs(self, given: list[torch.Tensor]) -> bool:
        name = self.current
        if name.startswith("new") or name.endswith("_like"):
            return False
        takes_only_a_form = name == "to" or name.endswith("_as")  # from its second tensor
        sources = given[:1] if takes_only_a_form else given
        return not self._from_inputs.isdisjoint(map(storage_id, sources))

    def _call_text(
        self, func: Any, args: Any, kwargs: Any, given: list[Any], made: list[torch.Tensor]
    ) -> str:
        """A program runs on any device, so each way to name the CPU becomes that device."""
        if self.current in ("cpu", "type"):
            func, args, kwargs = torch.Tensor.to, (args[0], made[0].dtype), {}
        elif not given:
            kwargs = {**kwargs, "device": "cpu"}
        texts = [_source.literal(each, self.name_of, self.integers) for each in args]
        for key, value in kwargs.items():
            texts.append(f"{key}={_source.literal(value, self.name_of, self.integers)}")
        return f"{_source.name_of(func)}({', '.join(texts)})"

    def _target(self, result: Any) -> str:
        if isinstance(result, tuple | list):
            return "[" + ", ".join(map(self._target, result)) + "]"
        if result is None:
            return "_"
        if not isinstance(result, torch.Tensor):
            raise Unservable(_TO_PYTHON)
        name = self._names[id(result)] = f"t{len(self._results)}"
        self._results.append(result)
        return name


class _Operators(OperatorMode):
    """Sees what a function does inside: its writes, its draws, and its reads of values."""

    def __init__(self, recorder: Recorder, verdict: Verdict) -> None:
        super().__init__()
        self.draws: list[int] = []  # how many numbers each random operator gave
        self._recorder, self._verdict = weakref.proxy(recorder), verdict

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if not self._verdict.reason:
            with self._verdict.judging():
                if problem := self._problem(operator, args, kwargs):
                    raise Unservable(problem)
        if self._verdict.reason or torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        name, before = operator_name(operator), torch.get_rng_state()
        result = operator(*args, **kwargs)
        if name in STAND_INS:
            self.draws.append(result.numel())
        elif not torch.equal(before, torch.get_rng_state()):
            self._verdict.refuse(f"it draws random numbers with {name}")
        return result

    def _problem(self, operator: Any, args: Any, kwargs: Any) -> str | None:
        if not self._verdict.is_inside_torch:
            return "it makes a tensor in a way that cannot be traced"
        given = named_arguments(operator, args, kwargs)
        for tensor in tensors_in(_torch_private.written_arguments(operator, given)):
            if is_plain(tensor) and (owner := self._recorder.owners.get(storage_id(tensor))):
                return f"it writes to {owner}"
        if self._recorder.current in _MAY_READ_VALUES:
            return None
        if torch.Tag.data_dependent_output in operator.tags:
            return _TO_PYTHON
        if torch.Tag.dynamic_output_shape in operator.tags and not _indexes_by_number(given):
            return "a shape in it depends on a tensor's values"
        return None


def _indexes_by_number(given: dict[str, Any]) -> bool:
    indices = given.get("indices")
    if not isinstance(indices, list | tuple):
        return False
    return all(index.dtype not in (torch.bool, torch.uint8) for index in tensors_in(indices))


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )
