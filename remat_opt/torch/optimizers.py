"""Noticing optimizers' steps. A fused one, or one that writes through `.data`, moves no version."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_steps = 0
_last_step: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def steps_so_far() -> int:
    return _steps


def was_stepped(storage: torch.UntypedStorage, since: int) -> bool:
    return _steps != since and _last_step.get(storage, 0) > since


def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """It only looks, so models that are not wrapped are unaffected."""
    global _steps
    if torch.compiler.is_compiling():
        return
    _steps += 1
    for group in optimizer.param_groups:
        for x in group["params"]:
            if (
                type(x) in (torch.nn.Parameter, torch.Tensor)
                and x.grad is not None
                and x.layout == torch.strided
            ):
                _last_step[x.untyped_storage()] = _steps


register_optimizer_step_post_hook(_note_step)
