"""Asking for a plan in the middle of training, with a line on the terminal and one in the log."""

import math
from dataclasses import replace
from typing import Any

import torch

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError
from remat_opt.frontends.planner import AUTO, LEAST, Planner, carried_over
from remat_opt.torch.devices import free_bytes
from remat_opt.torch.messages import logger, showing

_USABLE = 0.9  # of the free memory; the rest is for fragmentation
_GRID = 16  # steps to each doubling, so that a small change in free memory needs no new plan


def automatic_budget(device: torch.device, resident: int) -> int:
    """What the device has free, on top of the `resident` bytes of the budget that it already holds."""
    room = max(_USABLE * free_bytes(device), 1)
    return resident + math.floor(2 ** (math.floor(_GRID * math.log2(room)) / _GRID))


def plan_graph(
    planner: Planner, graph: Graph, device: torch.device, *, resident: int, spare: float = 0, **limits: Any
) -> Result:
    """`resident` is the part of `fixed_ram` that is allocated already. `limits` replace the defaults.

    `spare` is the share of the room for activations that the plan leaves unused, if it can.
    """
    planner = planner.on(device)
    if planner.budget == AUTO:
        planner = replace(planner, budget=automatic_budget(device, resident))
    with showing(f"planning {len(graph.operations):,} operations of {graph.name}"):
        plan = (spare and _sparing(planner, graph, spare, limits)) or planner.plan(graph, **limits)
    log_plan(plan, "Planned" if planner.saved is None else "Checked the saved plan of")
    return plan


def _sparing(planner: Planner, graph: Graph, spare: float, limits: dict[str, Any]) -> Result | None:
    if planner.budget is None or planner.budget == LEAST or planner.saved is not None:
        return None
    budget = graph.budget_bytes(planner.budget)
    tighter = budget - int(spare * max(0, budget - graph.fixed_ram))
    try:
        return carried_over(replace(planner, budget=tighter).plan(graph, **limits), graph, budget)
    except NoPlanError:
        return None


def log_plan(plan: Result, action: str) -> None:
    peak, budget = (format_bytes(size or 0) for size in (plan.peak_ram, plan.budget))
    overhead = 100 * (plan.overhead or 0)
    message = "%s %s: a peak of %s in a budget of %s, for %.1f%% more time (%s)"
    logger.info(message, action, plan.graph_name, peak, budget, overhead, plan.status)
