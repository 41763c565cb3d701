"""Noticing that a Pyomo model has been changed."""

from typing import NamedTuple

import pyomo.core as pyo

_HARMLESS = (pyo.Expression, pyo.Param, pyo.Set, pyo.RangeSet, pyo.Suffix)


class Signature(NamedTuple):
    """Hashes of what restricts a model's solutions, and of its objective."""

    restrictions: int
    objective: int
    kept_alive: object  # the hashes are of addresses, which a freed expression could pass on

    def differs(self, other: "Signature | None") -> tuple[bool, bool]:
        """Whether the restrictions differ, and whether the objective does."""
        if other is None:
            return True, False
        return self.restrictions != other.restrictions, self.objective != other.objective


def signature_of(block: pyo.Block) -> Signature:
    rows = block.component_data_objects((pyo.Constraint, pyo.SOSConstraint), active=True)
    relations = [getattr(row, "expr", row) for row in rows]
    objectives = [
        (goal.expr, goal.sense) for goal in block.component_data_objects(pyo.Objective, active=True)
    ]
    columns = block.component_data_objects(pyo.Var)
    restrictions = (
        tuple(map(id, relations)),
        tuple((id(x), x.bounds, x.is_continuous(), x.fixed and (x.value,)) for x in columns),
        tuple(id(part) for part in block.component_objects(active=True) if part.ctype not in _HARMLESS),
    )
    goals = tuple((id(expression), sense) for expression, sense in objectives)
    return Signature(hash(restrictions), hash(goals), (relations, objectives))
