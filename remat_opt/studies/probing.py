"""Many short solves that share one time limit."""

import math
from collections.abc import Iterable
from dataclasses import replace

from remat_opt._support.clock import Clock
from remat_opt._support.units import require_number
from remat_opt.api.solve import new_session
from remat_opt.core.bound import ScheduleClass
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import Graph
from remat_opt.core.problem import Problem, make_rules
from remat_opt.core.result import Result
from remat_opt.core.storage import Storage
from remat_opt.engine.settings import Settings
from remat_opt.methods.table import Choice, method_for

_FIRST_PROBES = 8  # a probe gets this fraction of the time that remains


class Prober:
    """Asks one method, again and again, whether a graph fits a budget within the allowed cost."""

    def __init__(
        self,
        max_overhead: float | None,
        method: Choice,
        reorder: bool,
        storage: Storage | str | None,
        channels: int | None,
        constraints: Iterable[Constraint] | None,
        settings: Settings,
    ) -> None:
        require_number("max_overhead", max_overhead, least=0)
        slowdown = None if max_overhead is None else 1 + max_overhead
        self.rules = make_rules(
            reorder, max_slowdown=slowdown, storage=storage, constraints=constraints, channels=channels
        )
        self.method = method
        self.covers: ScheduleClass | None = None  # the schedules that the probes' proofs are about
        self.settings = replace(settings, gap=None, first_plan_only=True)  # the caller's gap is not of cost
        self.clock = Clock(settings.seconds)

    def probe(self, graph: Graph, budget: int) -> tuple[Result, bool]:
        """The result, and whether it proves that nothing of its class fits."""
        clock = Clock(self.clock.remaining / _FIRST_PROBES + min(self.clock.remaining / 2, 1))
        method = method_for(self.method, self.rules.offloads)
        problem = Problem(graph, budget, self.rules)
        session = new_session(problem, method, self.settings, clock)
        result = session.run()
        self.covers = session.target
        return result, session.lower_bound == math.inf

    def cheapest(self, graph: Graph, plan: Result) -> Result:
        """Probes stop at the first plan that fits, so the last one is solved again for its cost."""
        if not (plan.budget is None or plan.cost is None or plan.status == "optimal" or self.clock.expired):
            self.settings = replace(self.settings, first_plan_only=False)
            better, _ = self.probe(graph, plan.budget)
            plan = better if better.cost is not None and better.cost <= plan.cost else plan
        if self.clock.interrupted and not plan.interrupted:
            return replace(plan, interrupted=True, message=f"Interrupted. {plan.message}".strip())
        return plan
