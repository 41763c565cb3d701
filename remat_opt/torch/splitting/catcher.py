"""Watching a step's calls for the products that start a region, and for those that would spoil one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from remat_opt.torch.call_rules import name_of
from remat_opt.torch.private.autograd import is_below_autograd, top_hooks, with_values
from remat_opt.torch.private.modes import (
    is_compiling,
    leave,
    other_dispatch_modes,
    unseen_by_dynamo,
    without_function_modes,
)
from remat_opt.torch.splitting.deferred import DESCRIPTIONS, Deferred, noted
from remat_opt.torch.splitting.embedding import embed, is_usual
from remat_opt.torch.splitting.guarding import guard, read_before
from remat_opt.torch.splitting.operators import autocast_of
from remat_opt.torch.splitting.policy import Policy
from remat_opt.torch.splitting.quantised import as_linear
from remat_opt.torch.splitting.regions import may_put_off, read
from remat_opt.torch.splitting.values import waiting
from remat_opt.torch.tensors import flat

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Each with the position of its rows. The weight comes next.
_PRODUCTS = dict.fromkeys([functional.linear, torch.matmul, torch.mm, torch.Tensor.mm], 0)
_PRODUCTS |= {torch.Tensor.matmul: 0, torch.Tensor.__matmul__: 0, torch.addmm: 1}


class Catcher(TorchFunctionMode):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def end(self, *, has_failed: bool) -> None:
        """What is still waiting is computed before the weights can change, but for logits and their like."""
        leave(self)
        policy = self.policy
        try:
            values = [x for x in reversed(waiting()) if x.call.policy is policy and not has_failed]
            for x in (x for x in sorted(values, key=lambda x: not x.is_narrow) if x.is_waiting):
                may_wait = not (x.is_narrow or x.is_inner)
                if not (may_wait and (x.is_bypassed or policy.leaves(x.nbytes, x.call.is_sure))):
                    if x.is_narrow or not x.is_stale():
                        read(x, "")
                elif not policy.is_trained:
                    guard(x)
        finally:
            policy.end()

    @unseen_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or func in DESCRIPTIONS or is_compiling() or is_below_autograd():
            return func(*args, **kwargs)
        if self.policy.is_idle:
            return func(*args, **kwargs)
        result = None
        if self.policy.gradients > 0:
            self.policy.note_weights(args)
        if func in _PRODUCTS and len(args) > (first := _PRODUCTS[func]) + 1:
            rows, weight = args[first : first + 2]
            with without_function_modes():
                is_matrix = type(weight) in _PLAIN and not weight.is_nested and weight.dim() == 2
                shape = weight.shape[:: 1 if func is functional.linear else -1] if is_matrix else ()
            if shape:
                args = (*args[:first], rows := _unless_continued(rows, shape[0]), *args[first + 1 :])
                result = self._start(func, args, kwargs, self._is_sure(rows, *shape))
        elif func is functional.embedding and is_usual(*args, **kwargs):
            (indices, weight), (classes, width) = args, args[1].shape
            if self.policy.defers(indices.numel(), classes, width, _itemsize(weight), is_product=False):
                result = embed(self.policy.tied, indices, weight, kwargs["padding_idx"])
        else:
            result = self._quantised(func, args, kwargs)
        if result is None:
            self._make_way(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def before_custom(self, function: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """No mode sees inside a custom function. Returns its result if it is noted, or else its arguments."""
        if self.policy.is_idle:
            return None, with_values(args)
        if (result := self._quantised(function, args, {})) is not None:
            return result, args
        self._make_way(function, args, {})
        return None, with_values(args)

    def _quantised(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Its own kernel rounds differently, so it is taken apart only for a split."""
        if (linear := as_linear(func, args, kwargs)) is None or not may_put_off():
            return None
        (shape, weight, bias), rows = linear, _unless_continued(args[0], linear[0][0])
        if type(rows) is Deferred:
            return functional.linear(rows, weight(), bias) if rows._value.call.is_sure else None
        is_sure = self._is_sure(rows, *shape)
        return self._start(functional.linear, (rows, weight(), bias), {}, True) if is_sure else None

    def _is_sure(self, rows: Any, results: int, inputs: int) -> bool | None:
        """None for a product that is to run now."""
        with without_function_modes():
            if type(rows) not in _PLAIN or rows.is_nested or rows.is_meta or not rows.is_floating_point():
                return None
            return self.policy.defers(math.prod(rows.shape[:-1]), results, inputs, _itemsize(rows))

    def _start(self, func: Any, args: Any, kwargs: Any, is_sure: bool | None) -> Any:
        if is_sure is None:
            return None
        for mode in other_dispatch_modes():
            self.policy.tally.obstacle = 0, f"Nothing is split under {type(mode).__name__}, a dispatch mode."
        self.policy.hooks = top_hooks() if may_put_off() else self.policy.hooks
        return noted(self.policy, func, args, kwargs, is_sure=is_sure)

    def _make_way(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """A value is computed before its operand is written.

        One that may yet stay whole also comes before another use of its operand. The operand's gradient is
        then summed in eager's order.
        """
        values = [x for x in waiting() if x.call.policy is self.policy and (x.is_narrow or not x.is_bypassed)]
        if values:
            read_before(func, args, kwargs, values)
            used = () if Deferred in map(type, args) else {*map(id, flat(args))}
            for x in (x for x in values if x.is_waiting and not x.call.is_sure):
                if any(id(y.tensor) in used and y.requires_grad for y in x.call.givens):
                    read(x, name_of(func))


def _itemsize(tensor: torch.Tensor) -> int:
    """Of a product with it."""
    return int(((tensor.dtype != torch.float64 and autocast_of(tensor.device)) or tensor.dtype).itemsize)


def _unless_continued(rows: Any, results: int) -> Any:
    """A narrow value ends its region before a product that may start another."""
    if type(rows) is not Deferred:
        return rows
    value = rows._value
    is_over = value.is_narrow and (2 * results > value.symbol.term.widest or not value.is_open())
    return rows.computed() if is_over or value.tensor is not None else rows
