"""`trace`, `wrap` and `backend`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from remat_opt.errors import OptionError
from remat_opt.files import PathLike
from remat_opt.frontend import Planner
from remat_opt.graph import Graph
from remat_opt.result import Result
from remat_opt.torch.call import Call
from remat_opt.torch.module import PlannedModule, Tracing
from remat_opt.units import Budget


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
) -> Graph:
    """The graph of one training step, with costs in seconds. The model may be on the meta device.

    costs: "measure" runs each distinct operation, and caches its time and workspace; "estimate" runs
        nothing and counts no workspace. By default, a model that has values is measured.
    loss_only: if the model returns a mapping with a "loss", plan the backward pass from that alone.
    optimizer_states: reserve this many copies of the trained parameters: 2 for Adam, 1 for momentum.
    accumulate_gradients: reserve one more, for gradients that are kept from an earlier step.
    reserve: further bytes to keep free.
    """
    tracing = Tracing(
        costs=costs,
        loss_only=loss_only,
        optimizer_states=optimizer_states,
        accumulate_gradients=accumulate_gradients,
        reserve=reserve,
    )
    return tracing.apply(_example(model, args, kwargs))[1].graph


def wrap(
    model: torch.nn.Module,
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
    **options: Any,
) -> PlannedModule:
    """A module that trains like `model`, within `budget`. It plans now if given example arguments.

    plan: a saved plan to follow in place of solving. One made for another graph is refused.
    page_directory: where paged tensors go; by default the temporary folder, or host memory from a GPU.
    options: those of `remat_opt.solve`; here the defaults are 10 seconds and a gap of 0.001.
    The rest are those of `trace`.
    """
    tracing = Tracing(
        costs=costs,
        loss_only=loss_only,
        optimizer_states=optimizer_states,
        accumulate_gradients=accumulate_gradients,
        reserve=reserve,
    )
    call = _example(model, args, kwargs)
    wrapped = PlannedModule(call.model, Planner.of(budget, plan, options), tracing, page_directory)
    if isinstance(args, torch.Tensor) or len(args) or kwargs:
        wrapped._program_for(call)
    return wrapped


class _Backend:
    """`plans` holds the latest plan of each graph that `torch.compile` has handed over."""

    def __init__(self, budget: Budget, options: Mapping[str, Any]) -> None:
        self._budget, self._options = budget, options
        self._modules: list[PlannedModule] = []

    @property
    def plans(self) -> list[Result]:
        return [module.plan for module in self._modules if module.plan is not None]

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        _ = graph.code  # Dynamo writes it on first use, which tracing would take for a side effect
        self._modules.append(wrap(graph, self._budget, **self._options))
        return self._modules[-1].forward


def backend(budget: Budget, **options: Any) -> _Backend:
    """A backend for `torch.compile`, with the options of `wrap`. Each graph gets the budget to itself."""
    wrap(torch.nn.Identity(), budget, **options)  # so that a bad option is refused here, and not by Dynamo
    return _Backend(budget, options)


def _example(
    model: torch.nn.Module, args: Sequence[Any] | torch.Tensor, kwargs: Mapping[str, Any] | None
) -> Call:
    if not isinstance(model, torch.nn.Module):
        raise OptionError(
            f"A {type(model).__name__} is not a torch.nn.Module. Put the code in a module's forward."
        )
    if isinstance(args, Mapping):
        raise OptionError("args is a mapping. Pass it as kwargs=.")
    plain = model._model if isinstance(model, PlannedModule) else model
    return Call(plain, (args,) if isinstance(args, torch.Tensor) else args, kwargs or {})
