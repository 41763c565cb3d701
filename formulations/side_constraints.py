"""Writing the user's constraints onto any model of stages."""

import math
from collections.abc import Iterable
from typing import Any

import pyomo.core as pyo

from remat_opt._support.clock import check_time
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import NodeId
from remat_opt.errors import OptionError
from remat_opt.formulations.context import Relation, ScheduleModel, Term, Variables
from remat_opt.formulations.costs import WHOLE, shares_of, within_whole
from remat_opt.formulations.outline import built_in_part


class Counts:
    """What a constraint writes its rows on, whatever the formulation.

    A count is a variable that is at least what the model sees, and a schedule may set it to its true count.
    So any row that all valid schedules satisfy leaves the model's bound true.
    """

    def __init__(self, m: ScheduleModel, totals: "_Totals", name: str) -> None:
        self._m, self._totals, self._graph = m, totals, m.problem.graph
        self._rows, self._variables = pyo.ConstraintList(), pyo.VarList()
        m.block.add_component(name, self._rows)
        m.block.add_component(f"{name}_variables", self._variables)
        m.limit_rows.append(None)

    def reruns(self, node: NodeId) -> Term:
        """How often an operation is rerun."""
        return self._totals.counter("reruns", self._graph.operation_index(node))

    def page_outs(self, node: NodeId) -> Term:
        return self._totals.counter("page_outs", self._graph.tensor_index(node))

    def page_ins(self, node: NodeId) -> Term:
        return self._totals.counter("page_ins", self._graph.tensor_index(node))

    def variable(self, within: Any = pyo.Binary) -> Term:
        """A new variable of the constraint's own."""
        variable = self._variables.add()
        variable.domain = within
        return variable

    def add(self, relation: Relation) -> None:
        """Add a linear row."""
        check_time()
        if relation is not True:
            self._rows.add(pyo.Constraint.Infeasible if relation is False else relation)

    def _impose(self, constraint: Constraint) -> None:
        limits = self._m.problem.limits_of(constraint)
        # What a cap forbids outright has no variable, so no dual tells what allowing it would save.
        if not (limits.kept or any(cap.forbids_a_step for cap in limits.caps)):
            self._m.limit_rows[-1] = self._m.limit_rows[-1] or []
        for cap in limits.caps:
            amounts = [self._totals.seen("reruns", k) for k in cap.reruns]
            amounts += [self._totals.seen("page_outs", i) for i in cap.page_outs]
            weights = [*cap.reruns.values(), *cap.page_outs.values()]
            if set(weights) <= {1.0}:  # a plain count needs no scaling
                self._add_limit(pyo.quicksum(amounts) <= cap.at_most * (1 + 1e-9), 1.0)
            else:
                shares = zip(shares_of(cap.at_most, weights), amounts, strict=True)
                used = pyo.quicksum(share * amount for share, amount in shares if share)
                self._add_limit(within_whole(used), WHOLE / (cap.at_most or math.inf))
        for relation in self._m.keeping(sorted(limits.kept)):
            self.add(relation)
        for phase in limits.phases:
            for relation in self._m.fitting_in(phase):
                self._add_limit(relation, 1 / self._m.scale.size)

    def _add_limit(self, relation: Relation, unit: float) -> None:
        self.add(relation)
        if relation is not True and (rows := self._m.limit_rows[-1]) is not None:
            rows.append((self._rows[len(self._rows)], unit))


class _Totals:
    """The model's reruns and transfers, summed over its stages."""

    def __init__(self, m: ScheduleModel) -> None:
        self._m = m
        self._terms = {"reruns": _by_item(m.R), "page_outs": _by_item(m.Mout), "page_ins": _by_item(m.Min)}
        m.block.count = pyo.Var(pyo.Any, dense=False, within=pyo.NonNegativeReals)
        m.block.counted = pyo.Constraint(pyo.Any)

    def seen(self, kind: str, item: int) -> Term:
        first_run = kind == "reruns" and self._m.counts_first_runs
        return pyo.quicksum(self._terms[kind].get(item, ())) - int(first_run)

    def counter(self, kind: str, item: int) -> Term:
        check_time()
        block = self._m.block
        count = block.count[kind, item]
        if (kind, item) not in block.counted:
            block.counted[kind, item] = count >= (seen := self.seen(kind, item))
            self._m.counters.append((count, seen))
        return count


def _by_item(family: Variables) -> dict[int, list[Term]]:
    terms: dict[int, list[Term]] = {}
    for (_, item), variable in family.items():
        terms.setdefault(item, []).append(variable)
    return terms


@built_in_part
def write_constraints(m: ScheduleModel) -> None:
    """The rows of the problem's constraint number n are named `constraint_n`."""
    totals = _Totals(m)
    for number, constraint in enumerate(m.problem.rules.constraints):
        check_time()
        constraint.write(m.problem.graph, Counts(m, totals, f"constraint_{number}"))


def require_writable(constraints: Iterable[Constraint], formulation: str) -> None:
    for constraint in constraints:
        if type(constraint).write is Constraint.write:
            raise OptionError(
                f"{formulation!r} cannot honour {type(constraint).__name__}, which writes no rows. Give it a "
                "write method, or use 'search', which only needs its judge."
            )
