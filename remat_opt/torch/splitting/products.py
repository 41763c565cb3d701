"""Recognising a linear layer's call, and which of a model's weights could make a head or a chain."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.autograd import (
    is_transformed,
    top_hooks,
)
from remat_opt.torch.private.modes import (
    Modes,
)

_HEAD_WIDENING = 4  # a head has over this many times as many results as inputs
_MANY_CLASSES = 30_000  # or it has this many
_CHAIN_WIDENING = 2


class Product(NamedTuple):
    """A call of `linear`, or of `addmm`, whose weight is the other way round."""

    function: str
    rows: torch.Tensor
    weights: list[torch.Tensor]  # and the bias, if there is one
    inputs: int
    results: int
    dtype: torch.dtype

    @classmethod
    def of(cls, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Product | None":
        """None for any other call, and for one that PyTorch may refuse."""
        if func is torch.nn.functional.linear and len(args) > 1:
            function, (rows, *weights) = "linear", (x for x in (*args, kwargs.get("bias")) if x is not None)
        elif func is torch.addmm and len(args) == 3 and not kwargs:
            function, rows, weights = "addmm", args[1], [args[2], args[0]]
        else:
            return None
        if not (isinstance(rows, torch.Tensor) and weights and are_ordinary(weights)):
            return None
        if weights[0].dim() != 2 or rows.is_nested or rows.device != weights[0].device:
            return None
        results, inputs = weights[0].shape[:: 1 if function == "linear" else -1]
        has_rows = rows.dim() == 2 or (rows.dim() > 2 and function == "linear")
        if not has_rows or rows.shape[-1] != inputs or any(x.shape != (results,) for x in weights[1:]):
            return None
        kinds, device = {x.dtype for x in (rows, *weights)}, rows.device.type
        if not torch.amp.is_autocast_available(device):
            return None
        if torch.is_autocast_enabled(device) and torch.float64 not in kinds:
            kinds = {torch.get_autocast_dtype(device)}
        return cls(function, rows, weights, inputs, results, *kinds) if len(kinds) == 1 else None


class Widths:
    """Of the chains that a model's weights could make. Where those are not known, any could."""

    def __init__(self, parameters: Iterable[torch.Tensor] | None) -> None:
        self._are_known = parameters is not None
        matrices = (x for x in parameters or () if not torch.nn.parameter.is_lazy(x) and x.dim() == 2)
        shapes = {(*x.shape, x.element_size()) for x in matrices}
        self._narrowed = {("linear", b) if a < b else ("addmm", a) for a, b, _ in shapes if a != b}
        self.element_sizes = {  # by width
            max(a, b): size
            for a, b, size in shapes
            if self.may_start("linear" if a > b else "addmm", min(a, b), max(a, b))
        }

    def __bool__(self) -> bool:
        return bool(self.element_sizes) or not self._are_known

    def may_start(self, function: str, inputs: int, results: int) -> bool:
        """Another weight must narrow the result, or half of it where a gate is fused in."""
        is_narrowed = (function, results) in self._narrowed or (function, results / 2) in self._narrowed
        return results >= _CHAIN_WIDENING * inputs > 0 and (is_narrowed or not self._are_known)


def may_be_head(weight: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(weight) or weight.dim() != 2:
        return False
    classes, width = weight.shape
    return classes > _HEAD_WIDENING * width > 0 or (classes >= _MANY_CLASSES and classes > width > 0)


def are_ordinary(tensors: Sequence[torch.Tensor]) -> bool:
    """Dense and on one device, and outside the model's own checkpointing."""
    return (
        all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_floating_point() for x in tensors)
        and all(
            x.layout == torch.strided and not x.is_nested and x.device == tensors[0].device for x in tensors
        )
        and not is_transformed()
        and ((hooks := top_hooks()) is None or hooks[1].__module__.startswith("remat_opt."))
    )


def refuse_dispatch_modes() -> None:
    """A split runs other operators than eager's, so a mode that changes some would give other results."""
    for mode in Modes.of_the_caller().dispatch:
        if not type(mode).__module__.startswith("torch."):
            raise TraceError(
                f"The step has to be split to keep its budget, and {type(mode).__name__} would not see the "
                "operators that it expects. Leave that mode off, or pass split=False and a larger budget."
            )
