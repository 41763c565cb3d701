"""The wrapped model: an instance of a subclass of the model's class, with the very same attributes."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import TraceError
from remat_opt.torch.activity import activity
from remat_opt.torch.entries import note_reached, run_method
from remat_opt.torch.private.modes import is_exporting
from remat_opt.torch.private.modules import COMPILED_CALL
from remat_opt.torch.private.parallel import REPLICATE, share_sharding
from remat_opt.torch.runner import Runner
from remat_opt.torch.scope import is_at_top
from remat_opt.torch.tensors import tensors_in
from remat_opt.torch.traced.whole import is_capturing

# The methods that run a step. Lightning's may call the model's parts and never its forward.
_ENTRIES = ("forward", "training_step")


class _Own:
    """What belongs to the wrapper alone. Libraries set `overrides`, as Accelerate sets `forward`."""

    def __init__(self, model: torch.nn.Module, runner: Runner, overrides: dict[str, Any]) -> None:
        self.model, self.runner, self.overrides = model, runner, overrides


def _own(module: torch.nn.Module) -> _Own | None:
    """None for an instance that the model's own code made, such as a slice of a `Sequential`."""
    try:
        return _OWN.__get__(module)
    except (AttributeError, TypeError):
        return None


class _Unshared:
    """An attribute that, when set on the wrapper, leaves the model as it was."""

    def __init__(self, name: str, method: Callable[..., Any] | None) -> None:
        self._name, self._method = name, method

    def _overrides(self, module: torch.nn.Module) -> dict[str, Any]:
        own = _own(module)
        return vars(module) if own is None else own.overrides

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if module is not None and self._name in self._overrides(module):
            value = self._overrides(module)[self._name]
            return value if self._method is None or activity.is_inside else _assigned(module, value)
        if module is None or self._method is None:
            return self._method
        # Dynamo cannot trace the making of a method.
        bind = functools.partial if torch.compiler.is_dynamo_compiling() else MethodType
        return bind(self._method, module)

    def __set__(self, module: torch.nn.Module, value: Any) -> None:
        self._overrides(module)[self._name] = value

    def __delete__(self, module: torch.nn.Module) -> None:
        if self._overrides(module).pop(self._name, None) is None:
            raise AttributeError(self._name)


class _Method:
    """Any other method of the model. The class still shows the model's own function."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self._planned = function, _planned(function)

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self._function
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self._planned, module)
        return MethodType(self._function if activity.is_inside else self._planned, module)


def _planned(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _through(self, functools.partial(function, self), args, kwargs)

    return method


def _assigned(module: torch.nn.Module, value: Any) -> Any:
    """A library that replaces `forward` reads it back, and expects the same kind of thing."""
    if torch.compiler.is_dynamo_compiling():
        return lambda *args, **kwargs: _through(module, value, args, kwargs)
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(_planned(value.__func__), module)
    return functools.wraps(value)(lambda *args, **kwargs: _through(module, value, args, kwargs))


def _through(module: torch.nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if is_capturing() or is_exporting() or (own := _own(module)) is None:
        return call(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return (
            own.runner.run(module, call, args, kwargs)
            if tensors_in((args, kwargs))
            else call(*args, **kwargs)
        )
    if activity.scope is not None or not is_at_top():
        return call(*args, **kwargs)
    whole = functools.partial(call, *args, **kwargs)
    return _reached(module, run_method(own.runner.for_parts, module, whole, (args, kwargs)))


def _reached(module: torch.nn.Module, value: Any) -> Any:
    """The caller has got this from the wrapper, so a part of the model in it comes under the budget."""
    if not (torch.compiler.is_dynamo_compiling() or activity.is_inside or activity.scope is not None):
        part, own = value.__self__ if isinstance(value, MethodType) else value, _own(module)
        if (
            own is not None
            and isinstance(part, torch.nn.Module)
            and part is not module
            and part is not own.model
        ):
            note_reached(part, module, own.runner, _code_of(_model_class(module)))
    return value


@functools.lru_cache(maxsize=256)
def _code_of(kind: Any) -> frozenset[CodeType]:
    members = (x for owner in kind.__mro__ if owner is not torch.nn.Module for x in vars(owner).values())
    functions = (inspect.unwrap(x) for x in members if isinstance(x, FunctionType))
    return frozenset(x.__code__ for x in functions if isinstance(x, FunctionType))


class _Report:
    """A property of the runner, which gives way to a member of the model with the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        own = _own(module)
        if own is None or hasattr(own.model, self._name):
            raise AttributeError(self._name)  # which sends Python on to the module's own lookup
        return getattr(own.runner, self._name)


