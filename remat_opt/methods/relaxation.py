"""The LP relaxation of any formulation, with its duals."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import pyomo.core as pyo

from remat_opt._support.clock import Clock, OutOfTime, enforcing
from remat_opt.core.bound import ScheduleClass
from remat_opt.errors import SolverError
from remat_opt.methods.pyomo_model import PyomoModel
from remat_opt.solvers import Outcome, Request, Solver


@dataclass(frozen=True, kw_only=True)
class Relaxation:
    """What `Model.relax` finds. Costs are in the graph's unit.

    status: "optimal", "infeasible", or "unfinished" if time ran out.
    lower_bound: the LP's value, which no schedule in `covers` costs less than. If unfinished, that of the
        rows written so far, if any. None where the objective is not a schedule's cost.
    price_per_byte: the cost that one more byte of budget saves.
    constraint_prices: for each of `constraints`, the cost saved by raising its limit by one rerun, unit of
        weight or byte. None for `Keep`, for a cap that forbids a rerun or a page-out outright, and for
        your own, whose rows are in `duals` as `constraint_N[row]`.
    duals: by row name, where not zero: how the value changes for each unit added to the row's constant.
    The last three are None unless the LP is solved, by a solver that gives duals.
    """

    status: Literal["optimal", "infeasible", "unfinished"]
    lower_bound: float | None = None
    covers: ScheduleClass | None = None
    price_per_byte: float | None = None
    constraint_prices: tuple[float | None, ...] | None = None
    duals: Mapping[str, float] | None = field(default=None, repr=False)
    seconds: float = 0.0
    interrupted: bool = False


def relax(model: PyomoModel, solver: Solver, clock: Clock, options: Mapping[str, Any]) -> Relaxation:
    outcome, value, is_whole = Outcome(), None, False
    model.start(0, clock)
    with clock.catching_interrupts(), suppress(OutOfTime), enforcing(clock):
        if model.formulation.is_relaxation:  # its duals are by tensor, so no block may stand for others
            model.whole()
        while not is_whole:
            with _without_integers(block := model.block):
                outcome = solver.solve(block, Request(clock=clock, gap=0, options=options, duals=True))
            if outcome.verdict and outcome.bound < math.inf:
                raise SolverError(outcome.verdict)
            if not outcome.finished:
                break
            if outcome.has_solution:
                value = pyo.value(next(block.component_data_objects(pyo.Objective, active=True)))
            with model.rewriting():
                is_whole = not (outcome.has_solution and model.formulation._write_lazy_rows(block))
    if is_whole and not outcome.has_solution:
        status: Literal["infeasible", "unfinished"] = (
            "infeasible" if outcome.bound == math.inf else "unfinished"
        )
        return Relaxation(status=status, covers=_covers(model), seconds=clock.elapsed)
    is_bound = value is not None and not outcome.note and (covers := _covers(model)) is not None
    return Relaxation(
        status="optimal" if is_whole else "unfinished",
        lower_bound=value * model.context.scale.cost if is_bound and value is not None else None,
        covers=covers if is_bound else None,
        **(_prices(model, outcome) if is_whole else {}),
        seconds=clock.elapsed,
        interrupted=clock.interrupted,
    )


def _covers(model: PyomoModel) -> ScheduleClass | None:
    formulation, changes, m = model.formulation, model.changes(), model.context.model
    if formulation.bound_class is None or changes.objective or (m is not None and m.cost is None):
        return None
    return ScheduleClass(
        order=formulation.bound_class,
        paging=formulation.pages,
        reruns=formulation.recomputes,
        constrained=changes.restrictions or bool(model.problem.rules.constraints),
    )


def _prices(model: PyomoModel, outcome: Outcome) -> dict[str, Any]:
    duals, m, scale = outcome.duals, model.context.model, model.context.scale
    if duals is None:
        return {}
    by_name = {
        row.name: dual * scale.cost for row, dual in duals.items() if dual and row.ctype is pyo.Constraint
    }
    if m is None:
        return {"duals": by_name}

    def saving(limit: Any) -> float:
        """A variable's dual counts where its upper bound is what holds it."""
        dual = duals.get(limit, 0.0)
        return scale.cost * (abs(dual) if limit.ctype is pyo.Constraint else max(-dual, 0.0))

    return {
        "duals": by_name,
        "price_per_byte": sum(map(saving, m.budget_limits())) / scale.size,
        "constraint_prices": tuple(
            None if rows is None else sum(saving(row) * unit for row, unit in rows) for rows in m.limit_rows
        ),
    }


@contextmanager
def _without_integers(block: pyo.Block) -> Iterator[None]:
    integers = [(x, x.domain) for x in block.component_data_objects(pyo.Var) if x.is_integer()]
    continuous = {id(domain): _interval_round(domain) for domain in {id(d): d for _, d in integers}.values()}
    try:
        for x, domain in integers:
            x.domain = continuous[id(domain)]
        yield
    finally:
        for x, domain in integers:
            x.domain = domain


def _interval_round(domain: Any) -> Any:
    interval = pyo.RangeSet(*domain.bounds(), 0)  # a step of 0 is continuous
    interval.construct()
    return interval
