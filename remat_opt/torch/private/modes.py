"""The stacks of function modes and dispatch modes. The public way in and out is only at the top."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _python_dispatch as dispatch
from torch.utils._device import DeviceContext

Function = TypeVar("Function", bound=Callable[..., Any])

function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
# A mode that is entered in one autograd hook and left in another cannot be a `with` block.
push_dispatch_mode, pop_dispatch_mode = dispatch._push_mode, dispatch._pop_mode
# A subclass's own handler, and our bookkeeping, must reach the plain operations.
without_subclasses = torch._C.DisableTorchFunctionSubclass
without_function_modes = torch._C.DisableTorchFunction


class Modes(NamedTuple):
    """Each stack from its bottom."""

    function: Sequence[Any] = ()
    dispatch: Sequence[Any] = ()

    @classmethod
    def now(cls) -> "Modes":
        return cls(_get_current_function_mode_stack(), dispatch._get_current_dispatch_mode_stack())

    @classmethod
    def of_the_caller(cls) -> "Modes":
        return cls(*([x for x in stack if not _is_ours(x)] for stack in cls.now()))

    @classmethod
    def without_callers(cls) -> "Modes":
        """Less the caller's function modes."""
        now = cls.now()
        return cls([x for x in now.function if _is_ours(x)], now.dispatch)

    @property
    def may_change_values(self) -> bool:
        return bool(self.dispatch) or any(type(x) is not DeviceContext for x in self.function)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        before = Modes.now()
        self._install()
        try:
            yield
        finally:
            before._install()

    def _install(self) -> None:
        _set_function_modes(self.function)
        for mode in reversed(dispatch._get_current_dispatch_mode_stack()):
            torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
        for mode in self.dispatch:
            push_dispatch_mode(mode)


def other_dispatch_modes() -> list[Any]:
    """Those of the caller's that are not PyTorch's own, and so may change what an operator computes."""
    modes = Modes.of_the_caller().dispatch if dispatch_mode_count() else ()
    return [x for x in modes if not type(x).__module__.startswith("torch.")]


def _is_ours(mode: object) -> bool:
    return type(mode).__module__.startswith("remat_opt.")


def _set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(function_mode_count()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_compiling() -> bool:
    """Whether a compiler is at work on this call, on fake tensors. The public test takes twice as long."""
    return torch.compiler._is_compiling_flag


def is_capturing_a_frame() -> bool:
    """Dynamo looks at the real tensors before it compiles, and again as it makes its guards."""
    return torch._guards.CompileContext.try_get() is not None


def is_exporting() -> bool:
    """The call then builds a program, and trains nothing."""
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())


def has_own_handler(types: Sequence[Any]) -> bool:
    """Whether a tensor subclass among them would take a call that the modes decline."""
    off = torch._C._disabled_torch_function_impl
    is_own = any(kind is not torch.Tensor and kind.__torch_function__ is not off for kind in types)
    return is_own and torch._C._is_torch_function_enabled()


def enter_beneath(mode: Any, *, lowest: bool = False) -> None:
    """Put a function mode under the caller's, so that it sees the calls as those have changed them."""
    modes = _get_current_function_mode_stack()
    modes.insert(0 if lowest else _above_ours(modes), mode)
    _set_function_modes(modes)


def _above_ours(modes: Sequence[Any]) -> int:
    return max((place + 1 for place, x in enumerate(modes) if _is_ours(x)), default=0)


def leave(mode: Any) -> None:
    _set_function_modes([x for x in _get_current_function_mode_stack() if x is not mode])


def take_out(kind: type) -> list[Any]:
    """Remove the function modes of a class, and return them."""
    modes = _get_current_function_mode_stack() if function_mode_count() else []
    if found := [x for x in modes if isinstance(x, kind)]:
        _set_function_modes([x for x in modes if not isinstance(x, kind)])
    return found


class Lingering(TorchFunctionMode):
    """A mode that stays on after the call that began it, until it `is_over`."""

    is_over = False
    stays_on = False  # inside a step too
    height = 0  # a higher one sees a call first


def linger(modes: Sequence[Lingering]) -> None:
    """Put them under the caller's modes. Only that of `set_default_device` must lie lower still."""
    if modes or function_mode_count():
        torch.overrides._pop_mode_temporarily = _popped
        every = sorted(dict.fromkeys([*take_out(Lingering), *modes]), key=lambda x: x.height)
        stack = _get_current_function_mode_stack()
        stack[_above_ours(stack) : _above_ours(stack)] = [x for x in every if not x.is_over]
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        _set_function_modes(sorted(stack, key=lambda x: x is not default))


def without_lingering() -> AbstractContextManager[None]:
    now = Modes.now()
    return now._replace(function=[x for x in now.function if not isinstance(x, Lingering)]).in_force()


@contextmanager
def _popped() -> Iterator[Any]:
    """PyTorch takes a mode off while it handles a call. This lets one stay off afterwards."""
    mode = torch.overrides._pop_mode()
    try:
        yield mode
    finally:
        if not (isinstance(mode, Lingering) and mode.is_over):
            torch.overrides._push_mode(mode)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For work that is no part of the step."""
    with without_function_modes(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


@functools.cache
def body_of(function: FunctionType) -> FunctionType:
    """One of PyTorch's Python functions, without the test by which it hands itself to a mode."""
    tests = {name: lambda *_: False for name in function.__globals__ if name.startswith("has_torch_function")}
    body = FunctionType(function.__code__, function.__globals__ | tests, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


class DispatchMode(dispatch.TorchDispatchMode):
    """One that leaves compiled code, and operators that take functions, to run as they would."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would wrap every call; see `unseen_by_dynamo`


def unseen_by_dynamo(function: Function, *, and_callees: bool = True) -> Function:
    """For code that PyTorch calls back, perhaps from a compiled part. `compiler.disable` adds a wrapper."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if and_callees else actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function
