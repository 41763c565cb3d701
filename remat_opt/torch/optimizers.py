"""What an optimizer holds between steps, and keeping what it allocates during one within a budget."""

import functools
import inspect
import math
import weakref
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from remat_opt._support.units import format_bytes
from remat_opt.torch.activity import pause, resume
from remat_opt.torch.conditions import neutral
from remat_opt.torch.measuring import Meter
from remat_opt.torch.messages import warn
from remat_opt.torch.private.autograd import running_pass
from remat_opt.torch.private.modes import without_function_modes
from remat_opt.torch.private.optimizers import every_optimizer
from remat_opt.torch.tensors import page_of, resident_bytes, tensors_in

_TRIAL_ELEMENTS = 2**14  # enough that an optimizer's scalars do not matter


class Budget(Protocol):
    def room_for_update(self, parameter: torch.Tensor) -> float | None:
        """What it leaves beside weights, gradients and state. None if it does not cover the parameter."""

    def before_update(self, optimizer: Any) -> None:
        """Nothing has been changed yet, so it may raise."""

    def note_update(self, is_known: bool | None) -> None:
        """An optimizer's step begins, whose needs may be known ahead. With None, it ends."""


class _Habits(NamedTuple):
    """In copies of a parameter."""

    state: int
    temporaries: float


_budgets: "weakref.WeakSet[Budget]" = weakref.WeakSet()
_steps: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_habits: dict[Hashable, _Habits | None] = {}


def keep_updates_within(budget: Budget) -> None:
    _register()
    _budgets.add(budget)


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)


def signature() -> list[Any]:
    """It changes whenever the size of a state may have."""
    return [(id(x.state), len(x.state), len(x.param_groups), _steps.get(x)) for x in _optimizers()]


def state_of(
    parameters: Mapping[int, torch.Tensor], size_of: Callable[[torch.Tensor], int]
) -> tuple[list[torch.Tensor], int]:
    """What optimizers hold for these parameters, which go by id, and the bytes that a first step adds."""
    held, coming, served = [], dict[int, int](), set()
    for optimizer in _optimizers():
        for parameter, state in optimizer.state.items():
            if id(parameter) in parameters:
                held += tensors_in(state)
                served.add(id(parameter))
        for group in () if optimizer.state or optimizer in _steps else optimizer.param_groups:
            own = [x for x in group["params"] if id(x) in parameters and x.requires_grad]
            habits = _habits_of(optimizer, group) if own else None
            coming |= {id(x): habits.state * size_of(x) for x in own if habits is not None}
    return held, sum(size for key, size in coming.items() if key not in served)


def _optimizers() -> list[Any]:
    return [x for x in every_optimizer() if vars(x).keys() >= {"state", "param_groups"}]


def _stand_in(optimizer: Any, groups: list[Any], **members: Any) -> Any:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, **members)
    return twin


def _habits_of(optimizer: Any, group: Mapping[str, Any]) -> _Habits | None:
    """From a trial on a small parameter. Only PyTorch's own are tried, which treat each parameter alone."""
    step, like = inspect.unwrap(type(optimizer).step), group["params"][0]
    if not step.__module__.startswith("torch.optim."):
        return None
    switches = [(name, bool(x) if isinstance(x, float) else x) for name, x in group.items() if name != "lr"]
    key = step, like.dtype, like.device, str([x for x in switches if isinstance(x[1], int | str | None)])
    if key not in _habits:
        try:
            with neutral():
                _habits[key] = _tried(step, optimizer, group, like)
        except Exception:  # it needs a closure, sparse gradients, or state that its constructor makes
            _habits[key] = None
    return _habits[key]


def _tried(step: Any, optimizer: Any, group: Mapping[str, Any], like: torch.Tensor) -> _Habits:
    weight = torch.ones(_TRIAL_ELEMENTS // 128, 128, dtype=like.dtype, device=like.device)
    weight.grad = weight.clone()
    twin = _stand_in(optimizer, [{**group, "params": [weight]}], state=defaultdict(dict))
    step(twin)
    with Meter(like.device) as meter:
        peak = meter.peak(functools.partial(step, twin))
    return _Habits(sum(x.nbytes for x in tensors_in(twin.state)) // weight.nbytes, peak / weight.nbytes)


def _before_update(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """An optimizer takes one group at a time, so a twin with smaller groups needs less room."""
    if torch.compiler.is_compiling() or running_pass() >= 0 or "param_groups" not in vars(optimizer):
        return None
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return None
    with without_function_modes():
        for budget in list(_budgets):
            budget.before_update(optimizer)
        pieces, is_foreseen, may_grow = _all_pieces(optimizer)
    _steps[optimizer] = _steps.get(optimizer, 0) + may_grow
    if pieces and is_foreseen and not any(map(callable, (*args[1:], *kwargs.values()))):
        pause()  # with no closure, nothing happens that has not been counted
    is_cut = len(pieces) > sum(bool(x["params"]) for x in optimizer.param_groups)
    return ((_stand_in(optimizer, pieces), *args[1:]), kwargs) if is_cut else None


def _all_pieces(optimizer: Any) -> tuple[list[Any], bool, bool]:
    """With whether a budget has foreseen all that they need, and whether its state may grow at any step."""
    pieces, is_foreseen, may_grow = list[Any](), True, False
    for group in (x for x in optimizer.param_groups if x["params"]):
        rooms = {x: y for x in list(_budgets) if (y := x.room_for_update(group["params"][-1])) is not None}
        habits = _habits_of(optimizer, group) if rooms else None
        is_foreseen &= habits is not None and min(rooms.values()) < math.inf
        may_grow |= bool(rooms) and habits is None
        for budget in rooms:
            budget.note_update(habits is not None)
        pieces += [group] if habits is None else _pieces(group, habits, min(rooms.values()))
    return pieces, is_foreseen, may_grow


def _after_update(*_: Any) -> None:
    if not (torch.compiler.is_compiling() or running_pass() >= 0):
        resume()
        for budget in list(_budgets):
            budget.note_update(None)


def _pieces(group: Any, habits: _Habits, room: float) -> Iterator[Any]:
    """A paged parameter is a piece by itself, so that it comes in once for all the optimizer's calls."""
    piece, total = list[torch.Tensor](), 0.0
    if paged := [ChainMap({"params": [x]}, group) for x in group["params"] if page_of(x) is not None]:
        yield from paged
        group = ChainMap({"params": [x for x in group["params"] if page_of(x) is None]}, group)
    if habits.temporaries * sum(x.numel() * x.itemsize for x in group["params"]) < room:
        yield from [group] * bool(group["params"])
        return
    for parameter in group["params"]:
        need = habits.temporaries * resident_bytes(parameter, parameter.device) * parameter.requires_grad
        if need > max(room, _TRIAL_ELEMENTS):
            warn(
                f"The optimizer's step goes {format_bytes(int(need - room))} over the budget, for the "
                "temporaries of one large parameter. Give the optimizer fused=True, or raise the budget."
            )
        if piece and total + need > room:
            yield ChainMap({"params": piece}, group)
            piece, total = [], 0
        piece.append(parameter)
        total += need
    yield ChainMap({"params": piece}, group)
