"""The least memory that a graph runs in, by bisection over budgets."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from remat_opt._support.signals import interruptible
from remat_opt.core.bound import ScheduleClass
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import numbered
from remat_opt.core.result import Result
from remat_opt.core.storage import Storage
from remat_opt.engine.settings import Settings
from remat_opt.errors import OptionError
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.methods.table import Choice
from remat_opt.studies.probing import Prober


@dataclass(frozen=True, kw_only=True)
class LeastMemory:
    """The plan with the lowest peak found. No schedule that `covers` holds peaks below `peak_bound`."""

    status: str
    peak_ram: int
    peak_bound: int
    plan: Result
    covers: ScheduleClass | None = None


@interruptible
def min_memory(
    graph: GraphSource,
    max_overhead: float | None = None,
    *,
    method: Choice = None,
    solver: object = None,
    reorder: bool = False,
    storage: Storage | str | None = None,
    channels: int | None = None,
    constraints: Iterable[Constraint] | None = None,
    time_limit: float | None = None,
    gap: float | None = None,
    seed: int | None = None,
) -> LeastMemory:
    """The lowest peak at which the graph runs with at most `max_overhead` extra time (0.1 for 10%).

    `gap` is the fraction of the activation peak by which the answer may miss the bound; by default, none.
    """
    graph = as_graph(graph)
    prober = Prober(
        max_overhead,
        method,
        reorder,
        storage,
        channels,
        constraints,
        Settings(solver=solver, time_limit=time_limit, gap=gap, seed=seed),
    )
    plan, _ = prober.probe(graph, graph.base_peak)
    if plan.peak_ram is None:
        raise OptionError(f"The method finds no plan even at the base peak. {plan.message}")
    peak = plan.peak_ram
    bound = untried = graph.fixed_ram + numbered(graph).least_ram
    just_below = False

    def slack() -> int:
        return math.floor((gap or 0) * (peak - graph.fixed_ram))

    while untried < peak - slack() and not prober.clock.expired:
        # Peaks come in steps, so one probe just below the best often ends the search.
        budget = peak - slack() - 1 if just_below else (untried + peak - 1) // 2
        result, proven = prober.probe(graph, budget)
        just_below = not just_below
        if result.peak_ram is not None:
            plan, peak = result, result.peak_ram
        else:
            untried, bound = budget + 1, budget + 1 if proven else bound
    return LeastMemory(
        status="optimal" if bound >= peak - slack() else "feasible",
        peak_ram=peak,
        peak_bound=min(bound, peak),
        covers=prober.covers,
        plan=prober.cheapest(graph, replace(plan, budget=peak)),
    )
