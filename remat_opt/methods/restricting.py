"""A full model with most reruns forbidden, for rows that the borrowed plan breaks.

A solver gets nowhere with the whole model of a real graph. So at first it may only move the reruns of good
plans. Those for smaller budgets are among them, since a row that moves a rerun needs room for it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from pyomo.core.expr import identify_variables

from remat_opt.core.graph import Bools
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.core.tuning import FIRST_RESTRICTED_WINDOW, MOST_FREE_RERUNS, RESTRICTED_SQUEEZE
from remat_opt.encodings.stages import stages_of
from remat_opt.formulations.base import Round
from remat_opt.formulations.staged import StagedModel, layout
from remat_opt.formulations.staged.own_rows import OwnRows
from remat_opt.heuristics.greedy import evict_greedily
from remat_opt.methods.rounds import Rounds

_ROUND = Round(proves=False, time_share=0.5)


def solve_restricted(rounds: Rounds, own: OwnRows, borrowed: Schedule | None) -> None:
    problem, incumbent = rounds.problem, rounds.session.incumbent
    if problem.operation_count <= layout.MAX_WRITTEN_AT_ONCE:
        return
    plans, named = [borrowed], None
    for level in range(problem.operation_count.bit_length()):
        if rounds.is_over or not (m := StagedModel.of(rounds.model.block)).frontier:
            return
        budget = problem.graph.fixed_ram + int(problem.capacity * RESTRICTED_SQUEEZE ** (level + 1))
        plans.append(evict_greedily(replace(problem, budget=budget)))
        plans.append(incumbent.best.schedule if incumbent.best else None)
        named = named or {id(x) for row in own.rows for x in identify_variables(row.body)}
        free = _nearby_reruns(problem, filter(None, plans), level)
        reruns = [(at, x) for at, x in m.R.items() if not x.fixed]
        barred = [x for at, x in reruns if not (free[at] or x.lb)]
        if len(barred) <= (1 - MOST_FREE_RERUNS) * len(reruns):
            return
        barred += _made_useless(m, free, named)
        try:
            for x in barred:
                x.fix(0)
            rounds.run_round(_ROUND)
        finally:
            for x in barred:
                x.unfix()


def _made_useless(m: StagedModel, free: Bools, named: set[int]) -> list[Any]:
    """The variables that keep what no allowed run reads. A solver takes long to see that they are zero."""
    needed_until = m.problem.arrays.last_read.copy()
    for t, k in (at for at, x in m.R.items() if free[at] or x.lb or (x.fixed and x.value)):
        needed_until[[*m.inputs[k]]] = needed_until[[*m.inputs[k]]].clip(t)
    for (t, i), x in m.S.items():
        if id(x) in named or x.lb or x.fixed or m.problem.indexed.home[i] >= 0:
            needed_until[i] = max(needed_until[i], t)
    return [x for (t, i), x in m.S.items() if t > needed_until[i]]


def _nearby_reruns(problem: Problem, plans: Iterable[Schedule], level: int) -> Bools:
    """By stage and operation. Each level doubles the window, and takes in more ancestors of every run."""
    count = problem.operation_count
    runs, first_runs = np.zeros((count + 1, count), np.bool_), np.eye(count + 1, count, dtype=np.bool_)
    for plan in plans:
        for t, stage in enumerate(stages_of(problem, plan)[: count + 1]):
            runs[t, list(stage.runs)] = True
    for _ in range(2**level // 2):
        for k in range(count):  # upwards, so that each pass goes one step back
            for i in problem.inputs[k]:
                runs[:, problem.producer[i]] |= runs[:, k]
    runs &= ~first_runs
    for _ in range(FIRST_RESTRICTED_WINDOW * 2**level):
        runs[:-1] |= runs[1:].copy()  # an earlier rerun can do the work of a later one
    return runs
