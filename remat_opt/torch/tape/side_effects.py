"""Noticing and undoing changes to Python's state, as by a counter, which a second run would make again."""

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

_CONTAINERS = (dict, list, set)
_NO_DATA = (torch.Tensor, ModuleType, logging.Logger, torch.optim.Optimizer)
_DEPTH, _MOST_ITEMS = 6, 10_000
_NUMBERS = (int, float)


class PythonState:
    """The counters and containers that its code names, or that its class or an argument holds.

    A change to anything else, such as a kernel that is compiled on first use, is taken to be a cache.
    """

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._numbers: list[tuple[Any, Any, Any]] = []  # a way to read it, a way to set it, and its value
        self._containers: list[tuple[Any, Any]] = []
        forward = function and inspect.unwrap(function.forward)
        if not isinstance(forward, FunctionType) or str(function.__module__).startswith("torch."):
            return
        names, scope = forward.__code__.co_names, forward.__globals__
        owners = [function, *(x for x in (*args, *kwargs.values()) if not isinstance(x, torch.Tensor))]
        for name in scope.keys() & names:
            owners.append(value := scope[name])
            self._watch(value, partial(scope.get, name), partial(scope.__setitem__, name))
        for cell in forward.__closure__ or ():
            with suppress(ValueError):  # it is empty
                owners.append(cell.cell_contents)
                self._attribute(cell, "cell_contents")
        for owner in owners:
            if type(owner) in _CONTAINERS:
                self._containers.append((owner, owner.copy()))
            for name in getattr(owner, "__dict__", {}).keys() & names:
                self._attribute(owner, name)

    def _attribute(self, owner: Any, name: str) -> None:
        self._watch(getattr(owner, name), lambda: getattr(owner, name), lambda x: setattr(owner, name, x))

    def _watch(self, value: Any, read: Any, write: Any) -> None:
        if type(value) in _NUMBERS:
            self._numbers.append((read, write, value))
        elif type(value) in _CONTAINERS:
            self._containers.append((value, value.copy()))

    def has_changed(self) -> bool:
        has_counted = any(read() is not value and read() != value for read, _, value in self._numbers)
        return has_counted or any(_identities(live) != _identities(old) for live, old in self._containers)

    def restore(self) -> None:
        for read, write, value in self._numbers:
            if read() is not value:
                write(value)
        _restore(self._containers)


class Attributes:
    """Those of a model's modules and of a call's arguments, with the containers that they hold."""

    def __init__(self, roots: Iterable[torch.nn.Module], arguments: Any) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        # A lazy module gets its weights in its first call, and must keep them.
        modules = (x for root in roots for x in root.modules() if not isinstance(x, LazyModuleMixin))
        # A library's objects on a module are left alone, since they may describe tensors that stay changed.
        for level, opens in (([*map(vars, modules)], False), (arguments, True)):
            for _ in range(_DEPTH):
                level = [y for x in level for y in self._copied(x, opens)]

    def _copied(self, x: Any, opens_objects: bool) -> Any:
        """Returns what it holds."""
        if isinstance(x, _CONTAINERS) and id(x) not in self._copies and len(x) <= _MOST_ITEMS:
            self._copies[id(x)] = x, dict(x.items()) if isinstance(x, dict) else x.copy()
            return x.values() if isinstance(x, dict) else x
        is_data = opens_objects and hasattr(x, "__dict__") and not (callable(x) or isinstance(x, _NO_DATA))
        return x if isinstance(x, tuple) else [vars(x)] if is_data else ()

    def restore(self) -> None:
        _restore(self._copies.values())


def _restore(containers: Iterable[tuple[Any, Any]]) -> None:
    for live, old in containers:
        if _identities(live) != _identities(old):
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(old)


def _identities(container: Any) -> list[int]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return sorted(map(id, items)) if isinstance(container, set) else [*map(id, items)]
