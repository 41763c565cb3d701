"""The ways in besides a wrapper's `forward`: its other methods, its parts, and any module in a block."""

import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, MethodType
from typing import Any, NamedTuple

import torch

from remat_opt.torch.activity import activity
from remat_opt.torch.messages import warn
from remat_opt.torch.private.autograd import is_transformed
from remat_opt.torch.private.modules import call_as_usual, intercept_modules
from remat_opt.torch.runner import Runner, has_no_values
from remat_opt.torch.scope import Scope, is_at_top
from remat_opt.torch.tape.executor import TapeFailure
from remat_opt.torch.tape.inference import is_trained
from remat_opt.torch.tensors import tensors_in
from remat_opt.torch.traced.call import Request


class _Owner(NamedTuple):
    """Of a part that was reached through a wrapper. `code` is that of the model's own methods."""

    part: Callable[[], Any]
    wrapper: Callable[[], Any]
    runner: Callable[[], Any]
    code: Container[CodeType]


_owners: dict[int, _Owner] = {}  # by the id of the part
_needs: list[bool] = []  # for each reason to see modules' calls, whether it is a block
_lock = threading.RLock()


@contextmanager
def seeing_modules(*, is_block: bool = False) -> Iterator[None]:
    with _lock:
        if not _needs:
            intercept_modules(_call, activity)
        _needs.append(is_block)
    try:
        yield
    finally:
        with _lock:
            _needs.remove(is_block)
            if not _needs:
                intercept_modules(None, activity)


def run_method(runner: Runner, wrapper: torch.nn.Module, call: Callable[[], Any], arguments: Any) -> Any:
    """It may be a whole training loop, or may compute nothing, so a step begins only where one is seen."""
    while True:
        scope = Scope(runner, wrapper, opens=True)
        scope.opens_at_once = bool(tensors_in(arguments))
        scope.begin(seeing_modules())
        try:
            returned = call()
            if scope.finish(returned, may_retry=scope.is_repeatable):
                return returned
            returned = None
        except TapeFailure as error:
            returned, failure = None, error.with_traceback(None)
            break
        finally:
            scope.end()
    raise runner.tape.error_for(failure)


def note_reached(
    part: torch.nn.Module, wrapper: torch.nn.Module, runner: Runner, code: Container[CodeType]
) -> None:
    """It stays the same object, since libraries go by a module's identity. Its calls are seen from now on."""
    known = _owners.get(id(part))
    if known is None or known.part() is not part or known.wrapper() is not wrapper:
        weak, stack = (weakref.ref(wrapper), weakref.ref(runner)), ExitStack()
        found = {id(x): _Owner(weakref.ref(x), *weak, code) for x in part.modules()}
        _owners.update(found)
        stack.enter_context(seeing_modules())
        stack.callback(_forget, found)
        weakref.finalize(wrapper, stack.close).atexit = False


def _forget(owners: dict[int, _Owner]) -> None:
    for key in [key for key, owner in owners.items() if _owners.get(key) is owner]:
        del _owners[key]


def _call(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    scope, owner = activity.scope, _owners.get(id(module))
    if scope is None and owner is None and True not in _needs:
        return call_as_usual(module, *args, **kwargs)
    request = Request(module, MethodType(call_as_usual, module), args, kwargs)
    if is_at_top() and ((scope is not None and scope.is_open) or _has_weights(module)):
        if scope is not None:
            return scope.run(request, is_trained=is_trained(module, (args, kwargs)))
        if owner is not None and owner.part() is module and not _is_running(owner.code):
            return _run_part(owner, request)
        if True in _needs and is_trained(module, (args, kwargs)):
            warn(f"{type(module).__name__} trains in another thread or process, outside the budget. Wrap it.")
    elif scope is not None and is_transformed() and _has_weights(module):
        warn("What a model holds under torch.func is outside the budget. Use torch.autograd.grad.")
    return call_as_usual(module, *args, **kwargs)


def _run_part(owner: _Owner, request: Request) -> Any:
    scope = Scope(owner.runner().for_parts, owner.wrapper(), opens=False, ends_with_step=True)
    scope.begin(seeing_modules())
    try:
        return scope.run(request, is_trained=is_trained(request.model, request[2:]))
    finally:
        if not scope.is_open:
            scope.end()


def _has_weights(module: torch.nn.Module) -> bool:
    """One with none, such as a transform of the data or a loss, is no model."""
    first = next(module.parameters(), None)
    return first is not None and not has_no_values(module)


def _is_running(code: Container[CodeType]) -> bool:
    """The model that was passed to `wrap` stays unplanned, also where it calls its parts."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in code:
        frame = frame.f_back
    return frame is not None
