"""Running a function on fake tensors, to get a graph of pure operations."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from remat_opt.errors import RematError, TraceError
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.dropout import DECOMPOSITIONS
from remat_opt.torch.traced.kernels import traceable_kernels
from remat_opt.torch.traced.origins import Origins
from remat_opt.torch.traced.outside import POINTERS

TRACING_LOCK = threading.RLock()  # tracing patches classes and flags that all threads share
_THREAD = threading.local()


def is_recording() -> bool:
    return getattr(_THREAD, "recording", False)


def value_reads() -> int:
    """How often traced code on this thread has taken a number out of a tensor."""
    return getattr(_THREAD, "value_reads", 0)


def record(call: Call, function: Callable[[Sequence[torch.Tensor], Origins], list[Any]]) -> fx.GraphModule:
    """`function` gets a stand-in for each of the call's tensors."""
    _require_device(call.device)
    caches_casts = torch.is_autocast_cache_enabled()

    def traced(*inputs: torch.Tensor) -> list[Any]:
        # The tracer turns this off, which changes the rounding for a weight that is used twice.
        torch.set_autocast_cache_enabled(caches_casts)
        return function(inputs, Origins(call.sites, get_proxy_mode().tracer))

    with TRACING_LOCK, _explained(call), _tracing(call), call.sizes.mode:
        fakes = [
            call.sizes.stand_in(position, x, call.device if x.is_meta else x.device)
            for position, x in enumerate(call.tensors)
        ]
        with enable_python_dispatcher():
            return make_fx(dispatch_functionalize(traced, _Functional()), DECOMPOSITIONS)(*fakes)


class _Functional(FunctionalTensorMode):
    """Counts reads of values, and pauses the watch for the slow machinery below it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in getattr(func, "tags", ()):
            _THREAD.value_reads = value_reads() + 1
        profiler = sys.getprofile()
        if not callable(profiler):
            return super().__torch_dispatch__(func, types, args, kwargs)
        sys.setprofile(None)
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            sys.setprofile(profiler)


def _require_device(device: torch.device) -> None:
    """Autograd on a fake tensor still asks its device for a stream, and ends the process if there is none."""
    is_available = getattr(getattr(torch, device.type, None), "is_available", bool)
    if device.type != "cpu" and not is_available():
        raise TraceError(
            f"PyTorch cannot trace a backward pass for {device} without such a device. Trace on a machine "
            "that has one, of any size, or leave device= out to plan for the CPU's kernels."
        )


@contextmanager
def _tracing(call: Call) -> Iterator[None]:
    with ExitStack() as stack:
        # With the flag, libraries such as transformers skip their checks on tensors' values.
        for owner, flag in ((torch.compiler, "_is_compiling_flag"), (_THREAD, "recording")):
            stack.callback(setattr, owner, flag, getattr(owner, flag, False))
            setattr(owner, flag, True)
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # one thread is watched
        stack.enter_context(traceable_kernels(call))
        yield


@contextmanager
def _explained(call: Call) -> Iterator[None]:
    try:
        yield
    except RematError:
        raise
    except Exception as error:
        site = call.sites.of_error(error)
        if "data pointer" in str(error) or "data_ptr" in str(error):
            raise site.refusal(*POINTERS) from error
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise site.refusal(
            f"the code cannot be traced ({cause})",
            "Check that it runs on these arguments, and that no branch or shape depends on a tensor's "
            "values, as with .item()",
        ) from error
