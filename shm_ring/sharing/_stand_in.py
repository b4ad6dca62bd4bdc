"""What makes a module a stand-in: an attribute in front of each method, which serves its calls."""

import contextlib
import contextvars
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._errors import Error, RemoteError
from ..serving.backends._torch_private import is_autocast_on, is_tracing, modes_in_force
from . import _mirror
from ._allowance import Allowance
from ._link import Link
from ._planner import Planner
from ._request import CHANGES_TOO_OFTEN, NO_REPLY, NotNow, Request, UnknownPlan
from ._status import RUN_IN_ACTORS, TRACES
from .tracing._guard import Guard
from .tracing._trace import Outcome, Tracer
from .tracing._trees import Outline, outline_of
from .tracing._verdict import IMPORTS, Unservable

# Where this thread or task is: in no call of a stand-in; in one that runs here, whose inner calls
# may be served; in one whose inner calls run here too; or in the call of a `Tracer`.
_OUTSIDE, _AROUND_OTHERS, _ALL_HERE = range(3)
_place: contextvars.ContextVar[int | Tracer]
_place = contextvars.ContextVar("shm_ring stand-in", default=_OUTSIDE)

_MOST_KINDS, _MOST_VARIANTS = 256, 8
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled


class _Variant(NamedTuple):
    """What is known of the calls of one shape, for as long as its guard holds."""

    guard: Guard
    request: Request | None  # or such calls run here


class _Method:
    """Stands in an instance's `__dict__`, and acts as the bound method that it hides."""

    def __init__(self, host: "_Host", name: str, function: Callable[..., Any]) -> None:
        self._host, self.__name__, self.__func__ = host, name, function
        self.__doc__ = function.__doc__

    @property
    def __self__(self) -> nn.Module:
        return self._host.module()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self.__func__, self.__self__))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self._host.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)


