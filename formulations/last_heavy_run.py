"""A model of one moment in any schedule that does not page: the last run of a heavy operation.

What is resident then must yield all the outputs, by operations that are not heavy. If that cannot fit beside
the run itself, no schedule does. S[i]: tensor i is resident then. R[v]: v runs later. L[v]: v is that run.
"""

import pyomo.core as pyo

from remat_opt._support.clock import check_time
from remat_opt.core.problem import Problem
from remat_opt.formulations.scale import scale_of


def last_heavy_run(problem: Problem, heavy: list[int]) -> pyo.ConcreteModel:
    """It has a solution if any schedule fits."""
    scale, maker, inputs = scale_of(problem), problem.producer, problem.inputs
    operations, m = range(problem.operation_count), pyo.ConcreteModel(name="last heavy run")
    # Once L is whole the rest is a minimum cut, which has whole solutions.
    m.L = pyo.Var(heavy, within=pyo.Binary)
    m.S = pyo.Var(range(len(maker)), within=pyo.UnitInterval)
    m.R = pyo.Var(operations, within=pyo.UnitInterval)
    m.one_is_last = pyo.Constraint(expr=pyo.quicksum(m.L.values()) == 1)
    m.rows = pyo.ConstraintList()
    for v in heavy:
        m.R[v].fix(0)
        for i in (*inputs[v], *problem.results[v]):
            m.rows.add(m.S[i] >= m.L[v])
    for v in operations:
        check_time()
        for i in () if m.R[v].fixed else inputs[v]:
            m.rows.add(m.R[v] <= m.S[i] + m.R[maker[i]])
    for i in inputs[-1]:
        m.rows.add(m.S[i] + m.R[maker[i]] >= 1)
    tensors = pyo.quicksum(size * m.S[i] for i, size in enumerate(scale.sizes))
    m.fits = pyo.Constraint(expr=tensors + sum(scale.workspaces[v] * m.L[v] for v in heavy) <= scale.capacity)
    m.nothing = pyo.Objective(expr=pyo.quicksum(m.L.values()))
    return m
