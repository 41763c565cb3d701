"""The answer for a range of budgets: a staircase of plans over one of bounds.

The least cost never rises with the budget. So a plan holds from its own budget up, and a bound from its own
down.
"""

import json
import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from remat_opt._support.files import PathLike, write_text
from remat_opt._support.units import Budget, budget_bytes, format_bytes, format_exact_bytes
from remat_opt.core.bound import is_proven, relative_gap
from remat_opt.core.result import Result
from remat_opt.errors import BudgetError
from remat_opt.studies.knee import knee_of

FORMAT = "remat-opt-front"
VERSION = 1
_BUDGET = attrgetter("budget")


class BoundStep(NamedTuple):
    """No schedule that fits in `budget` costs less than `cost`, which is infinite if none fits."""

    budget: int
    cost: float
    by: str


class Interval(NamedTuple):
    """Budgets, both ends included, that share their best plan and bound. Either is infinite if none fits."""

    least: int
    most: int
    cost: float
    lower_bound: float

    @property
    def gap(self) -> float:
        """1 where there is neither a plan nor a proof that none fits."""
        if self.cost == math.inf:
            return float(self.lower_bound < math.inf)
        return relative_gap(self.cost, self.lower_bound)


@dataclass(frozen=True, kw_only=True)
class Front:
    """Plans and bounds for every budget from `least` to `most` bytes.

    plans: by rising budget and falling cost. Each one's `budget` is the least at which it holds.
    bounds: likewise. Above the last, the bound is the base cost.
    """

    least: int
    most: int
    wanted_gap: float
    fixed_ram: int
    base_peak: int
    plans: tuple[Result, ...] = field(default=(), repr=False)
    bounds: tuple[BoundStep, ...] = field(default=(), repr=False)
    seconds: float = 0.0
    solves: int = 0
    interrupted: bool = False
    # A result with no plan. It has the rules, and the verdict at the largest budget that nothing fits.
    _blank: Result = field(repr=False)

    @property
    def intervals(self) -> list[Interval]:
        """The whole range, cut wherever the plan or the bound changes."""
        cuts = {*map(_BUDGET, self.plans), *(step.budget + 1 for step in self.bounds)}
        starts = [self.least, *sorted(cut for cut in cuts if self.least < cut <= self.most)]
        ends = [*(start - 1 for start in starts[1:]), self.most]
        return [self._interval(least, most) for least, most in zip(starts, ends, strict=True)]

    @property
    def gap(self) -> float:
        """The widest over all the budgets."""
        return max(interval.gap for interval in self.intervals)

    @property
    def status(self) -> str:
        """`optimal` if every budget has a plan within the wanted gap, or a proof that none fits."""
        if not self.plans:
            return self._blank.status if self.none_fits_in == self.most else "no_solution"
        return "optimal" if is_proven(1, 1 - self.gap, self.wanted_gap) else "feasible"

    @property
    def none_fits_in(self) -> int | None:
        """The largest budget that is proven too small."""
        return self.bounds[0].budget if self.bounds and self.bounds[0].cost == math.inf else None

    @property
    def knee(self) -> Result | None:
        """With the plans' budgets and costs each scaled to [0, 1], the plan nearest the origin."""
        plan = knee_of(self.plans, lambda plan: (max(_BUDGET(plan), self.least), plan.cost or 0))
        return plan and self.at(max(_BUDGET(plan), self.least))

    def at(self, budget: Budget) -> Result:
        """What `solve` would give for a budget in the range, with no solving."""
        budget = budget_bytes(budget, self.fixed_ram, self.base_peak)
        if not self.least <= budget <= self.most:
            raise BudgetError(
                f"The front runs from {format_exact_bytes(self.least)} to {format_exact_bytes(self.most)}, "
                f"which leaves out {format_exact_bytes(budget)}. Make one with a wider range, or call solve."
            )
        plan, bound = self._plan_at(budget), self._bound_at(budget)
        _, _, cost, lower_bound = self._interval(budget, budget)
        if plan is not None:
            status = "optimal" if is_proven(cost, lower_bound, self.wanted_gap) else "feasible"
            answer = replace(plan, status=status, lower_bound=lower_bound)  # type: ignore[arg-type]
        elif bound.cost == math.inf:
            message = f"No budget up to {format_exact_bytes(bound.budget)} has a plan. One solve said:"
            answer = replace(self._blank, message=f"{message} {self._blank.message}")
        else:
            message = "The front has no plan that fits, and no proof that there is none. Allow more time."
            answer = replace(self._blank, status="no_solution", lower_bound=lower_bound, message=message)
        return replace(answer, budget=budget, bound_by=bound.by)

    def _plan_at(self, budget: int) -> Result | None:
        fitting = bisect_right(self.plans, budget, key=_BUDGET)
        return self.plans[fitting - 1] if fitting else None

    def _bound_at(self, budget: int) -> BoundStep:
        step = bisect_left(self.bounds, budget, key=_BUDGET)
        base = BoundStep(self.most, self._blank.base_cost or 0, "base cost")
        return self.bounds[step] if step < len(self.bounds) else base

    def _interval(self, least: int, most: int) -> Interval:
        plan, bound = self._plan_at(least), self._bound_at(most).cost
        if plan is None or plan.cost is None:
            return Interval(least, most, math.inf, bound)
        # The plan may lie outside the class that the bound is about.
        return Interval(
            least, most, plan.cost, min(plan.cost, bound if bound < math.inf else plan.base_cost or 0)
        )

    def _with_plan(self, plan: Result) -> "Front":
        kept: list[Result] = []
        for other in sorted((*self.plans, plan), key=lambda x: (max(_BUDGET(x), self.least), x.cost)):
            if not kept or (other.cost or 0) < (kept[-1].cost or 0):
                kept.append(other)
        return replace(self, plans=tuple(kept))

    def _with_bound(self, step: BoundStep) -> "Front":
        kept: list[BoundStep] = []
        for other in sorted((*self.bounds, step), key=lambda x: (-x.budget, -x.cost)):
            if other.cost > (kept[-1].cost if kept else self._blank.base_cost or 0):
                kept.append(other)
        return replace(self, bounds=tuple(reversed(kept)))

    def records(self) -> list[dict[str, Any]]:
        """A plain dictionary for each of `intervals`, as `pandas.DataFrame` takes them."""
        names = ("status", "cost", "overhead", "peak_ram", "lower_bound", "gap")
        return [
            {"least": x.least, "most": x.most, **{name: getattr(result, name) for name in names}}
            for x in self.intervals
            for result in [self.at(x.least)]
        ]

    def to_dict(self) -> dict[str, Any]:
        """The content of the front's file, as plain data."""
        return {
            "format": FORMAT,
            "version": VERSION,
            **{name: value for name, value in vars(self).items() if not name.startswith("_")},
            "status": self.status,
            "gap": self.gap,
            "bounds": [{**x._asdict(), "cost": None if x.cost == math.inf else x.cost} for x in self.bounds],
            "without_plan": self._blank.to_dict(),
            "plans": [plan.to_dict() for plan in self.plans],
        }

    def save(self, path: PathLike) -> None:
        """Write it with all its plans, as JSON, whole or not at all. `read_front` brings it back."""
        write_text(path, json.dumps(self.to_dict(), allow_nan=False) + "\n")

    def _share(self, budget: int) -> str:
        """A budget in human units."""
        activations = self.base_peak - self.fixed_ram
        share = f" ({(budget - self.fixed_ram) / activations:.1%})" if activations else ""
        return format_bytes(budget) + share

    def _summary(self) -> list[tuple[str, str]]:
        blank, knee = self._blank, self.knee
        lines = [
            ("status", self.status),
            ("budgets", f"{self._share(self.least)} to {self._share(self.most)}"),
        ]
        if self.none_fits_in is not None:
            lines.append(("none fits in", f"{self._share(self.none_fits_in)} or less"))
        unknown = [x for x in self.intervals if x.cost == math.inf and x.gap]
        if unknown:
            span = f"{self._share(unknown[0].least)} to just under {self._share(unknown[-1].most + 1)}"
            lines.append(("unknown", f"{span}: no plan, and no proof that there is none"))
        if knee is not None:
            gap = max(x.gap for x in self.intervals if x.cost < math.inf)
            within = "above that, within" if unknown else "within"
            lines.append(("plans", f"{len(self.plans)}, {within} {gap:.3%} of the bound ({blank.covers})"))
            lines.append(("knee", f"{self._share(_BUDGET(knee))}, at an overhead of {knee.overhead:.3%}"))
        solver = f" on {blank.solver}" if blank.solver else ""
        solves = f"{self.solves} solve{'s' * (self.solves != 1)}"
        lines.append(("method", f"{blank.method}{solver}, {solves} in {self.seconds:.2f} s"))
        return lines + [("note", "Interrupted.")] * self.interrupted

    def __str__(self) -> str:
        return "\n".join(f"{label:<14}{text}" for label, text in self._summary())