class _ServedMethod(_Method):
    def __init__(self, host: "_Host", name: str, function: Callable[..., Any]) -> None:
        super().__init__(host, name, function)
        self._link, self._reference = host.link, host.reference
        self._label = f"{host.path}.{name}" if host.path else name
        self._variants: dict[Any, list[_Variant]] = {}
        self._allowance = Allowance(free=32)
        self._has_written = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, link = self._reference(), self._link
        if module is None:
            return getattr(self._host.module(), self.__name__)(*args, **kwargs)
        if _is_compiling():
            return self.__func__(module, *args, **kwargs)
        if getattr(type(module), self.__name__) is not self.__func__:
            return self._follow_the_class(module)(*args, **kwargs)
        place = _place.get()
        if place == _OUTSIDE:
            link.words[link.call_counter] += 1
            if link.facts.is_mirror:
                self._host.refuse_if_written()
        elif place == _ALL_HERE or (isinstance(place, Tracer) and not place.has_given_up()):
            return self.__func__(module, *args, **kwargs)
        if not link.has_batcher:
            inner_place = _ALL_HERE
        elif is_tracing() or is_autocast_on() or modes_in_force() != link.facts.modes:
            link.report(self._label, "it is called under autocast, a tracer or a transform")
            inner_place = _ALL_HERE
        elif (result := self._serve(module, args, kwargs)) is NO_REPLY:
            inner_place = _AROUND_OTHERS
        else:
            return result
        token = _place.set(inner_place)
        try:
            return self.__func__(module, *args, **kwargs)
        finally:
            _place.reset(token)

    def _follow_the_class(self, module: nn.Module) -> Any:
        """The program has replaced the method in the class, or the module's class."""
        member = inspect.getattr_static(type(module), self.__name__)
        if not isinstance(member, types.FunctionType):
            return member.__get__(module) if hasattr(member, "__get__") else member
        self.__func__ = member
        self.forget()
        return self

    def _serve(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Return the result, or NO_REPLY if the call is yet to be run here."""
        inputs: list[torch.Tensor] = []
        try:
            outline = outline_of(args, inputs), outline_of(kwargs, inputs) if kwargs else None
            if not inputs:
                raise Unservable("it takes no tensor")
        except Unservable as error:
            self._link.report(self._label, str(error))
            return NO_REPLY
        kind = outline, _is_grad_enabled()
        variants = self._variants.get(kind, ())
        for variant in variants:
            if variant.guard.holds():
                if variant.request is None:
                    return NO_REPLY
                try:
                    return self._send(variant.request, inputs)
                except UnknownPlan:
                    self._variants.pop(kind, None)
                    break
        if not self._allowance.is_available():
            self._link.report(self._label, CHANGES_TOO_OFTEN)
            return NO_REPLY
        self._link.words[TRACES] += 1
        with self._allowance.used():
            return self._learn(module, args, kwargs, kind, inputs)

    def _send(self, request: Request, inputs: list[torch.Tensor]) -> Any:
        """After any failure the call runs here, so that an error is the model's own."""
        if self._link.words[RUN_IN_ACTORS]:
            return request.run_here(inputs)
        try:
            return request.send(inputs)
        except RemoteError:
            return NO_REPLY
        except Error as error:
            self._link.note_failure(error)
            return NO_REPLY

    def _learn(
        self, module: nn.Module, args: Any, kwargs: Any, kind: Any, inputs: list[torch.Tensor]
    ) -> Any:
        """Run the call here while it is traced, and find out whether its like can be served."""
        arguments: Outline = outline_of((args, kwargs), [])
        tracer = Tracer(is_real=True)
        with _placed(tracer):
            outcome = tracer.call(self.__func__, module, args, kwargs)
        try:
            if outcome.trace is None:
                raise self._refusal(outcome)
            planner = Planner(self.__func__, module, arguments, inputs, outcome.trace)
            with _placed(_ALL_HERE):
                request = Request(self._link, self._label, inputs, outcome, planner)
        except Unservable as error:
            is_lasting = not isinstance(error, NotNow)
            if is_lasting:
                self._remember(kind, _Variant(outcome.guard, None))
            if is_lasting or str(error) != IMPORTS:  # torch imports many things at their first use
                self._link.report(self._label, str(error))
            return outcome.result
        except Error as error:
            self._link.note_failure(error)
            return outcome.result
        self._remember(kind, _Variant(outcome.guard, request))
        with contextlib.suppress(UnknownPlan):
            if (result := self._send(request, inputs)) is not NO_REPLY:
                return result
        return outcome.result

    def _refusal(self, outcome: Outcome) -> Unservable:
        if outcome.reason != IMPORTS and outcome.guard.holds():
            return Unservable(outcome.reason)
        outcome.guard.forget_what_changed()
        # The first call may only have filled a cache, so it takes a second one that does so.
        was_first, self._has_written = not self._has_written, True
        return NotNow(outcome.reason) if was_first else Unservable(outcome.reason)

    def forget(self) -> None:
        """Its guards refer to it, and to the weights."""
        self._variants.clear()

    def _remember(self, kind: Any, variant: _Variant) -> None:
        if len(self._variants) >= _MOST_KINDS:
            self._variants.clear()
        self._variants[kind] = [variant, *self._variants.get(kind, ())][:_MOST_VARIANTS]


@contextlib.contextmanager
def _placed(place: int | Tracer) -> Iterator[None]:
    token = _place.set(place)
    try:
        yield
    finally:
        _place.reset(token)


class _Host:
    """The module, as its `_Method`s know it.

    They lie in the module's own attributes, so a strong reference would be a cycle, and would keep
    the weights until the garbage collector came by. They keep only the attributes instead. If a
    method outlives its module, an equal module is made from those.
    """

    def __init__(self, module: nn.Module, link: Link, path: str) -> None:
        self.link, self.path = link, path
        self._class, self._attributes = type(module), vars(module)
        self.reference = weakref.ref(module, functools.partial(_remove_methods, vars(module)))
        self._remade: nn.Module | None = None
        self._watch: _mirror.WriteWatch | None = None

    def module(self) -> nn.Module:
        module = self.reference()
        if module is None and (module := self._remade) is None:
            module = self._remade = object.__new__(self._class)
            object.__setattr__(module, "__dict__", dict(self._attributes))
            make_stand_in(module, self.link, self.path)
        return module

    def refuse_if_written(self) -> None:
        self._watch = self._watch or _mirror.WriteWatch(self.module())
        self._watch.refuse_if_written()


def make_stand_in(module: nn.Module, link: Link, path: str) -> None:
    """It works on a module that is still being unpickled, and has no attributes yet."""
    attributes, host = vars(module), _Host(module, link, path)
    for name, function in _servable_methods(type(module)).items():
        attributes.setdefault(name, _ServedMethod(host, name, function))
    for name, function in _SPECIAL_METHODS.items():
        attributes.setdefault(name, _Method(host, name, function))


def _remove_methods(attributes: dict[str, Any], _reference: Any = None) -> None:
    for name, value in list(attributes.items()):
        if isinstance(value, _Method):
            del attributes[name]
        if isinstance(value, _ServedMethod):
            value.forget()


def _ordinary_state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)  # type: ignore[no-untyped-call]
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not isinstance(value, _Method)}


def _ordinary_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A class's own `__deepcopy__` may copy the attributes as they are, so ours step aside."""
    attributes = vars(module)
    methods = {name: value for name, value in attributes.items() if isinstance(value, _Method)}
    try:
        for name in methods:
            del attributes[name]
        return copy.deepcopy(module, memo)
    finally:
        attributes.update(methods)


def _retire(module: nn.Module) -> nn.Module:
    """`torch.jit.script` needs the real methods, so a scripted module stops being served."""
    _remove_methods(vars(module))
    prepare = getattr(module, "__prepare_scriptable__", None)
    return prepare() if prepare else module


def _servable_methods(cls: type) -> dict[str, Callable[..., Any]]:
    """Return `forward`, and the methods that the user's own classes add to a module's."""
    methods: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        is_torchs = base.__module__.startswith("torch.") or base is object
        for name, member in vars(base).items() if base is not nn.Module else ():
            is_wanted = name == "forward" or not (is_torchs or name in _MODULES_OWN)
            if is_wanted and isinstance(member, types.FunctionType) and name[:2] != "__":
                methods[name] = member
            elif methods:
                methods.pop(name, None)
    return {name: each for name, each in methods.items() if not inspect.isgeneratorfunction(each)}


_SPECIAL_METHODS: dict[str, Callable[..., Any]] = {
    "__getstate__": _ordinary_state,
    "__deepcopy__": _ordinary_copy,
    "__prepare_scriptable__": _retire,
}
_MODULES_OWN = {*dir(nn.Module), "reset_parameters"}
