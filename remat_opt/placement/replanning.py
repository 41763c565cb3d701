"""Planning again with less, when a plan's arena is over the budget."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from remat_opt._support.clock import Clock
from remat_opt._support.units import format_cost, padded
from remat_opt.api.solve import new_session
from remat_opt.constraints import Constraint, PhaseBudget
from remat_opt.constraints.records import Own
from remat_opt.core.bound import is_proven
from remat_opt.core.graph import Graph, numbered
from remat_opt.core.problem import Problem
from remat_opt.core.result import PLAN_FIELDS, Result
from remat_opt.engine.settings import DEFAULT_GAP, Settings
from remat_opt.errors import NoPlanError
from remat_opt.formulations import AdaptiveOffload
from remat_opt.methods.table import METHODS, Choice, method_for
from remat_opt.placement.layout import Layout, lay_out, over_budget
from remat_opt.placement.packing import Effort
from remat_opt.placement.spans import padded_peak
from remat_opt.simulator import replay

_MOST_SOLVES = 12  # for each of the two graphs
_FIRST_MARGIN = 2  # the next plan may have larger holes, so its peak falls by more than the excess


class Replanner:
    """Looks for a plan under the same rules whose arena fits. `first` is the layout that did not."""

    def __init__(self, plan: Result, first: Layout, budget: int, clock: Clock) -> None:
        self.plan, self.first, self.budget, self.clock = plan, first, budget, clock
        self.graph, self.alignment = first.graph, first.alignment
        self.rules = first.replay._problem.rules
        self.room = budget - self.graph.fixed_ram
        self.smallest, self.timed_out = first.size, False

    def run(self) -> tuple[Result, Layout]:
        """The plan is the given one, if a longer search packs that."""
        unknown = self._unknown_rules()
        for found, layout in self._packed_longer(() if unknown else self._attempts()):
            if layout.size <= self.room:
                return found if found is self.plan else self._restated(found, layout), layout
            self.smallest = min(self.smallest, layout.size)
        if unknown:
            raise NoPlanError(
                f"{over_budget(self.graph, self.smallest, self.alignment, self.budget)} It cannot be planned "
                f"again here, as it was made under {unknown[0]}, which the plan does not hold. Solve with a "
                f"smaller budget, and place that plan with budget={self.budget} (--budget)."
            )
        if self.clock.interrupted:
            cause, remedy = "The search was interrupted before a plan fitted", ""
        elif self.timed_out or self.clock.ran_out:
            cause, remedy = "No plan that fits was found in the time limit", ", allow more time"
        else:
            cause, remedy = "Planning again found none that fits", ""
        raise NoPlanError(
            f"{over_budget(self.graph, self.smallest, self.alignment, self.budget)} {cause}. "
            f"Raise the budget{remedy}{', or lower the alignment' * (self.alignment > 1)}."
        )

    def _packed_longer(self, attempts: Iterable[tuple[Result, Layout]]) -> Iterator[tuple[Result, Layout]]:
        """Each attempt, and then each again, lowest first, with the time that is left for its packing."""
        tried = [(self.plan, self.first)]
        for attempt in attempts:
            tried.append(attempt)
            yield attempt
        for found, layout in sorted(tried, key=lambda attempt: attempt[1].size):
            is_roomy = padded_peak(layout.spans, self.alignment) < self.room + self.alignment
            if is_roomy and not self.clock.expired:
                yield found, lay_out(layout.replay, self.alignment, Effort(self.room, self.clock, True))

    def _attempts(self) -> Iterator[tuple[Result, Layout]]:
        # With padded sizes the solver sees at which steps alignment costs bytes. They overstate what
        # transfers and phases take, so the true sizes get a turn too.
        rounded = _with_padding(self.graph, self.alignment)
        if rounded is not self.graph:
            peak = padded_peak(self.first.spans, self.alignment)
            yield from self._descend(rounded, peak, padded(self.room, self.alignment))
        yield from self._descend(self.graph, self.first.replay.peak_ram - self.graph.fixed_ram, self.room)

    def _descend(self, sized: Graph, first_peak: int, room: int) -> Iterator[tuple[Result, Layout]]:
        """Plans whose activation peak in `sized` is above `low`, which gave none, and below `high`."""
        low, high = numbered(sized).least_ram - 1, min(first_peak, room + 1)
        holes, margin = max(0, self.first.size - first_peak), _FIRST_MARGIN
        wanted = room - margin * holes
        for _ in range(_MOST_SOLVES):
            if low + 1 >= high or self.clock.expired:
                return
            wanted = max(low + 1, min(wanted, high - 1))
            found = self._solve(sized, wanted)
            problem = Problem(self.graph, rules=self.rules)  # the arena's size decides on the budget
            judged = None if found.schedule is None else replay(problem, found.schedule)
            if judged is None or found.peak_ram is None or not judged.valid:
                low, wanted = wanted, (wanted + high) // 2
                continue
            layout = lay_out(judged, self.alignment, Effort(self.room, self.clock))
            yield found, layout
            high, margin = found.peak_ram - sized.fixed_ram, 2 * margin
            wanted = high - margin * (layout.size - self.room)

    def _solve(self, sized: Graph, room: int) -> Result:
        constraints = [_in_bytes(constraint, self.graph) for constraint in self.plan.constraints]
        problem = Problem(sized, sized.fixed_ram + room, replace(self.rules, constraints=tuple(constraints)))
        method = method_for(self._method())
        found = new_session(problem, method, Settings(), Clock(self.clock.remaining / 4)).run()
        self.timed_out |= bool(found.stats.get("timed_out"))
        return found

    def _method(self) -> Choice:
        """One that takes any size, and pages or recomputes only if the plan's own method could."""
        plan, used = self.plan, self.first.replay
        if any(type(constraint).write is Constraint.write for constraint in plan.constraints):
            return plan.method if plan.method in METHODS else "search"  # no formulation can honour it
        # `covers` alone will not do: a plan at the base cost covers paging, whatever its method.
        can_page = plan.method in METHODS and method_for(plan.method).pages
        pages = used._pages or (can_page and (plan.covers is None or plan.covers.paging))
        reruns = bool(used.reruns) or plan.covers is None or plan.covers.reruns
        if reruns and not pages and not self.rules.offloads:
            return "adaptive"
        return AdaptiveOffload(paging=pages, recompute=reruns)

    def _unknown_rules(self) -> list[str]:
        plan = self.plan
        unknown = [f"your own {rule.name}" for rule in plan.constraints if isinstance(rule, Own)]
        is_constrained = plan.covers is not None and plan.covers.constrained
        if (is_constrained and not plan.constraints) or "changes made to the model" in plan.message:
            unknown.append("your changes to the model")
        return unknown

    def _restated(self, found: Result, layout: Layout) -> Result:
        """The new plan, for the true sizes and the whole budget. Its own bound was for neither."""
        plan, judged = self.plan, layout.replay
        bound_holds = plan.budget is not None and self.budget <= plan.budget and plan.lower_bound is not None
        bound = min(plan.lower_bound or 0, judged.cost) if bound_holds else None
        return replace(
            plan,
            **{name: getattr(judged, name) for name in PLAN_FIELDS},
            **{name: getattr(found, name) for name in ("method", "solver", "found_by", "interrupted")},
            status="optimal" if is_proven(judged.cost, bound, DEFAULT_GAP) else "feasible",
            budget=self.budget,
            lower_bound=bound,
            base_cost=judged._problem.base_cost,
            seconds=self.clock.elapsed,
            stats={},
            message=f"Planned again: the given plan's arena was {self.first.size - self.room:,} B over the "
            f"budget. Its cost was {format_cost(self.first.replay.cost)}, and this one's is "
            f"{format_cost(judged.cost)}. {judged._caveat}".rstrip(),
        )


def _with_padding(graph: Graph, alignment: int) -> Graph:
    if not any(node.cost_ram % alignment or node.workspace % alignment for node in graph.nodes):
        return graph
    return graph._with_amounts(
        lambda node: {name: padded(getattr(node, name), alignment) for name in ("cost_ram", "workspace")}
    )


def _in_bytes(constraint: Constraint, graph: Graph) -> Constraint:
    """A share of the peak would grow with the padding."""
    if isinstance(constraint, PhaseBudget):
        return replace(constraint, budget=graph.budget_bytes(constraint.budget))
    return constraint
