"""Sizes that differ between calls, such as a sequence's length, as symbols of one trace."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from remat_opt.torch.private.tensors import trees
from remat_opt.torch.private.tracing import (
    FakeTensor,
    FakeTensorMode,
    evaluated,
    new_symbol,
    original_formula,
)

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Axis = tuple[int, int]  # a tensor's position in the call, and one of its dimensions
Values = tuple[int, ...]  # by symbol


class Sizes:
    """The shapes that one trace serves. With no `varying` axes, that is those of `tensors` alone.

    Varying axes of equal length share a symbol. A tensor with such an axis is traced as dense.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], varying: Sequence[Axis] = ()) -> None:
        self._layouts = [(x.shape, x.stride()) for x in tensors]
        axes = [(position, dim) for position, dim in varying if tensors[position].shape[dim] > 1]
        lengths = list(dict.fromkeys(tensors[position].shape[dim] for position, dim in axes))
        self.axes = {(position, dim): lengths.index(tensors[position].shape[dim]) for position, dim in axes}
        self.orders = {position: tensors[position].dim_order() for position, _ in axes}
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._env if axes else None)
        self.symbols = [new_symbol(self._env, f"size{index}", length) for index, length in enumerate(lengths)]
        self._guards: tuple[int, Any] = (-1, None)

    def stand_in(self, position: int, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """To be called under `mode`."""
        if position not in self.orders:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        shape = [
            self.symbols[self.axes[position, dim]] if (position, dim) in self.axes else length
            for dim, length in enumerate(like.shape)
        ]
        return torch.empty_permuted(shape, self.orders[position], dtype=like.dtype, device=device)

    def values_for(self, tensors: Sequence[torch.Tensor]) -> Values | None:
        """None if the trace does not serve them. Their ranks are those that it was made for."""
        if not self.axes:
            return () if [(x.shape, x.stride()) for x in tensors] == self._layouts else None
        found: dict[int, int] = {}
        for position, (x, (shape, strides)) in enumerate(zip(tensors, self._layouts, strict=True)):
            if position not in self.orders and (x.shape, x.stride()) != (shape, strides):
                return None
            for dim, length in enumerate(x.shape if position in self.orders else ()):
                symbol = self.axes.get((position, dim))
                if length != (shape[dim] if symbol is None else found.setdefault(symbol, length)):
                    return None
        values = tuple(found[symbol] for symbol in range(len(self.symbols)))
        return values if self.allow(values) else None

    def allow(self, values: Values) -> bool:
        """Whether all that tracing and compiling have assumed of the sizes holds for these."""
        if self._guards[0] != len(self._env.guards):
            code = self._env.produce_guards_expression(self.symbols, ignore_static=False)
            self._guards = len(self._env.guards), code and compile(code, "<guards on sizes>", "eval")
        return not self._guards[1] or bool(self._env.evaluate_guards_expression(self._guards[1], values))

    def copied_bytes(self, tensors: Sequence[torch.Tensor]) -> int:
        """What `as_traced` allocates."""
        return sum(tensors[position].nbytes for position in self._misfits(tensors))

    def as_traced(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arranged = list(tensors)
        for position in self._misfits(tensors):
            order = self.orders[position]
            arranged[position] = (
                tensors[position].permute(order).contiguous().movedim(tuple(range(len(order))), order)
            )
        return arranged

    def _misfits(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return [i for i, order in self.orders.items() if not tensors[i].permute(order).is_contiguous()]

    def bound_to(self, values: Sequence[Any]) -> "Binding":
        return Binding({original_formula(x): value for x, value in zip(self.symbols, values, strict=True)})


class Binding:
    """Values for the symbols: numbers, or the symbolic inputs of a graph that is being built."""

    def __init__(self, values: Mapping[sympy.Symbol, Any]) -> None:
        self._values = dict(values)
        self._known: dict[sympy.Expr, Any] = {}

    def __call__(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        formula = size.node.expr
        if formula not in self._known:
            self._known[formula] = evaluated(formula, self._values)
        return self._known[formula]


def is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("size"), SYMBOLIC)


def detach_sizes(graph: fx.Graph) -> None:
    """A size is then computed from the symbols, and keeps no tensor alive."""
    for node in graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), SYMBOLIC):
            node.target, node.args, node.kwargs = int, (), {}
            node.meta["size"] = node.meta["val"]


@contextmanager
def fixed_sizes(graph: fx.Graph, binding: Binding) -> Iterator[None]:
    """In the block, the graph's nodes describe values of plain sizes, which share storage as before."""
    mode, storages = FakeTensorMode(), dict[int, torch.UntypedStorage]()

    def fixed(x: Any) -> Any:
        if not isinstance(x, FakeTensor):
            return binding(x)
        storage = x.untyped_storage()
        if id(storage) not in storages:
            storages[id(storage)] = torch.UntypedStorage(binding(storage.nbytes()), device="meta")
        layout = binding(x.storage_offset()), [*map(binding, x.shape)], [*map(binding, x.stride())]
        blank = torch.empty(0, dtype=x.dtype, device="meta")
        return FakeTensor(mode, blank.set_(storages[id(storage)], *layout), x.device)

    symbolic = {node: node.meta["val"] for node in graph.nodes if "val" in node.meta}
    try:
        for node, value in symbolic.items():
            node.meta["val"] = trees.tree_map(fixed, value)
        yield
    finally:
        for node, value in symbolic.items():
            node.meta["val"] = value
