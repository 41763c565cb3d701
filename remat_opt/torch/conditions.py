"""The state around a call that decides its results: grad mode, autocast, a caller's modes, and switches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from remat_opt.torch.private.autograd import is_transformed, not_intercepted, untransformed
from remat_opt.torch.private.modes import Modes, dispatch_mode_count, function_mode_count
from remat_opt.torch.private.switches import Switch, is_any_autocast_on, without_autocast

_new_tuple = tuple.__new__
_AS_IT_IS = nullcontext()


class Conditions(NamedTuple):
    """How a call's state differed from `neutral`."""

    has_grad: bool
    autocast: tuple[str, torch.dtype] | None
    modes: Modes | None
    switches: Sequence[Switch]
    values: list[Any]

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """From the neutral state. The cast of a stand-in for a weight must not go into autocast's cache."""
        has_grad, autocast, modes, switches, values = self
        if not (has_grad or autocast or modes) and [read() for read, _ in switches] == values:
            return func(*args, **kwargs)
        undo: list[tuple[Callable[[Any], object], Any]] = []
        try:
            for (read, write), value in zip(switches, values, strict=True):
                if (now := read()) != value:
                    undo.append((write, now))
                    write(value)
            if has_grad:
                undo.append((torch.set_grad_enabled, False))
                torch.set_grad_enabled(True)
            if autocast is not None:
                undo.append((_set_autocast, _autocast_state(autocast[0])))
                _set_autocast((*autocast, True, False))
            if modes is None:
                return func(*args, **kwargs)
            with modes.in_force():
                return func(*args, **kwargs)
        finally:
            for write, value in reversed(undo):
                write(value)


def conditions_now(device: torch.device, has_grad: bool, switches: Sequence[Switch]) -> Conditions | None:
    """None where they are neutral. `switches` are those that the call's kernels read."""
    modes = autocast = None
    if function_mode_count() or dispatch_mode_count():
        modes = Modes.of_the_caller()
        modes = modes if any(modes) else None
    if is_any_autocast_on() and torch.is_autocast_enabled(device.type):
        autocast = device.type, torch.get_autocast_dtype(device.type)
    if not (has_grad or switches or modes or autocast):
        return None
    return _new_tuple(Conditions, (has_grad, autocast, modes, switches, [read() for read, _ in switches]))


def neutral() -> AbstractContextManager[None]:
    """With no gradients, no autocast and no modes, as a backward pass usually is already."""
    is_set = torch.is_grad_enabled() or is_any_autocast_on() or function_mode_count() or dispatch_mode_count()
    return _neutralised() if is_set or is_transformed() else _AS_IT_IS


@contextmanager
def _neutralised() -> Iterator[None]:
    with Modes().in_force(), torch.no_grad(), without_autocast(), not_intercepted(), untransformed():
        yield


def _autocast_state(kind: str) -> tuple[str, torch.dtype, bool, bool]:
    is_on = torch.is_autocast_enabled(kind)
    return kind, torch.get_autocast_dtype(kind), is_on, torch.is_autocast_cache_enabled()


def _set_autocast(state: tuple[str, torch.dtype, bool, bool]) -> None:
    kind, dtype, is_on, caches = state
    torch.set_autocast_dtype(kind, dtype)
    torch.set_autocast_enabled(kind, is_on)
    torch.set_autocast_cache_enabled(caches)
