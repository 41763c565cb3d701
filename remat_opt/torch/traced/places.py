"""Pieces of Python state that can be copied, compared and put back."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch

MISSING: Any = object()

_VALUES = frozenset({bool, int, float, complex, str, bytes, range, torch.device, torch.Size, MethodType})


def same(one: object, other: object) -> bool:
    """Identical, or immutable and equal."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    return type(one) in _VALUES and one == other


class Place:
    """`before` is its state when it was first met. One that is not `guarded` is only put back."""

    def __init__(self, name: str, *, guarded: bool = True) -> None:
        self.name, self.guarded = name, guarded
        self.before = self.copy()

    def copy(self) -> Any:
        raise NotImplementedError

    def put(self, state: Any) -> None:
        raise NotImplementedError

    def change(self) -> str | None:
        """The name of something in it that differs from `before`."""
        raise NotImplementedError

    def added(self) -> list[Any]:
        """The objects that it holds now, and did not before."""
        return []

    def replay(self) -> Callable[[], None]:
        """A call that makes its change again."""
        return partial(self.put, self.copy())


class Fields(Mapping[str, Any]):
    """Attributes that live in no dictionary, such as slots, or the content of a closure's cell."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self.owner, self._names = owner, tuple(names)

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Namespace(Place):
    """The attributes of an object, a class or a Python module. Only those in `read` are guarded.

    In a `shared` one, others may write too, so only those count as changed.
    """

    def __init__(
        self, name: str, live: Mapping[str, Any], owner: object = None, *, shared: bool = False
    ) -> None:
        self.live, self._owner, self.shared = live, owner, shared
        self.read: set[str] = set()
        self.ignored: set[str] = set()  # put back, but neither guarded nor counted as a change
        self.whole = False  # code has gone through all of it, so a new attribute matters
        self.foreign = False  # PyTorch's or Python's, which may change it as they please
        super().__init__(name)

    def path(self, key: str) -> str:
        return self.name if key == "cell_contents" else f"{self.name}.{key}"

    def copy(self) -> dict[str, Any]:
        return dict(self.live)

    def put(self, state: Mapping[str, Any]) -> None:
        self._update({key: state.get(key, MISSING) for key in self._differing(state)})

    def change(self) -> str | None:
        return next(map(self.path, self._changed()), None)

    def added(self) -> list[Any]:
        return list(self._changed().values())

    def replay(self) -> Callable[[], None]:
        return partial(self._update, self._changed())

    def _changed(self) -> dict[str, Any]:
        keys = self._differing(self.before)
        return {key: self.live.get(key, MISSING) for key in keys if key not in self.ignored}

    def _differing(self, state: Mapping[str, Any]) -> list[str]:
        if self.foreign:
            return []
        keys = self.read if self.shared else {*state, *self.live} - {"__getattribute__"}
        return sorted(k for k in keys if not same(state.get(k, MISSING), self.live.get(k, MISSING)))

    def _update(self, values: Mapping[str, Any]) -> None:
        kind: Any = type if isinstance(self._owner, type) else object
        for key, value in values.items():
            if isinstance(self.live, dict) and value is MISSING:
                self.live.pop(key, None)
            elif isinstance(self.live, dict):
                self.live[key] = value
            elif value is MISSING:
                kind.__delattr__(self._owner, key)
            else:
                kind.__setattr__(self._owner, key, value)


class Collection(Place):
    """A dict, list, set or deque, handled through its built-in type so that no user's code runs."""

    KINDS: tuple[type[Any], ...] = (OrderedDict, dict, list, set, deque)

    def __init__(self, name: str, live: Any, *, guarded: bool = True) -> None:
        self._live = live
        self._kind: Any = next(kind for kind in self.KINDS if issubclass(type(live), kind))
        self._is_dict = self._kind in (OrderedDict, dict)
        self.views = [self._kind.keys(live), self._kind.values(live)] if self._is_dict else [live]
        super().__init__(name, guarded=guarded)

    def copy(self) -> list[Any]:
        return list(chain.from_iterable(self.views))

    def put(self, state: list[Any]) -> None:
        kind, half = self._kind, len(state) // 2
        kind.clear(self._live)
        if self._is_dict:
            for key, value in zip(state[:half], state[half:], strict=True):
                kind.__setitem__(self._live, key, value)
        else:
            (kind.update if kind is set else kind.extend)(self._live, state)

    def change(self) -> str | None:
        return None if same(tuple(self.before), tuple(self.copy())) else self.name

    def added(self) -> list[Any]:
        known = set(map(id, self.before))
        return [item for item in self.copy() if id(item) not in known]


class Reading(Place):
    """State that is read as a value, such as an array's bytes or a generator's position."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] | None = None,
        *,
        guarded: bool = True,
        equal: Callable[[Any, Any], bool] = same,
    ) -> None:
        self._read, self._write, self.equal = read, write, equal
        super().__init__(name, guarded=guarded)

    def copy(self) -> Any:
        return self._read()

    def put(self, state: Any) -> None:
        if self._write is not None:
            self._write(state)

    def change(self) -> str | None:
        return None if self.equal(self.before, self.copy()) else self.name
