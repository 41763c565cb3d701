"""The Python state that running code reaches, each piece copied before the code can change it."""

import functools
import io
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch

from remat_opt.torch.traced.places import Collection, Fields, Namespace, Place
from remat_opt.torch.traced.readings import environment, reading_of
from remat_opt.torch.traced.sites import is_foreign

_ATOMS = frozenset({type(None), bool, int, float, complex, bytes, torch.dtype, torch.device, torch.Size})
_LINKS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# Where Python's and PyTorch's own classes hold a model's state.
_STATEFUL = ("argparse", "collections", "torch.nn.", "torch.distributions.", "torch.ao.")
_MEMBERS = ("_parameters", "_buffers", "_modules")  # which a module finds through its `__dict__`
_CACHED = type(functools.cache(len))


class Reach:
    """`spy` is given each class whose instances' attributes should be reported to `attribute`.

    `exhaustible` is given the name of each iterator, whose state can be neither copied nor put back.
    """

    def __init__(self, spy: Callable[[type], bool], exhaustible: Callable[[str], None]) -> None:
        self.places: list[Place] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.caches: list[Any] = []  # of functools
        self.waiting: dict[int, list[FunctionType]] = defaultdict(list)  # met and not yet run, by code
        self.instances: dict[int, tuple[Any, list[Namespace]]] = {}
        self.assigned: set[str] = set()  # the names of the attributes that code sets
        self._spy, self._exhaustible = spy, exhaustible
        self._met: dict[int, Any] = {id(sys.modules): sys.modules}
        self._namespaces: dict[int, Namespace] = {}
        # Nothing reports the reads of a class or a Python module, so they go by the names that code has.
        self.mentioned: set[str] = set()
        self.by_mention: list[Namespace] = []
        self._unmentioned: dict[str, list[Namespace]] = defaultdict(list)
        self._pending: list[tuple[Any, str]] = []

    def meet(self, value: Any, name: str) -> None:
        self._pending.append((value, name))
        self._settle()

    def keep(self, collection: Any, name: str) -> None:
        """Copy a collection whose content needs no guard."""
        if id(collection) not in self._met:
            self._met[id(collection)] = collection
            self.places.append(Collection(name, collection, guarded=False))

    def namespace_of(self, attributes: dict[str, Any]) -> Namespace | None:
        return self._namespaces.get(id(attributes))

    def mention(self, names: Iterable[str]) -> None:
        self._mention(names)
        self._settle()

    def attribute(self, instance: Any, key: str) -> None:
        spaces = self.instances[id(instance)][1]
        if key == "__dict__":
            self._read_all(spaces)
        else:
            for space in spaces:
                self._read(space, key)
            if not any(key in space.before for space in spaces):
                for base in type(instance).__mro__[:-1]:
                    self._read(self._namespaces[id(base)], key)
        self._settle()

    def variable(self, variables: dict[str, Any], key: str) -> None:
        self._read(self._globals(variables), key)
        self._settle()

    def all_variables(self, variables: dict[str, Any]) -> None:
        self._by_mention(self._globals(variables))
        self._settle()

    def closures(self, code: CodeType) -> Iterator[tuple[str, Callable[[], None]]]:
        """For the functions that are about to run `code`: each variable, and a call that meets it."""

        def read(owner: object, name: str, keys: tuple[str, ...]) -> None:
            self._read_all([self._namespace(owner, name, Fields(owner, keys))])
            self._settle()

        for function in self.waiting.pop(id(code), ()):
            keys = ("__code__", "__defaults__", "__kwdefaults__")
            yield "", functools.partial(read, function, function.__name__, keys)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                yield name, functools.partial(read, cell, name, ("cell_contents",))

    def _settle(self) -> None:
        while self._pending:
            value, name = self._pending.pop()
            if type(value) is str:  # it may be given to getattr
                self._mention((value,))
            elif type(value) not in _ATOMS and id(value) not in self._met:
                self._met[id(value)] = value
                self._open(value, name)

    def _open(self, value: Any, name: str) -> None:
        kind = type(value)
        if (reading := reading_of(value, name)) is not None:
            self.places.append(reading)
            self.tensors += [(name, value)] if issubclass(kind, torch.Tensor) else []
        elif value is os.environ or value is os.getenv:
            self.places.append(environment())
        elif issubclass(kind, type):
            self._open_class(value)
        elif issubclass(kind, ModuleType):
            self._by_mention(self._globals(vars(value)))
        elif kind is FunctionType:
            self._open_function(value)
        elif kind is _CACHED:
            self.caches.append(value)
            self._pending.append((value.__wrapped__, name))
        elif kind is weakref.ref:
            self._pending.append((value(), name))
        elif kind in _LINKS:
            self._pending += [(getattr(value, link), name) for link in _LINKS[kind]]
        else:
            self._open_items(value, name)
            self._open_instance(value, name)

    def _open_items(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, Collection.KINDS):
            self.places.append(place := Collection(name, value))
            self._pending += [(item, f"{name}[...]") for item in place.before]
        elif issubclass(kind, tuple | frozenset):
            self._pending += [(item, f"{name}[...]") for item in value]
        elif kind is MappingProxyType:
            self._pending += [(item, f"{name}[...]") for item in value.values()]
        elif hasattr(kind, "__next__") and is_foreign(kind.__module__) and not issubclass(kind, io.IOBase):
            self._exhaustible(name)

    def _open_instance(self, value: Any, name: str) -> None:
        kind = type(value)
        is_layer = issubclass(kind, torch.nn.Module)
        stateful = is_layer or kind is SimpleNamespace or str(kind.__module__).startswith(_STATEFUL)
        if not stateful and is_foreign(kind.__module__):
            return
        if issubclass(kind, Collection.KINDS) and is_foreign(kind.__module__):
            return
        self._open_class(kind)
        slots = [
            key
            for base in kind.__mro__
            if "__slots__" in vars(base) and not is_foreign(base.__module__)
            for key, member in vars(base).items()
            if type(member) is MemberDescriptorType
        ]
        spaces = [self._namespace(value, name, Fields(value, slots))] if slots else []
        if (attributes := Fields(value, ()).get("__dict__")) is not None:
            spaces.append(self._namespace(attributes, name, attributes))
        self.instances[id(value)] = value, spaces
        if not self._spy(kind):
            self._read_all(spaces)
        elif is_layer:
            for key in _MEMBERS:
                self._read(spaces[-1], key)
            self._pending += [
                (child, f"{name}.{key}") for key, child in spaces[-1].before.get("_modules", {}).items()
            ]

    def _open_class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            if id(base) not in self._namespaces:
                space = self._namespace(base, base.__name__, vars(base))
                space.foreign = is_foreign(base.__module__)
                space.ignored.update(("__annotations__", "__slotnames__"))  # Python fills them on demand
                self._by_mention(space)
                # Python calls these with no lookup on the instance.
                special = [k for k, v in space.before.items() if k[:2] == "__" and type(v) is FunctionType]
                for key in ("__call__", *special):
                    self._read(space, key)

    def _open_function(self, function: FunctionType) -> None:
        if is_foreign(function.__globals__.get("__name__")):  # a decorator may hold the user's function
            contents = (Fields(cell, ()).get("cell_contents") for cell in function.__closure__ or ())
            self._pending += [(x, function.__name__) for x in contents if callable(x)]
        else:
            self.waiting[id(function.__code__)].append(function)
            self._by_mention(self._namespace(vars(function), function.__name__, vars(function)))

    def _globals(self, variables: dict[str, Any]) -> Namespace:
        name = variables.get("__name__", "globals")
        space = self._namespace(variables, name, variables, shared=True)
        space.foreign = is_foreign(name)
        return space

    def _namespace(self, owner: object, name: str, live: Any, *, shared: bool = False) -> Namespace:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = Namespace(name, live, owner, shared=shared)
            self.places.append(self._namespaces[id(owner)])
        return self._namespaces[id(owner)]

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            self.mentioned.add(name)
            for space in self._unmentioned.pop(name, ()):
                self._read(space, name)

    def _by_mention(self, space: Namespace) -> None:
        self.by_mention.append(space)
        for key in space.before:
            if key in self.mentioned:
                self._read(space, key)
            else:
                self._unmentioned[key].append(space)

    def _read_all(self, spaces: list[Namespace]) -> None:
        for space in spaces:
            space.whole = True
            for key in space.before:
                self._read(space, key)

    def _read(self, space: Namespace, key: str) -> None:
        if key in space.read or key == "__getattribute__":
            return
        value = space.before.get(key)
        # Of PyTorch and Python, only a replaced function matters.
        is_code = value is None or callable(value) or isinstance(value, ModuleType) or value is os.environ
        if is_code or not space.foreign:
            space.read.add(key)
            if not (space.foreign and isinstance(value, type)):
                self._pending.append((value, space.path(key)))
