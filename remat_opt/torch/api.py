"""`trace`, `wrap` and `backend`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from remat_opt._support.files import PathLike
from remat_opt._support.units import Budget
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import OptionError
from remat_opt.frontends.planner import AUTO, LEAST, Planner
from remat_opt.torch.function import PlannedFunction
from remat_opt.torch.module import plain_method, unwrapped, wrapper_of
from remat_opt.torch.runner import Runner
from remat_opt.torch.runtime.paging import measured_storage
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.backend import Backend
from remat_opt.torch.traced.call import Request
from remat_opt.torch.traced.executor import trace_step


def trace(
    model: torch.nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    costs: str | None = None,
    loss_only: bool = True,
    optimizer_states: int = 0,
    accumulate_gradients: bool = False,
    reserve: int | str = 0,
    device: torch.device | str | None = None,
) -> Graph:
    """The graph of one training step, with costs in seconds. The model may be on the meta device.

    costs: "measure" runs each distinct operation, and caches its time and workspace; "estimate" runs
        nothing and counts no workspace. By default, a model that has values is measured.
    loss_only: if the model returns a mapping with a "loss", plan the backward pass from that alone.
    optimizer_states: reserve this many copies of the trained parameters: 2 for Adam, 1 for momentum.
    accumulate_gradients: reserve one more, for gradients that are kept from an earlier step.
    reserve: further bytes to keep free.
    device: the device that a model on the meta device will run on, which decides its kernels.
    """
    settings = Settings(
        costs=costs,
        loss_only=loss_only,
        optimizer_states=optimizer_states,
        accumulate_gradients=accumulate_gradients,
        reserve=reserve,
        device=device,
    )
    if not isinstance(model, torch.nn.Module):
        raise OptionError(
            f"A {type(model).__name__} is not a torch.nn.Module. Put the code in a module's forward."
        )
    model = unwrapped(model)
    return trace_step(Request(model, model, _positional(args), kwargs or {}), settings)


def wrap(
    model: Callable[..., Any],
    budget: Budget | None = None,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    plan: Result | PathLike | None = None,
    costs: str | None = None,
    loss_only: bool = True,
    optimizer_states: int = 0,
    accumulate_gradients: bool = False,
    reserve: int | str = 0,
    page_directory: PathLike | None = None,
    split: bool | None = None,
    optimizer_in_backward: bool = False,
    compile: bool = False,
    device: torch.device | str | None = None,
    **options: Any,
) -> Any:
    """A module or function that trains like `model`, within `budget`. Given an example, it plans now.

    budget: a size, a share of each step's activation peak, "auto" for what the device has free, or "min".
    plan: a saved plan to follow in place of solving. One made for another graph is refused.
    page_directory: where paged tensors go; by default the temporary folder, or host memory from a GPU.
    split: run a large head and its cross entropy in chunks, which changes rounding. None does so only where
        the budget cannot be met otherwise.
    optimizer_in_backward: count on each gradient being freed by its parameter's post-accumulate hook.
    compile: trace the step, and run its plan through Inductor, which fuses kernels and changes rounding.
    options: those of `remat_opt.solve`; here the defaults are at most 10 seconds and a gap of 0.001.
        `channels=2` pages beside compute. `storage="measure"`, which that implies, times the real transfers.
    The rest are those of `trace`.
    """
    settings = Settings(
        costs=costs,
        loss_only=loss_only,
        optimizer_states=optimizer_states,
        accumulate_gradients=accumulate_gradients,
        reserve=reserve,
        page_directory=page_directory,
        split=split,
        optimizer_in_backward=optimizer_in_backward,
        compile=compile,
        device=device,
    )
    runner, args = Runner(_planner(budget, plan, options, settings), settings), _positional(args)
    if isinstance(model, torch.nn.Module):
        wrapped = wrapper_of(unwrapped(model), runner)
        if args or kwargs:
            runner.prepare(wrapped, plain_method(wrapped, "forward"), args, kwargs or {})
        return wrapped
    if not callable(model) or isinstance(model, type):
        kind = "class" if isinstance(model, type) else type(model).__name__
        raise OptionError(
            f"A {kind} cannot be wrapped. Pass a torch.nn.Module, or a function that calls some."
        )
    function = model.__wrapped__ if isinstance(model, PlannedFunction) else model
    if args or kwargs:
        runner.prepare(None, function, args, kwargs or {})
    return PlannedFunction(function, runner)


def backend(budget: Budget, **options: Any) -> Backend:
    """A backend for `torch.compile`, with the options of `wrap`. All graphs of a step share the budget."""
    plan = options.pop("plan", None)
    settings = Settings(
        **{spec.name: options.pop(spec.name) for spec in fields(Settings) if spec.name in options}
    )
    settings.require_traceable()
    return Backend(_planner(budget, plan, options, settings), settings)


def _planner(
    budget: Budget | None, plan: Result | PathLike | None, options: Mapping[str, Any], settings: Settings
) -> Planner:
    own = ["plan", *(spec.name for spec in fields(Settings))]
    measure = partial(measured_storage, settings.page_directory)
    return Planner.of(budget, plan, options, words=(AUTO, LEAST), other_options=own, measure=measure)


def _positional(args: Sequence[Any] | torch.Tensor) -> tuple[Any, ...]:
    if isinstance(args, Mapping):
        raise OptionError("args is a mapping. Pass it as kwargs=.")
    return (args,) if isinstance(args, torch.Tensor) else tuple(args)
