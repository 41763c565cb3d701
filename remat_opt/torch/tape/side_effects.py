"""Noticing that a custom function changes Python's state, as by a counter, which a rerun would do again."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch

_CONTAINERS = (dict, list, set)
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
        for live, old in self._containers:
            if _identities(live) != _identities(old):
                live.clear()
                (live.extend if type(live) is list else live.update)(old)


def _identities(container: Any) -> list[int]:
    items = [*container, *container.values()] if type(container) is dict else container
    return sorted(map(id, items))
