"""The public functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from remat_opt._support.files import PathLike
from remat_opt._support.units import Budget, require_number
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import BudgetError, OptionError, PlanError, RematError
from remat_opt.frontends.planner import AUTO, LEAST, Planner
from remat_opt.torch.block import BudgetBlock
from remat_opt.torch.function import PlannedFunction
from remat_opt.torch.generators import Seeds
from remat_opt.torch.module import plain_method, runner_of, unwrapped, wrapper_of
from remat_opt.torch.reporting import Report
from remat_opt.torch.runner import Runner, has_no_values
from remat_opt.torch.runtime.paging import measured_storage
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.backend import Backend
from remat_opt.torch.traced.call import Request
from remat_opt.torch.traced.executor import trace_step

_MOST_REFUSED = 256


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
    page_state: bool | None = None,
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
    page_state: page weights, gradients and optimizer state. None does so only where a budget in bytes cannot
        be met otherwise, and True wherever that is quicker than recomputing.
    device: move the model there, paging what does not fit. For one on the meta device, see `trace`.
    split: run wide row-wise computations, such as a head with its loss, in chunks, which changes rounding.
        None does so only where the budget cannot be met otherwise.
    optimizer_in_backward: count on each gradient being freed by its parameter's post-accumulate hook.
    compile: fuse the light kernels of each block and chunk with Inductor, which changes rounding.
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
        page_state=page_state,
        split=split,
        optimizer_in_backward=optimizer_in_backward,
        compile=compile,
        device=device,
    )
    runner, args = Runner(_planner(budget, plan, options, settings), settings), _positional(args)
    if isinstance(model, torch.nn.Module):
        wrapped = wrapper_of(unwrapped(model), runner)
        if device is not None and not has_no_values(wrapped):
            wrapped.to(device)
        for weight in wrapped.parameters():
            runner.placed(weight, weight)
        if args or kwargs:
            runner.prepare(wrapped, plain_method(wrapped, "forward"), args, kwargs or {})
        return wrapped
    function = _parts_of(model)[1]
    if args or kwargs:
        runner.prepare(None, function, args, kwargs or {})
    return PlannedFunction(function, runner)


def budget(budget: Budget, **options: Any) -> BudgetBlock:
    """A context in which all training keeps the budget, whatever its models, losses and optimizers.

    It covers the models and optimizers that the block uses, and every tensor that it makes. The options are
    those of `wrap`.
    """
    if "plan" in options:
        raise OptionError("A saved plan is for one model. Give it to wrap.")
    return BudgetBlock(Runner(*_configured(budget, options), is_for_all=True))


def backend(budget: Budget, **options: Any) -> Backend:
    """A backend for `torch.compile`, with the options of `wrap`. All graphs of a step share the budget."""
    planner, settings = _configured(budget, options)
    settings.require_traceable()
    return Backend(planner, settings)


def max_batch(
    model: Callable[..., Any],
    make_batch: Callable[[int], Any],
    budget: Budget,
    *,
    most: int = 2**20,
    **options: Any,
) -> int:
    """The largest n, up to `most`, at which `wrap` can train the model on `make_batch(n)` within the budget.

    n may be a batch size or a length. `make_batch` returns a tensor, a tuple of arguments, or a mapping of
    keyword arguments. The optimizer's state counts if the optimizer exists already. The options are those of
    `wrap`, but no state is paged unless you ask. Each try runs one forward pass, and leaves the model as
    it was.
    """
    require_number("most", most, least=1, whole=True)
    planner, settings = _configured(budget, {"page_state": False, **options})
    if not (planner.is_in_bytes or planner.budget == AUTO):
        raise BudgetError(
            f"A budget of {budget!r} grows with the batch. Give a size, such as '24GiB', or 'auto'."
        )

    def request(n: int) -> tuple[Any, ...]:
        with Seeds(torch.device("cpu"), everything=True).replayed():
            made = make_batch(n)
        arguments = ((), dict(made)) if isinstance(made, Mapping) else (_positional(made), {})
        module, forward = _parts_of(model)
        return module, forward, *arguments

    fitting, too_large = (
        _smallest_batch(lambda n: Runner(planner, settings).prepare(*request(n)), most),
        most + 1,
    )
    while too_large - fitting > 1:
        n = min(most, 2 * fitting) if too_large > most else (fitting + too_large) // 2
        fitting, too_large = (n, too_large) if Runner(planner, settings).fits(*request(n)) else (fitting, n)
    return fitting


def _smallest_batch(plan: Callable[[int], None], most: int) -> int:
    """A model may refuse a small one, as batch norm does a single row. If that has no plan, it says why."""
    refusals, n = list[Exception](), 1
    while n <= min(most, _MOST_REFUSED):
        try:
            plan(n)
            return n
        except (ValueError, RuntimeError, IndexError) as error:
            if isinstance(error, RematError):
                raise
            refusals, n = [*refusals, error][:1], 2 * n
    raise refusals[0]


def report(planned: Any) -> Report:
    """Where the memory and the time of the latest step go, for what `wrap` or `budget` returned."""
    runner = planned._runner if isinstance(planned, PlannedFunction | BudgetBlock) else runner_of(planned)
    if runner is None:
        raise OptionError(f"A {type(planned).__name__} has no plan. Pass what wrap or budget returned.")
    if runner.graph is None or runner.plan is None:
        raise PlanError("No step has been planned yet. Run one, or give wrap an example.")
    return Report.of(runner.graph, runner.plan, runner.latest.parts, runner.tape.paging.traffic)


def _parts_of(model: Any) -> tuple[torch.nn.Module | None, Callable[..., Any]]:
    """The plain module, if it is one, and what runs it."""
    if isinstance(model, torch.nn.Module):
        return (plain := unwrapped(model)), plain.forward
    if not callable(model) or isinstance(model, type):
        kind = "class" if isinstance(model, type) else type(model).__name__
        raise OptionError(
            f"A {kind} cannot be wrapped. Pass a torch.nn.Module, or a function that calls some."
        )
    return None, model.__wrapped__ if isinstance(model, PlannedFunction) else model


def _configured(budget: Budget, options: dict[str, Any]) -> tuple[Planner, Settings]:
    plan = options.pop("plan", None)
    settings = Settings(
        **{spec.name: options.pop(spec.name) for spec in fields(Settings) if spec.name in options}
    )
    return _planner(budget, plan, options, settings), settings


def _planner(
    budget: Budget | None, plan: Result | PathLike | None, options: Mapping[str, Any], settings: Settings
) -> Planner:
    own = ["plan", *(spec.name for spec in fields(Settings))]
    measure = partial(measured_storage, settings.page_directory)
    planner = Planner.of(budget, plan, options, words=(AUTO, LEAST), other_options=own, measure=measure)
    if settings.page_state and (plan is not None or not (planner.is_in_bytes or planner.budget == AUTO)):
        raise OptionError("page_state=True needs a budget such as '8GiB' or 'auto', and no saved plan.")
    return planner


def _positional(args: Sequence[Any] | torch.Tensor) -> tuple[Any, ...]:
    if isinstance(args, Mapping):
        raise OptionError("args is a mapping. Pass it as kwargs=.")
    return (args,) if isinstance(args, torch.Tensor) else tuple(args)
