"""The least memory and the largest batch, each by bisection over budgets with any method."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from remat_opt.clock import Clock
from remat_opt.errors import GraphError, OptionError
from remat_opt.graph import Graph
from remat_opt.graph.node import MAX_BYTES
from remat_opt.model.api import solve_problem
from remat_opt.model.infeasibility import footprints
from remat_opt.model.methods import Method
from remat_opt.model.settings import Settings
from remat_opt.model.sources import GraphSource, as_graph
from remat_opt.problem import Problem, Rules, make_rules
from remat_opt.result import Result
from remat_opt.storage import Storage
from remat_opt.units import Budget, format_exact_bytes, require_number

_FIRST_PROBES = 8  # a probe gets this fraction of the time that remains


@dataclass(frozen=True, kw_only=True)
class LeastMemory:
    """The plan with the lowest peak found. None of its `bound_class` peaks below `peak_bound`."""

    status: str
    peak_ram: int
    peak_bound: int
    bound_class: str | None
    plan: Result


@dataclass(frozen=True, kw_only=True)
class LargestBatch:
    """The largest batch found to fit, with its graph and plan. None above `batch_bound` fits.

    `plain_batch_size` is what fits with nothing recomputed. If no batch fits, `batch_size` is 0,
    and `graph` and `plan` are those of a batch of one.
    """

    status: str
    batch_size: int
    batch_bound: int
    plain_batch_size: int
    bound_class: str | None
    graph: Graph
    plan: Result

    @property
    def gain(self) -> float | None:
        """The batch as a multiple of the plain one."""
        return self.batch_size / self.plain_batch_size if self.plain_batch_size else None


class _Prober:
    """Asks one method, again and again, whether a graph fits a budget within the allowed cost."""

    def __init__(self, method: str | Method | None, solver: object, settings: Settings, rules: Rules) -> None:
        self.method, self.solver, self.settings, self.rules = method, solver, settings, rules
        self.clock = Clock(settings.seconds)

    def probe(self, graph: Graph, budget: int) -> tuple[Result, bool]:
        """The result, and whether it proves that nothing of its class fits."""
        clock = Clock(self.clock.remaining / _FIRST_PROBES + min(self.clock.remaining / 2, 1))
        result = solve_problem(
            Problem(graph, budget, self.rules), self.method, self.solver, self.settings, clock
        )
        if result.interrupted:
            self.clock.interrupt()
        return result, result.status == "infeasible" or bool(result.stats.get("none_in_class"))


def min_memory(
    graph: GraphSource,
    max_overhead: float | None = None,
    *,
    method: str | Method | None = None,
    solver: object = None,
    reorder: bool = False,
    storage: Storage | str | None = None,
    time_limit: float | None = None,
    gap: float | None = None,
    seed: int | None = None,
) -> LeastMemory:
    """The lowest peak at which the graph runs with at most `max_overhead` extra time (0.1 for 10%).

    `gap` is the fraction of the activation peak by which the answer may miss the bound; by default, none.
    """
    graph = as_graph(graph)
    prober = _prober(max_overhead, method, solver, reorder, storage, time_limit, gap, seed)
    plan, _ = prober.probe(graph, graph.base_peak)
    if plan.peak_ram is None:
        raise OptionError(f"The method finds no plan even at the base peak. {plan.message}")
    peak = plan.peak_ram
    bound = untried = graph.fixed_ram + int(footprints(Problem(graph, 0)).max())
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
        bound_class=plan.bound_class,
        plan=_cheapest(prober, graph, replace(plan, budget=peak)),
    )


def max_batch(
    graph: GraphSource,
    budget: Budget,
    batch_size: int = 1,
    *,
    max_overhead: float | None = None,
    method: str | Method | None = None,
    solver: object = None,
    reorder: bool = False,
    storage: Storage | str | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
) -> LargestBatch:
    """The largest batch that fits `budget`, for a graph that was measured at `batch_size`.

    Sizes and costs grow with the batch, and `fixed_ram` does not. `max_overhead` is one extra
    forward pass by default, and `math.inf` allows any.
    """
    graph = as_graph(graph)
    require_number("batch_size", batch_size, least=1, whole=True)
    limit = graph.budget_bytes(budget)
    overhead = _forward_share(graph) if max_overhead is None else max_overhead
    prober = _prober(overhead, method, solver, reorder, storage, time_limit, None, seed)
    if graph.base_peak == graph.fixed_ram:
        raise GraphError("The graph has no activations, so any batch fits. Give its nodes a cost_ram.")
    total = sum(node.cost_ram + node.workspace for node in graph.nodes)
    floor = int(footprints(Problem(graph, 0)).max())
    bound = untried = max(0, limit - graph.fixed_ram) * batch_size // floor
    if total * bound // batch_size > MAX_BYTES // 2:
        raise OptionError(
            f"The budget of {format_exact_bytes(limit)} is too large to count in. Check its unit."
        )
    plain = _last_true(lambda batch: _at_batch(graph, batch, batch_size).base_peak <= limit, bound)

    # Latency does not grow with the batch and the time allowed does, so a larger batch may yet fit.
    device = prober.rules.storage
    monotonic = prober.rules.max_slowdown is None or not (
        device and device.read_latency + device.write_latency
    )
    best, batch = 0, max(plain, 1)
    while True:
        scaled = _at_batch(graph, batch, batch_size)
        result, proven = prober.probe(scaled, limit)
        if result.schedule is not None or best == 0:
            found = (scaled, result)
        if result.schedule is not None:
            best = batch
        else:
            untried, bound = min(untried, batch - 1), min(bound, batch - 1) if proven and monotonic else bound
        if best >= untried or prober.clock.expired:
            break
        batch = (best + untried + 1) // 2
    return LargestBatch(
        status=found[1].status if best == 0 else "optimal" if best >= bound else "feasible",
        batch_size=best,
        batch_bound=max(bound, best),
        plain_batch_size=plain,
        bound_class=found[1].bound_class,
        graph=found[0],
        plan=_cheapest(prober, *found),
    )


def _prober(
    max_overhead: float | None,
    method: str | Method | None,
    solver: object,
    reorder: bool,
    storage: Storage | str | None,
    time_limit: float | None,
    gap: float | None,
    seed: int | None,
) -> _Prober:
    require_number("max_overhead", max_overhead, least=0)
    rules = make_rules(
        reorder, max_slowdown=None if max_overhead is None else 1 + max_overhead, storage=storage
    )
    settings = Settings(time_limit=time_limit, gap=gap, seed=seed, first_plan_only=True)
    return _Prober(method, solver, replace(settings, gap=None), rules)


def _cheapest(prober: _Prober, graph: Graph, plan: Result) -> Result:
    """Probes stop at the first plan that fits, so the last one is solved again for its cost."""
    if plan.budget is None or plan.cost is None or plan.status == "optimal" or prober.clock.expired:
        return plan
    prober.settings = replace(prober.settings, first_plan_only=False)
    better, _ = prober.probe(graph, plan.budget)
    return better if better.cost is not None and better.cost <= plan.cost else plan


def _forward_share(graph: Graph) -> float:
    forward = sum(node.cost_cpu for node in graph.operations if not node.backward)
    return forward / graph.base_cost if graph.base_cost else 0.0


def _at_batch(graph: Graph, batch: int, measured_at: int) -> Graph:
    """Sizes are rounded up, so that a plan never counts on part of a byte."""
    if batch == measured_at:
        return graph
    costs = ("cost_cpu", "cost_energy", "page_in_energy", "page_out_energy", "page_in_time", "page_out_time")
    nodes = []
    for node in graph.nodes:
        changes: dict[str, Any] = {
            name: getattr(node, name) * batch / measured_at for name in costs if getattr(node, name)
        }
        changes |= {
            name: -(-getattr(node, name) * batch // measured_at) for name in ("cost_ram", "workspace")
        }
        nodes.append(replace(node, **changes))
    return Graph(nodes, graph.edges, name=graph.name, fixed_ram=graph.fixed_ram, extra=graph.extra)


def _last_true(holds: Callable[[int], bool], most: int) -> int:
    """The largest number from 1 to `most` for which a falling predicate holds, or 0."""
    low = 0
    while low < most:
        middle = (low + most + 1) // 2
        low, most = (middle, most) if holds(middle) else (low, middle - 1)
    return low
