"""What the PyTorch and TensorFlow front ends share: getting a plan that can be run."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from remat_opt._support.files import PathLike
from remat_opt._support.units import Budget, parse_budget
from remat_opt.analysis.simulate import simulate
from remat_opt.api.solve import solve
from remat_opt.core.constraint import as_constraints
from remat_opt.core.graph import Graph
from remat_opt.core.problem import make_rules
from remat_opt.core.result import PLAN_FIELDS, Result
from remat_opt.core.schedule import PAGE_OUT
from remat_opt.core.storage import Storage
from remat_opt.errors import BudgetError, NoPlanError, OptionError, PlanError, unknown
from remat_opt.io.plans import read_plan
from remat_opt.methods.table import method_for
from remat_opt.studies.least_memory import min_memory

# Measured costs are not exact enough to be worth the solver's default gap and minute.
TIME_LIMIT, _GAP = 10.0, 1e-3
_LEAST_GAP = 0.01  # of the activation peak

AUTO, LEAST = "auto", "min"  # what the device has free, which the front end looks up; the least possible
MEASURE = "measure"  # the storage that the front end really pages to


@dataclass(frozen=True)
class Planner:
    """Solves for a graph with the options of `solve`, or vouches for a saved plan."""

    budget: Budget | None
    saved: Result | None
    options: Mapping[str, Any]
    measure: Callable[[int | None, Any], Storage] | None = None  # from the channels and a device

    @classmethod
    def of(
        cls,
        budget: Budget | None,
        plan: Result | PathLike | None,
        options: Mapping[str, Any],
        *,
        words: Sequence[str] = (),
        other_options: Iterable[str] = (),
        measure: Callable[[int | None, Any], Storage] | None = None,
    ) -> "Planner":
        """`words` are the budgets that the front end takes by name, and `other_options` its own."""
        known = list(inspect.signature(solve).parameters)[2:]
        for name in options.keys() - known:
            raise OptionError(unknown("option", name, [*other_options, *known]))
        if budget is None and plan is None:
            raise OptionError("Give a budget, such as '8GiB' or '50%', or a saved plan.")
        if isinstance(budget, str) and budget.strip().isalpha() and words:
            if budget.strip().lower() not in words:
                raise BudgetError(f"{unknown('budget', budget, words)} Or give a size, such as '8GiB'.")
            budget = budget.strip().lower()
        elif budget is not None:
            parse_budget(budget)
        if "constraints" in options:  # a generator would serve one plan only
            options = {**options, "constraints": as_constraints(options["constraints"])}
        make_rules(channels=options.get("channels"), overlap=options.get("overlap"))  # refuses them early
        saved = plan if plan is None or isinstance(plan, Result) else read_plan(plan)
        if measure is not None and options.get("channels") is not None and options.get("storage") is None:
            options = {**options, "storage": MEASURE}
        return cls(budget, saved, options, measure)

    def measured(self, device: object) -> Storage | None:
        """None unless the storage is to be measured."""
        if self.measure is None or self.saved is not None or self.options.get("storage") != MEASURE:
            return None
        return self.measure(self.channels, device)

    def on(self, device: object) -> "Planner":
        storage = self.measured(device)
        return self if storage is None else replace(self, options={**self.options, "storage": storage})

    @property
    def channels(self) -> int | None:
        return self.options.get("channels") if self.saved is None else self.saved.channels

    @property
    def is_in_bytes(self) -> bool:
        return self.budget not in (None, AUTO, LEAST) and isinstance(parse_budget(self.budget or 0), int)

    @property
    def pages(self) -> bool:
        if self.saved is not None:
            return self.saved.storage is not None or _pages(self.saved)
        return method_for(self.options.get("method"), self.options.get("storage") or self.channels).pages

    @property
    def reorders(self) -> bool:
        if self.saved is not None:
            return self.saved.reorder
        method = method_for(self.options.get("method"))
        moved = self.options.get("reorder") or self.options.get("order", "given") != "given"
        return bool(moved or method.reorders)

    @property
    def is_constrained(self) -> bool:
        return bool(self.options.get("constraints") or (self.saved is not None and self.saved.constraints))

    def plan(self, graph: Graph, **limits: Any) -> Result:
        """`limits` replace the default gap and time limit, but not the user's."""
        if self.saved is not None:
            judged = simulate(
                graph,
                self.saved,
                None if self.budget == LEAST else self.budget,
                constraints=self.options.get("constraints"),
            )
            if not judged.valid:
                raise PlanError(
                    f"The saved plan is not valid here. {judged.message} Plan again with a budget."
                )
            return replace(self.saved, peak_ram=judged.peak_ram)
        assert self.budget is not None
        limits = {"gap": _GAP, "time_limit": TIME_LIMIT, **limits}
        if "work_limit" in self.options:
            del limits["time_limit"]
        options = {**limits, **self.options}
        result = _least(graph, options) if self.budget == LEAST else solve(graph, self.budget, **options)
        if result.schedule is None:
            raise NoPlanError(f"{without_flags(result.message)} A smaller batch needs less.")
        return result


def without_flags(message: str) -> str:
    """A training script has no use for the command line's spelling of an option."""
    return re.sub(r", --[a-z][\w -]*(?=\))", "", message)


def carried_over(plan: Result, graph: Graph, budget: Budget | None) -> Result | None:
    """A plan's schedule as a plan for this graph and budget, if it is valid here. Its proof stays behind."""
    judged = simulate(graph, replace(plan, fingerprint=None, budget=None), budget)
    if not judged.valid:
        return None
    return replace(
        plan,
        **{name: getattr(judged, name) for name in PLAN_FIELDS},
        status="feasible",
        budget=judged.peak_ram if budget is None else graph.budget_bytes(budget),
        base_cost=graph.base_cost,
        lower_bound=None,
        covers=None,
        _order_alone=None,
        graph_name=graph.name,
        fingerprint=graph.fingerprint,
    )


def _least(graph: Graph, options: Mapping[str, Any]) -> Result:
    shared = {
        name: options[name] for name in options.keys() & inspect.signature(min_memory).parameters.keys()
    }
    slowdown = options.get("max_slowdown")
    least = min_memory(graph, slowdown and slowdown - 1, **{**shared, "gap": _LEAST_GAP})
    return least.plan


def _pages(plan: Result) -> bool:
    return plan.schedule is not None and bool((plan.schedule._actions == PAGE_OUT).any())
