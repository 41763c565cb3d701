"""`compile=True` on the tape: Dynamo captures each block, whose graph runs as calls of the step.

Blocks of one class share their capture, so a deeper model takes no longer to compile. The code between
blocks, and whatever Dynamo cannot capture, runs as it is.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn

from remat_opt.torch.activity import activity
from remat_opt.torch.fusing import fused
from remat_opt.torch.private.compilers import block_settings
from remat_opt.torch.private.modes import Modes
from remat_opt.torch.private.modules import MODULE_CALLS, call_as_usual, call_plainly, intercept_inner_modules
from remat_opt.torch.tensors import tensors_in

_SPARE_CAPTURES = 16  # for a class, beyond one for each of its blocks

_verdicts: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()
_blocks: defaultdict[str, int] = defaultdict(int)  # by the name of their class


def with_compiled_blocks(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    owner, before = getattr(forward, "__self__", None), activity.on_module
    if not isinstance(owner, nn.Module):
        activity.on_module = _call_module
    intercept_inner_modules(activity)
    try:
        if isinstance(owner, nn.Module):
            return _call(owner, getattr(forward, "__func__", None), args, kwargs)
        return forward(*args, **kwargs)
    finally:
        activity.on_module = before


def _call_module(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _call(module, call_as_usual, args, kwargs)


def _call(module: nn.Module, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    is_plain = all(type(x) in (torch.Tensor, nn.Parameter) for x in tensors_in((args, kwargs)))
    is_compiled = _is_block(module) and is_plain and torch.is_grad_enabled()
    is_compiled = is_compiled and not Modes.of_the_caller().may_change_values
    before, activity.on_module = activity.on_module, None if is_compiled else _call_module
    try:
        return (_call_block if is_compiled else _run)(module, method, args, kwargs)
    finally:
        activity.on_module = before


def _call_block(self: nn.Module, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = type(self).__name__
    with block_settings(_blocks[name] + _SPARE_CAPTURES):
        return _compiled(name)(self, call_plainly if method is call_as_usual else method, args, kwargs)


MODULE_CALLS.add(_call_block.__code__)


def _run(module: nn.Module, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return method(module, *args, **kwargs)


@cache
def _compiled(name: str) -> Any:
    """Dynamo keeps its captures with a function's code, and only so many."""
    own = FunctionType(_run.__code__.replace(co_name=name), globals())
    return torch.compile(own, backend=_backend, dynamic=True)


def _backend(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
    return fused(graph, is_taped=True).forward


def _is_block(module: nn.Module) -> bool:
    """It holds no list of blocks, and is more than one of PyTorch's own layers."""
    if module not in _verdicts:
        is_layer = type(module).__module__.startswith("torch.nn.") and not _has_parts(module)
        _verdicts[module] = not (is_layer or any(map(_is_list_of_blocks, module.modules())))
        _blocks[type(module).__name__] += 1
    return _verdicts[module]


def _is_list_of_blocks(module: nn.Module) -> bool:
    blocks = sum(map(_has_parts, module.children()))
    return blocks > (0 if isinstance(module, nn.ModuleList) else 1) and isinstance(
        module, nn.ModuleList | nn.Sequential
    )


def _has_parts(module: nn.Module) -> bool:
    return next(module.children(), None) is not None
