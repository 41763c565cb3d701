"""Sizes that differ between calls, such as a sequence's length, as symbols of one trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from remat_opt.torch.private.tensors import trees
from remat_opt.torch.private.tracing import FakeTensor, FakeTensorMode, evaluated, formula_of, new_symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Values = tuple[int, ...]  # by symbol
Binding = Callable[[Any], Any]  # from a size that may be symbolic to its value


class Sizes:
    """The shapes that one trace serves: those of `tensors`, but for the `varying` positions and dimensions.

    Varying axes of equal length share a symbol. A tensor with such an axis is traced as dense.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], varying: Iterable[tuple[int, int]] = ()) -> None:
        axes = {(i, dim): tensors[i].shape[dim] for i, dim in varying if tensors[i].shape[dim] > 1}
        lengths = list(dict.fromkeys(axes.values()))
        self._axes = {axis: lengths.index(length) for axis, length in axes.items()}
        self._layouts = [(x.shape, x.stride()) for x in tensors]
        self.orders = {position: tensors[position].dim_order() for position, _ in axes}
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._env if axes else None)
        self.symbols = [new_symbol(self._env, f"size{index}", length) for index, length in enumerate(lengths)]
        self._guards: tuple[int, Any] = (-1, None)

    def _shape(self, position: int, values: Sequence[Any]) -> tuple[Any, ...]:
        axes, shape = self._axes, enumerate(self._layouts[position][0])
        return tuple(values[axes[position, dim]] if (position, dim) in axes else n for dim, n in shape)

    def stand_in(self, position: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """To be called under `mode`."""
        if position not in self.orders:
            return torch.empty_strided(*self._layouts[position], dtype=dtype, device=device)
        shape = self._shape(position, self.symbols)
        return torch.empty_permuted(shape, self.orders[position], dtype=dtype, device=device)

    def values_for(self, tensors: Sequence[torch.Tensor]) -> Values | None:
        """None if the trace does not serve them. Their ranks are those that it was made for."""
        values = tuple({symbol: tensors[i].shape[dim] for (i, dim), symbol in self._axes.items()}.values())
        fits = all(
            x.shape == self._shape(i, values) if i in self.orders else (x.shape, x.stride()) == layout
            for i, (x, layout) in enumerate(zip(tensors, self._layouts, strict=True))
        )
        return values if fits and self.allow(values) else None

    def allow(self, values: Values) -> bool:
        """Whether all that tracing and compiling have assumed of the sizes holds for these."""
        if values and self._guards[0] != len(self._env.guards):
            code = self._env.produce_guards_expression(self.symbols, ignore_static=False)
            self._guards = len(self._env.guards), code and compile(code, "<guards on sizes>", "eval")
        return not self._guards[1] or bool(self._env.evaluate_guards_expression(self._guards[1], values))

    def misfits(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The positions of those that `as_traced` copies."""
        return [i for i, order in self.orders.items() if not tensors[i].permute(order).is_contiguous()]

    def as_traced(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arranged = list(tensors)
        for i in self.misfits(tensors):
            order = self.orders[i]
            arranged[i] = tensors[i].permute(order).contiguous().movedim(tuple(range(len(order))), order)
        return arranged

    def bound_to(self, values: Sequence[Any]) -> Binding:
        """`values` are numbers, or the symbolic inputs of a graph that is being built."""
        known = dict(zip(map(formula_of, self.symbols), values, strict=True))
        value_of = cache(lambda formula: evaluated(formula, known))
        return lambda size: value_of(size.node.expr) if isinstance(size, SYMBOLIC) else size


@contextmanager
def fixed_sizes(graph: fx.Graph, size: Binding) -> Iterator[None]:
    """In the block, the graph's nodes describe values of plain sizes, which share storage as before."""
    mode, storages = FakeTensorMode(), dict[int, torch.UntypedStorage]()

    def fixed(x: Any) -> Any:
        if not isinstance(x, FakeTensor):
            return size(x)
        blank, old = torch.empty(0, dtype=x.dtype, device="meta"), x.untyped_storage()
        storage = storages.setdefault(id(old), torch.UntypedStorage(size(old.nbytes()), device="meta"))
        blank.set_(storage, size(x.storage_offset()), [*map(size, x.shape)], [*map(size, x.stride())])
        return FakeTensor(mode, blank, x.device)

    symbolic = {node: node.meta["val"] for node in graph.nodes if "val" in node.meta}
    try:
        for node, value in symbolic.items():
            node.meta["val"] = trees.tree_map(fixed, value)
        yield
    finally:
        for node, value in symbolic.items():
            node.meta["val"] = value
