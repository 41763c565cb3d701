"""Expressions that have not been computed, over the tensors that they will be computed from."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.fx.node import map_aggregate

from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.private.operators import CAST
from remat_opt.torch.private.tensors import changes_of
from remat_opt.torch.seals import Seal
from remat_opt.torch.tensors import flat

Item = TypeVar("Item")
Shape = tuple[int, ...]

aten = torch.ops.aten


@dataclass(eq=False)
class Term:
    """`func(*args, **kwargs)`, where a term among the `args` stands for its value.

    One with a `width` is a matrix, of which a chunk holds some rows. Any other is computed whole.
    """

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    shape: Shape = ()  # of a whole one
    width: int = 0
    widest: int = 0  # of the matrices that it comes from, itself included
    requires_grad: bool = False
    sources: list["Term"] = field(default_factory=list)

    @property
    def row_bytes(self) -> int:
        return int(self.width * self.dtype.itemsize)

    @property
    def is_narrow(self) -> bool:
        return 2 * self.width <= self.widest

    def with_sources(self, new: Mapping["Term", Any], width: int = 0) -> "Term":
        args = map_aggregate(self.args, lambda x: new.get(x, x) if isinstance(x, Term) else x)
        term = matrix(self.func, args, self.dtype, width or self.width, **self.kwargs)
        term.widest = width or self.widest
        return term

    def detached(self) -> "Term":
        return _added(Term(aten.detach.default, [self], {}, self.dtype, self.shape, self.width))

    def cast(self, dtype: torch.dtype) -> "Term":
        return _added(Term(CAST, [self], {"dtype": dtype}, dtype, self.shape, self.width))


class Given(Term):
    """A real tensor. It is sealed, since fused optimizers and writes through `.data` move no version."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(None, (), {}, tensor.dtype, tuple(tensor.shape), requires_grad=tensor.requires_grad)
        self.tensor, self._version = tensor, changes_of(tensor)
        # On an accelerator a seal is a mark, which the tape needs for its own values.
        self._seal = Seal(tensor) if tensor.is_cpu or isinstance(tensor, torch.nn.Parameter) else None

    def has_changed(self) -> bool:
        with unrecorded():
            is_broken = self._seal is not None and self._seal.is_broken(self.tensor)
            return is_broken or changes_of(self.tensor) != self._version


@dataclass(frozen=True)
class Symbol:
    """A tensor in terms of a term. The matrix's rows are in the order of the tensor's other axes."""

    term: Term
    shape: Shape
    dtype: torch.dtype
    axis: int | None = None  # that of the matrix's columns, if it has more than one
    summed: int | None = None  # for the sum of a column, its length

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.term.width if self.summed is None else self.summed


def whole(func: Any, args: Sequence[Any], dtype: torch.dtype, shape: Shape, /, **kwargs: Any) -> Term:
    return _added(Term(func, args, kwargs, dtype, tuple(shape)))


def matrix(func: Any, args: Sequence[Any], dtype: torch.dtype, width: int, /, **kwargs: Any) -> Term:
    return _added(Term(func, args, kwargs, dtype, width=width))


def rows_of(tensor: torch.Tensor) -> torch.Tensor:
    """The function of a matrix that takes each chunk's rows from a whole term."""
    return tensor


_known: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def _added(term: Term) -> Term:
    """Equal terms are one object, so that what two calls have in common is computed once."""
    parts = [x if isinstance(x, Term) else repr(x) for x in flat(term.args)]
    term.sources = [x for x in parts if isinstance(x, Term)]
    is_cut = term.func is aten.detach.default or str(term.func).endswith("_like.default")
    term.requires_grad = term.dtype.is_floating_point and any(x.requires_grad for x in term.sources) > is_cut
    term.widest = term.width and max([term.width, *(x.widest for x in term.sources)])
    return _known.setdefault((term.func, repr(term.kwargs), term.width, term.shape, *parts), term)


def upstream(ends: Iterable[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """They and all that they come from, each after its sources."""
    order: dict[Item, None] = {}
    pending = [(x, False) for x in reversed(list(ends))]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            order[item] = None
        elif item not in order:
            pending += [(item, True), *((x, False) for x in reversed(list(sources(item))))]
    return list(order)


def matrices_of(ends: Iterable[Term]) -> list[Term]:
    return upstream(ends, lambda term: (x for x in term.sources if x.width))


def evaluate(ends: Sequence[Term], stand_ins: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
    """Whole terms, as calls of the step. `stand_ins` replace given tensors, which go by their id."""
    values: dict[Term, Any] = {}
    for x in upstream(ends, lambda term: term.sources):
        args = map_aggregate(x.args, lambda y: values[y] if isinstance(y, Term) else y)
        values[x] = stand_ins.get(id(x.tensor), x.tensor) if type(x) is Given else x.func(*args, **x.kwargs)
    return [values[x] for x in ends]
