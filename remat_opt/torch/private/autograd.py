"""Autograd's nodes and its engine, which have no public description."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction

from remat_opt.torch.private.modes import unseen_by_dynamo

# The engine runs the ready node with the highest number first. Each thread counts by itself.
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
running_node = torch._C._current_autograd_node
running_pass: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside a backward pass
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# The shapes of the gradients that a node expects, which are known before any is computed.
expected_gradients: Callable[[Any], Sequence[Any]] = attrgetter("_input_metadata")
post_accumulate_hooks: Callable[[torch.Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")
SETTERS = torch._C._set_grad_enabled, torch._C._set_multithreading_enabled  # which function modes get to see
RESET_HOOKS = torch.Tensor._backward_hooks.__set__  # autograd's own call, which a tensor subclass gets to see

# The pair of saved-tensor hooks in force, or None, to tell whether the model has checkpointing of its own.
top_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


# Attributes of a custom function of this package: what tells it from others, and which of its arguments are
# tensors, unless those come first.
OWN_OPTIONS, OWN_TENSORS = "remat_opt_options", "remat_opt_tensors"

STAND_INS: dict[type, Callable[[Any], torch.Tensor]] = {}  # each class, with the way to a real tensor

untransformed = torch._C._DisableFuncTorch


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which a rerun would lack."""
    return bool(torch._C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def is_in_custom_forward() -> bool:
    """Inside a custom function, intercepted or not. Autograd turns forward-mode differentiation off there."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_below_autograd() -> bool:
    is_off = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    return is_off and not torch.is_inference_mode_enabled()


def saved_options(node: Any) -> list[Any]:
    """The plain values that it saved, such as an axis. Sizes are left out."""
    return [getattr(node, name) for name in _option_names(node.__class__)]


@functools.cache
def _option_names(kind: Any) -> list[str]:
    names = [x for x in dir(kind) if x.startswith("_saved_") and not hasattr(kind, f"_raw{x}")]
    return [x for x in names if "_sym_" not in x and "size" not in x]


class _Interception(threading.local):
    handler: Callable[..., Any] | None = None


_interception = _Interception()


def apply_plainly(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A custom autograd function's `apply`, past the interception."""
    return super(_SingleLevelFunction, function).apply(*with_values(args), **kwargs)


def with_values(args: Sequence[Any]) -> Sequence[Any]:
    """A tensor subclass is not told of a custom function that takes it, so those in `STAND_INS` are here."""
    return [STAND_INS[type(x)](x) if type(x) in STAND_INS else x for x in args]


def apply_as_usual(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    handler = _interception.handler
    if handler is None or torch.compiler.is_compiling():
        return apply_plainly(function, *args, **kwargs)
    return handler(function, args, kwargs)


def intercept_functions(handler: Callable[..., Any] | None) -> None:
    """Send this thread's calls of custom autograd functions to `handler`, which no mode would see.

    The base class is patched, since libraries keep `Function.apply` in variables. Other threads pass through.
    From PyTorch 2.14, so does an `apply` that was put in a variable before the patch.
    """
    if "apply" not in vars(_SingleLevelFunction):
        unseen_by_dynamo(apply_plainly, and_callees=False)
        _SingleLevelFunction.apply = classmethod(unseen_by_dynamo(apply_as_usual, and_callees=False))
        # From PyTorch 2.14 it is native, and would not come to the base class.
        if vars(torch.autograd.Function)["apply"] is vars(torch._C._FunctionBase)["apply"]:
            del torch.autograd.Function.apply
    _interception.handler = handler


@contextmanager
def intercepting(handler: Callable[..., Any] | None) -> Iterator[None]:
    before = _interception.handler
    intercept_functions(handler)
    try:
        yield
    finally:
        _interception.handler = before


def owning_functions(name: str, applied: list[Any]) -> AbstractContextManager[None]:
    """Mark the compiled functions that are applied, and their nodes, as known to have no side effects.

    Each is added to `applied`, with its arguments and its results.
    """
    outer = _interception.handler

    def handler(function: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(function, OWN_OPTIONS):
            function.metadata.bw_donated_idxs = []  # None would forbid a second backward pass
            for kind in (function, function._backward_cls):
                setattr(kind, OWN_OPTIONS, (name,))
                setattr(kind, OWN_TENSORS, [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)])
        with intercepting(outer):
            applied.append((function, args, apply_as_usual(function, *args, **kwargs)))
        return applied[-1][2]

    return intercepting(unseen_by_dynamo(handler))


not_intercepted = functools.partial(intercepting, None)


def is_latest_clone(tensor: torch.Tensor) -> bool:
    """Whether autograd's last node is the clone that made it. Such a node saves nothing itself."""
    node = tensor.grad_fn
    return type(node).__name__ == "CloneBackward0" and sequence_number(node) + 1 == next_sequence_number()
