"""A module's own tables, and its calls. The public iterators cost a tenth of a small model's step."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch.nn import Module, MultiheadAttention, TransformerEncoder, TransformerEncoderLayer

from remat_opt.torch.private.modes import Modes, function_mode_count, unseen_by_dynamo

# A module's call with its hooks, uncompiled. A frame of it on the stack names a running layer.
call_plainly = Module._call_impl
MODULE_CALLS = {call_plainly.__code__}
call_as_usual = Module._wrapped_call_impl

COMPILED_CALL = "_compiled_call_impl"  # where `Module.compile` puts its result

INDUCTOR = "inductor"

tables_of = attrgetter("_modules", "_parameters", "_buffers")

_has_torch_function = torch.overrides.has_torch_function


def compiled_part(module: Module) -> tuple[Module, str] | None:
    """For a result of `torch.compile` or `Module.compile`: what it was given, and the backend's name."""
    if "dynamo_ctx" in vars(module):
        found = getattr(module.dynamo_ctx, "callback", None)
        while found is not None and not hasattr(found, "_compiler_name"):
            found = getattr(found, "_torchdynamo_orig_backend", None)
        return None if found is None else (module._orig_mod, found._compiler_name)
    if (call := vars(module).get(COMPILED_CALL)) is None:
        return None
    return module, INDUCTOR if getattr(call, "get_compiler_config", type(None))() else "eager"


class _Interception:
    handler: Callable[..., Any] | None = None
    thread: Any = None
    is_lasting = False


def _call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call_as_usual(module, *args, **kwargs)
    thread = _Interception.thread
    handler = thread.on_module if thread.is_inside else _Interception.handler
    return call_as_usual(module, *args, **kwargs) if handler is None else handler(module, args, kwargs)


def intercept_modules(handler: Callable[..., Any] | None, thread: Any) -> None:
    """Send modules' calls to `handler`, unless `thread.is_inside`. A hook could not stand round a call."""
    _Interception.handler, _Interception.thread = handler, thread
    is_needed = handler is not None or _Interception.is_lasting
    Module.__call__ = unseen_by_dynamo(_call, and_callees=False) if is_needed else call_as_usual


def intercept_inner_modules(thread: Any) -> None:
    """Send the other calls to `thread.on_module`, from now on: Dynamo would capture again after a change."""
    if not _Interception.is_lasting:
        _Interception.is_lasting = True
        intercept_modules(_Interception.handler, thread)


def _has_callers_function(arguments: Any) -> bool:
    with Modes.of_the_caller().in_force():
        return bool(_has_torch_function(arguments))


@contextmanager
def keeping_fast_paths() -> Iterator[None]:
    """PyTorch's attention layers take other kernels in evaluation, unless a function mode is on.

    Ours must not count. The test is swapped only for a while, since TorchScript knows it by its identity.
    """
    is_outermost = torch.overrides.has_torch_function is _has_torch_function
    torch.overrides.has_torch_function = _has_callers_function
    try:
        yield
    finally:
        if is_outermost:
            torch.overrides.has_torch_function = _has_torch_function


@functools.cache
def keep_fast_paths() -> None:
    """Also where such a layer runs under a mode that lingers."""

    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if module.training or torch.compiler.is_compiling() or not function_mode_count():
            return call_plainly(module, *args, **kwargs)
        with keeping_fast_paths():
            return call_plainly(module, *args, **kwargs)

    for kind in (MultiheadAttention, TransformerEncoderLayer, TransformerEncoder):
        kind._call_impl = call
