"""Computing a value that is still waiting before one of its operands is written."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from remat_opt.torch.call_rules import name_of, written_by
from remat_opt.torch.private.modes import (
    Lingering,
    is_compiling,
    linger,
    take_out,
    unrecorded,
    unseen_by_dynamo,
)
from remat_opt.torch.private.tensors import is_alias_of
from remat_opt.torch.splitting.regions import read
from remat_opt.torch.splitting.values import Value, waiting
from remat_opt.torch.tensors import plain_tensors


def guard(value: Value) -> None:
    """Until a loss uses it, it may be wanted for its own sake. It is computed in time, if it fits."""
    value.is_guarded = value.nbytes <= value.call.policy.room
    if value.is_guarded:
        linger(take_out(_Guard) or [_Guard()])
        _watch_optimizers()


class _Guard(Lingering):
    @unseen_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (torch.compiler.is_dynamo_compiling() or is_compiling()):
            values = _guarded()
            self.is_over = not values
            read_before(func, args, kwargs or {}, values)
        return func(*args, **(kwargs or {}))


def _guarded() -> list[Value]:
    return [x for x in waiting() if x.is_guarded and not x.is_bypassed]


@functools.cache
def _watch_optimizers() -> None:
    def before_step(*_: Any) -> None:
        for x in (x for x in _guarded() if x.is_waiting and not x.is_stale()):
            read(x, "")

    register_optimizer_step_pre_hook(before_step)


def read_before(func: Any, args: Any, kwargs: Any, values: Sequence[Value]) -> None:
    """Compute those whose operand the call writes."""
    written = written_by(func, args, kwargs)
    for value in values if written is not None else ():
        with unrecorded():
            is_due = any(is_alias_of(x.tensor, y) for x in value.call.givens for y in plain_tensors(written))
        if is_due and value.is_waiting and not value.is_stale():
            read(value, name_of(func))