class PlannedModule(torch.nn.Module):
    """What `wrap` returns for a module. It is also an instance of the model's class.

    plan: the plan of the latest call with gradients, or of the example.
    graph: the graph that `plan` is for.
    """

    __slots__ = ("_remat_opt",)

    plan: Result | None = _Report()  # type: ignore[assignment]
    graph: Graph | None = _Report()  # type: ignore[assignment]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _enter(self, "forward", args, kwargs)

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Behind `to`, `cuda` and the casts."""
        own = _own(self)
        return super()._apply(fn if own is None else lambda x: own.runner.placed(x, fn(x)), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return _reached(self, super().__getattr__(name))

    def __reduce_ex__(self, protocol: Any) -> Any:
        own = _own(self)
        if own is None:
            return _blank, (_model_class(self),), self.__getstate__()
        return wrapper_of, (own.model, own.runner), own.overrides, None, None, _set_overrides

    def __copy__(self) -> Any:
        own = _own(self)
        if own is None:
            return copy.copy(_unplanned(self))
        return wrapper_of(copy.copy(own.model), copy.copy(own.runner))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        own = _own(self)
        if own is None:
            return copy.deepcopy(_unplanned(self), memo)
        twin = memo[id(self)] = object.__new__(_planned_class(own.model.__class__))
        _bind(twin, copy.deepcopy(own.model, memo), copy.copy(own.runner))
        _set_overrides(twin, copy.deepcopy(own.overrides, memo))
        return twin


_OWN: Any = vars(PlannedModule)["_remat_opt"]  # a model's `__getattr__` might answer for the slot


def wrapper_of(model: torch.nn.Module, runner: Runner) -> PlannedModule:
    wrapper = object.__new__(_planned_class(model.__class__))
    _bind(wrapper, model, runner)
    return wrapper


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    own = _own(model)
    return model if own is None else own.model


def runner_of(model: Any) -> Runner | None:
    own = _own(model)
    return None if own is None else own.runner


def plain_method(module: torch.nn.Module, name: str) -> Callable[..., Any]:
    """A wrapper's method as the model would run it."""
    return vars(module)[name] if name in vars(module) else getattr(super(PlannedModule, module), name)


def _bind(wrapper: PlannedModule, model: torch.nn.Module, runner: Runner) -> None:
    object.__setattr__(wrapper, "__dict__", vars(model))
    object.__setattr__(wrapper, "_remat_opt", _Own(model, runner, {}))
    share_sharding(model, wrapper)


def _enter(module: torch.nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own, method = _own(module), plain_method(module, name)
    return method(*args, **kwargs) if own is None else own.runner.run(module, method, args, kwargs)


@functools.lru_cache(maxsize=256)
def _planned_class(base: Any) -> Any:
    """Libraries read a model's class name, module and signatures, so the subclass keeps them."""
    if issubclass(base, PlannedModule):
        return base

    def entry(name: str) -> _Unshared:
        def method(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _enter(self, name, args, kwargs)

        return _Unshared(name, functools.wraps(found[name])(method) if callable(found[name]) else method)

    def item(self: torch.nn.Module, key: Any) -> Any:
        return _reached(self, base.__getitem__(self, key))

    def items(self: torch.nn.Module) -> Iterator[Any]:
        return iter([_reached(self, x) for x in base.__iter__(self)])

    found = {name: x for owner in reversed(base.__mro__) for name, x in vars(owner).items()}
    others = found.keys() - dir(torch.nn.Module)
    members: dict[str, Any] = {
        name: _Method(found[name])
        for name in others
        if isinstance(found[name], FunctionType) and "__" not in name
    }
    members |= {name: x for name, x in (("__getitem__", item), ("__iter__", items)) if name in found}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: getattr(base, name) for name in ("plan", "graph") if hasattr(base, name)}
    members |= {COMPILED_CALL: _Unshared(COMPILED_CALL, None), REPLICATE: _replicate}
    members |= {name: entry(name) for name in _ENTRIES if name in dir(base)}
    bases = (PlannedModule,) if base is torch.nn.Module else (PlannedModule, base)
    return base.__class__(base.__name__, bases, members)


def _replicate(module: torch.nn.Module) -> torch.nn.Module:
    if _own(module) is not None:
        raise TraceError(
            "nn.DataParallel spreads the model over several devices, and a budget is for one. Start a "
            "process for each device, as torchrun does, or make only one visible."
        )
    return getattr(super(PlannedModule, module), REPLICATE)()


def _model_class(module: torch.nn.Module) -> Any:
    classes = type(module).__mro__
    return classes[classes.index(PlannedModule) + 1]


def _blank(kind: Any) -> torch.nn.Module:
    return kind.__new__(kind)


def _unplanned(module: torch.nn.Module) -> torch.nn.Module:
    plain = _blank(_model_class(module))
    vars(plain).update(vars(module))
    return plain


def _set_overrides(wrapper: PlannedModule, overrides: dict[str, Any]) -> None:
    for name, value in overrides.items():
        setattr(wrapper, name, value)
