"""Finding the stand-ins for tensors that traced code has stored."""

import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

_DEPTH = 6  # deep enough for a record in a list in a dict, without a walk of the whole process


def stand_ins_in(values: Iterable[Any]) -> list[torch.Tensor]:
    seen: set[int] = set()
    found, level = [], list(values)
    for _ in range(_DEPTH):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        level = []
        for value in fresh.values():
            kind = type(value)
            if issubclass(kind, torch.Tensor):
                found += [value] if is_fake(value) else []
            elif kind is FunctionType:
                level += [value.__closure__, value.__defaults__]
            elif not issubclass(kind, type | ModuleType):
                level += gc.get_referents(value)
    return found
