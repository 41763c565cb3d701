"""What a model returns, with a gap for each tensor."""

import copy
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from remat_opt.torch.traced.call import PLAIN, Call

_SHARED = (*PLAIN, type, types.FunctionType)


class _Gap:
    """Where a tensor goes."""


class Returned:
    """Tuples, lists and dicts are rebuilt. A plain object that holds results, such as a cache, is copied."""

    def __init__(self, call: Call, value: object) -> None:
        leaves, self._structure = pytree.tree_flatten(value)
        self.tensors: list[torch.Tensor] = []  # for the tracer to take
        self._gaps: list[_Gap] = []
        self._leaves = [self._emptied(call, leaf) for leaf in leaves]

    def filled(self, results: Sequence[torch.Tensor]) -> Any:
        memo = {id(gap): x for gap, x in zip(self._gaps, results, strict=True)}
        leaves = [leaf if isinstance(leaf, PLAIN) else copy.deepcopy(leaf, memo) for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def _emptied(self, call: Call, leaf: object) -> object:
        if isinstance(leaf, PLAIN):
            return leaf
        parts = {id(part): part for part in _parts(leaf, set())}
        if not parts or not all(isinstance(x, torch.Tensor) for x in parts.values()):
            kind = type(leaf).__name__
            remedy = "Pass use_cache=False" if "Cache" in kind else "Return tensors in tuples or dicts"
            raise call.sites.entry.refusal(f"the result holds a {kind}, which a plan cannot rebuild", remedy)
        memo: dict[int, Any] = {key: _Gap() for key in parts}
        self.tensors += parts.values()
        self._gaps += memo.values()
        return copy.deepcopy(leaf, memo)


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """The tensors in a value, and whatever else in it is not plain data."""
    if isinstance(value, _SHARED) or id(value) in seen:
        return
    seen.add(id(value))
    kind = type(value)
    if kind in (list, tuple, dict):
        members = [*value, *value.values()] if kind is dict else value
    elif _is_record(kind):
        members = vars(value).values()
    else:
        yield value
        return
    for member in members:
        yield from _parts(member, seen)


def _is_record(kind: type) -> bool:
    """Whether its instances are their attributes and nothing more."""
    own = {name for base in kind.__mro__[:-1] for name in vars(base)}
    special = {"__new__", "__reduce__", "__reduce_ex__", "__deepcopy__", "__setstate__", "__del__"}
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return "__dict__" in own and not own & special and not has_slots
