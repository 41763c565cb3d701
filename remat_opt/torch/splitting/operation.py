"""One operator of a trace, with a symbol for each tensor, and the ways to turn it into one on matrices."""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx.node import map_aggregate

from remat_opt.torch.private.operators import operator_of, schema_of
from remat_opt.torch.splitting import kernels
from remat_opt.torch.splitting.terms import Shape, Symbol, Term, aten, matrices_of, matrix, rows_of, whole
from remat_opt.torch.tensors import flat


class MixesRows(Exception):
    """Or it does something else that a chunk of rows could not."""


def require(*conditions: object) -> None:
    if not all(conditions):
        raise MixesRows


def without(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else shape[:axis] + shape[axis + 1 :]


def terms_in(args: Any) -> list[Any]:
    return [*map_aggregate(list(args), lambda x: x.term if type(x) is Symbol else x)]


def rows_from(func: Any, args: Sequence[Any], dtype: torch.dtype, count: int, width: int) -> Term:
    return matrix(rows_of, [whole(func, args, dtype, (count, width))], dtype, width)


def as_operand(x: Any, shape: Shape, axis: int | None) -> Any:
    """For a step whose tensors have that shape, but for their number of columns."""
    if type(x) is not Symbol or not (x.shape or x.term.width):
        return getattr(x, "term", x)
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    rows, wanted, width = without(own, axis), without(shape, axis), 1 if axis is None else own[axis]
    require(x.shape, len(own) == len(shape), width)
    if x.term.width:
        require(
            rows == wanted, width == x.term.width, x.axis is None or x.axis + len(own) - len(x.shape) == axis
        )
        return x.term
    if math.prod(rows) == 1:
        return whole(torch.reshape, (x.term, (1, width)), x.dtype, (1, width))
    require(rows == wanted or width == 1, all(a in (1, b) for a, b in zip(rows, wanted, strict=True)))
    spread = tuple(width if i == axis else size for i, size in enumerate(shape))
    return rows_from(kernels.as_matrix, (x.term, own, spread, axis), x.dtype, math.prod(wanted), width)


class Operation:
    """Its `results` have a shape and a dtype. Each method gives their symbols."""

    def __init__(self, func: Any, args: Any, kwargs: Any, results: Sequence[Any]) -> None:
        self.func, self.name, self.results, schema = func, operator_of(func).name, results, schema_of(func)
        positional = [x for x in schema.arguments if not x.kwarg_only]
        self.args = {x.name: args[i] if i < len(args) else x.default_value for i, x in enumerate(positional)}
        self.kwargs = {
            x.name: False for x in schema.arguments if x.kwarg_only and x.name == "keepdim"
        } | kwargs
        self.symbols = [x for x in flat(args) if type(x) is Symbol]
        self.lazy = [x for x in self.symbols if x.term.width]
        self._has_parts = [str(x.type) for x in schema.returns] != ["Tensor"]

    def whole(self, func: Any, args: Any) -> list[Symbol]:
        term = whole(func, terms_in(args), self.results[0].dtype, self.results[0].shape, **self.kwargs)
        parts = [whole(getitem, (term, i), x.dtype, x.shape) for i, x in enumerate(self.results)]
        return [Symbol(x, x.shape, x.dtype) for x in (parts if self._has_parts else [term])]

    def on_matrices(self, shape: Shape, axis: int | None, **changes: Any) -> list[Symbol]:
        """The operator itself, with other values for some of its arguments."""
        given = (changes.get(name, x) for name, x in self.args.items())
        args = [map_aggregate(x, lambda y: as_operand(y, shape, axis)) for x in given]
        kwargs = {name: changes.get(name, x) for name, x in self.kwargs.items()}
        found: list[Symbol] = []
        for i, x in enumerate(self.results):
            require(width := x.shape[axis] if axis is not None and len(x.shape) == len(shape) else 1)
            term = matrix(self.func, args, x.dtype, width, **kwargs) if i == 0 else found[0].term.args[0]
            term = matrix(getitem, (term, i), x.dtype, width) if self._has_parts else term
            found.append(Symbol(term, x.shape, x.dtype, axis if width > 1 else None))
        return found

    def on_rows(self, axis: int | None) -> list[Symbol]:
        """It picks or reorders rows. So it is done to the rows' numbers, which then pick from the inputs."""
        (x, *others), found = self.args.values(), []
        require(self.lazy == [x])
        order, shape = matrices_of([x.term]), tuple(1 if i == x.axis else n for i, n in enumerate(x.shape))
        inputs = {y: y.args[0] for y in order if y.func is rows_of}
        numbers = whole(kernels.row_numbers, (next(iter(inputs.values())), shape), torch.int64, shape)
        numbers = whole(self.func, [numbers, *terms_in(others)], torch.int64, ())
        for i, result in enumerate(self.results):
            own = whole(getitem, (numbers, i), torch.int64, ()) if self._has_parts else numbers
            count = math.prod(result.shape) // (1 if axis is None else x.term.width)
            new = {
                y: rows_from(kernels.chosen_rows, (z, own), y.dtype, count, y.width)
                for y, z in inputs.items()
            }
            for y in order:
                new[y] = new.get(y) or y.with_sources(new)
            found.append(Symbol(new[x.term], result.shape, x.dtype, axis))
        return found

    def summed(self, x: Symbol, divisor: Any) -> Symbol:
        """A sum over the rows is a column until it is read, so that arithmetic on it can still be noted."""
        result = self.results[0]
        require(not result.shape, divisor is None or x.rows)
        dtype = kernels.exact(result.dtype)
        term = matrix(aten.sum.dim_IntList, (x.term, [1], True), dtype, 1, dtype=dtype)
        term = term if divisor is None else matrix(aten.div.Tensor, (term, divisor), dtype, 1)
        return Symbol(term, (), result.dtype, summed=x.rows)
