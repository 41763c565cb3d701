"""`place`: from a plan to addresses that fit its budget."""

from numbers import Integral

from remat_opt._support.clock import Clock
from remat_opt._support.signals import interruptible
from remat_opt._support.units import Budget
from remat_opt.analysis.simulate import simulate
from remat_opt.constraints import MaxReruns
from remat_opt.constraints.records import Own
from remat_opt.core.graph import Graph, numbered
from remat_opt.core.problem import NO_BUDGET
from remat_opt.core.result import Result
from remat_opt.engine.settings import Settings
from remat_opt.errors import NoPlanError, OptionError, PlanError
from remat_opt.io.program import MICRO_ALIGNMENT, is_from_tflite
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.placement.layout import lay_out, over_budget
from remat_opt.placement.packing import Effort
from remat_opt.placement.result import Placement
from remat_opt.simulator import Replay

_ALIGNMENT, _MOST_ALIGNMENT = 64, 2**30


@interruptible
def place(
    graph: GraphSource,
    plan: Result | None = None,
    alignment: int | None = None,
    *,
    budget: Budget | None = None,
    replan: bool = True,
    time_limit: float | None = None,
) -> Placement:
    """Give every tensor and workspace of a plan an offset in one arena, or raise `NoPlanError`.

    plan: by default, the one that needs least RAM and runs each operation once, in any order.
    alignment: a power of two that divides every offset; by default 64, or 16 for a TFLite model.
    budget: for the arena and `fixed_ram` together; by default the plan's own.
    replan: if the arena is over the budget, plan again with less, under the plan's rules and constraints.
    time_limit: seconds for packing and planning again; 60 by default.
    """
    graph = as_graph(graph)
    if alignment is None:
        alignment = MICRO_ALIGNMENT if is_from_tflite(graph) else _ALIGNMENT
    is_whole = isinstance(alignment, Integral) and not isinstance(alignment, bool)
    if not (is_whole and 1 <= alignment <= _MOST_ALIGNMENT and int(alignment).bit_count() == 1):
        raise OptionError(f"The alignment is {alignment!r}. Give a power of two from 1 to 2**30, such as 16.")
    alignment, clock = int(alignment), Clock(Settings(time_limit=time_limit).seconds)
    if plan is None:
        return _least_arena(graph, alignment, None if budget is None else graph.budget_bytes(budget), clock)
    judged = _valid_replay(graph, plan)
    limit = plan.budget if budget is None else graph.budget_bytes(budget)
    room = NO_BUDGET if limit is None else limit - graph.fixed_ram
    layout = lay_out(judged, alignment, Effort(room, clock, persists=not replan))
    if limit is None or layout.size <= room:
        return Placement(plan=plan, budget=limit, replanned=False, _layout=layout)
    if not replan:
        raise NoPlanError(
            f"{over_budget(graph, layout.size, alignment, limit)} Raise the budget, or allow planning again."
        )
    from remat_opt.placement.replanning import Replanner  # only this needs Pyomo

    placed, layout = Replanner(plan, layout, limit, clock).run()
    return Placement(plan=placed, budget=limit, replanned=placed is not plan, _layout=layout)


def _least_arena(graph: Graph, alignment: int, budget: int | None, clock: Clock) -> Placement:
    from remat_opt.api.solve import solve
    from remat_opt.studies.least_memory import min_memory

    plans = [solve(graph, graph.base_peak, "keep-all")]
    if not graph.stored:  # else the order is fixed
        once = [MaxReruns(0)]
        lowest = min_memory(graph, reorder=True, constraints=once, time_limit=clock.remaining / 2).plan
        if lowest.peak_ram != graph.base_peak:
            plans.append(lowest)
    room = NO_BUDGET if budget is None else budget - graph.fixed_ram
    # A lower peak can pack worse, so the given order has its turn too, and wins a tie.
    layouts = [lay_out(simulate(graph, plan), alignment, Effort(room, clock)) for plan in plans]
    plan, layout = min(zip(plans, layouts, strict=True), key=lambda pair: pair[1].size)
    if layout.size > room:
        plan, layout = plans[-1], lay_out(layouts[-1].replay, alignment, Effort(room, clock, persists=True))
    if budget is not None and layout.size > room:
        remedy = ", or solve for it and place that plan, whose reruns or paging a C header can hold"
        if numbered(graph).least_ram > room:
            remedy = ": a single operation needs more, so no reruns or paging can help"
        raise NoPlanError(f"{over_budget(graph, layout.size, alignment, budget)} Raise the budget{remedy}.")
    order = "in the given order" if plan is plans[0] else "in a better order"
    return Placement(
        plan=plan, budget=budget, replanned=False, _layout=layout, _origin=f"each operation once, {order}"
    )


def _valid_replay(graph: Graph, plan: Result) -> Replay:
    if not isinstance(plan, Result):
        raise PlanError(f"A {type(plan).__name__} is not a plan. Give the result of solve or of read_plan.")
    if plan.schedule is None:
        raise PlanError(
            f"There is no schedule to place: the status is {plan.status}. Solve with a larger budget."
        )
    # A file lacks the code of a user's own constraint. Addresses change no step, so they cannot break it.
    judged = simulate(graph, plan, constraints=[c for c in plan.constraints if not isinstance(c, Own)])
    if not judged.valid:
        raise PlanError(f"The plan is not valid on this graph. {judged.message} Solve again.")
    return judged
