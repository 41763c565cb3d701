"""Many short solves that share one time limit."""

from dataclasses import replace

from remat_opt.clock import Clock
from remat_opt.graph import Graph
from remat_opt.model.api import solve_problem
from remat_opt.model.methods import Method
from remat_opt.model.settings import Settings
from remat_opt.problem import Problem, make_rules
from remat_opt.result import Result
from remat_opt.storage import Storage
from remat_opt.units import require_number

_FIRST_PROBES = 8  # a probe gets this fraction of the time that remains


class Prober:
    """Asks one method, again and again, whether a graph fits a budget within the allowed cost."""

    def __init__(
        self,
        max_overhead: float | None,
        method: str | Method | None,
        solver: object,
        reorder: bool,
        storage: Storage | str | None,
        settings: Settings,
    ) -> None:
        require_number("max_overhead", max_overhead, least=0)
        slowdown = None if max_overhead is None else 1 + max_overhead
        self.rules = make_rules(reorder, max_slowdown=slowdown, storage=storage)
        self.method, self.solver = method, solver
        self.settings = replace(settings, gap=None, first_plan_only=True)  # the caller's gap is not of cost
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

    def cheapest(self, graph: Graph, plan: Result) -> Result:
        """Probes stop at the first plan that fits, so the last one is solved again for its cost."""
        if plan.budget is None or plan.cost is None or plan.status == "optimal" or self.clock.expired:
            return plan
        self.settings = replace(self.settings, first_plan_only=False)
        better, _ = self.probe(graph, plan.budget)
        return better if better.cost is not None and better.cost <= plan.cost else plan
