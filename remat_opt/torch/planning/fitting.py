"""Turning any schedule into one that the tape can follow, on its own graph or on a similar one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from remat_opt.core.bound import is_proven
from remat_opt.core.graph import Graph
from remat_opt.core.problem import Problem, Rules
from remat_opt.core.result import PLAN_FIELDS, Result
from remat_opt.core.schedule import Schedule, Step
from remat_opt.encodings.runs import schedule_from_runs
from remat_opt.simulator import Replay, replay
from remat_opt.torch.planning.lowering import TURN, UNPACKS

Reruns = Mapping[str, list[Step]]  # the reruns and page-ins before each point, by its id


def reruns_in(schedule: Schedule, *, postpone: bool = True) -> Reruns:
    """The model's code runs the forward pass, so a rerun there is postponed until its end, or left out."""
    found: dict[str, list[Step]] = {}
    seen: set[object] = set()
    pending: list[Step] = []
    for step in schedule:
        if step.action == "compute" and step.node not in seen:
            if pending and TURN in seen:
                found[str(step.node)], pending = pending, []
            seen.add(step.node)
        elif step.action in ("compute", "page_in") and (postpone or TURN in seen):
            pending.append(step)
    return found


def at_stops(graph: Graph, reruns: Reruns) -> Reruns:
    """A step can act only when a node unpacks something, so what is due earlier waits for that."""
    moved: dict[str, list[Step]] = {}
    waiting: list[Step] = []
    for node in graph.operations:
        waiting += reruns.get(str(node.id), ())
        if waiting and node.extra.get(UNPACKS):
            moved[str(node.id)], waiting = waiting, []
    return moved


def follow(graph: Graph, budget: int, rules: Rules, reruns: Reruns) -> Replay:
    """Replay the reruns that this graph has, and allows. On channels, the transfers are timed anew for it."""
    problem, turn = Problem(graph, budget, rules), graph.operation_index(TURN)
    positions, producer = problem.indexed.position, problem.producer
    allowed = problem.arrays.recomputable.tolist()
    runs, reruns = list(range(turn + 1)), at_stops(graph, reruns)
    for operation, name in enumerate(graph.order[turn + 1 :], turn + 1):
        for action, node in reruns.get(str(name), ()):
            tensor = positions.get(node)
            if tensor is not None and producer[tensor] < turn:  # gradients belong to autograd
                if action == "page_in":
                    # What the caller holds has no size here, and may change while it is written.
                    runs += [problem.indexed.page_in(tensor)] * (problem.size[tensor] > 0)
                elif allowed[producer[tensor]]:
                    runs.append(producer[tensor])
        runs.append(operation)
    return replay(problem, schedule_from_runs(problem, np.array(runs, np.int64)))


def followable(graph: Graph, plan: Result, budget: int) -> Replay:
    """The better of the two ways to read a plan for this graph."""
    assert plan.schedule is not None
    ways = [reruns_in(plan.schedule, postpone=postpone) for postpone in (False, True)]
    replays = [follow(graph, budget, plan._rules, reruns) for reruns in ways[: 1 + (ways[0] != ways[1])]]
    return min(replays, key=lambda judged: judged._rank)


def result_of(judged: Replay, source: Result, *, keeps_bound: bool) -> Result:
    """`source` with another schedule. A bound holds only for the graph and budget that it was proven for."""
    problem = judged._problem
    bound = source.lower_bound if keeps_bound else problem.base_cost
    is_as_good = keeps_bound and source.status == "optimal" and judged.cost <= (source.cost or 0) * (1 + 1e-9)
    borrowed: dict[str, Any] = {"found_by": "a similar step's plan", "message": "", "stats": {}, "seconds": 0}
    return replace(
        source,
        status="optimal" if is_as_good or is_proven(judged.cost, bound) else "feasible",
        budget=problem.budget,
        lower_bound=bound,
        base_cost=problem.base_cost,
        graph_name=problem.graph.name,
        fingerprint=problem.graph.fingerprint,
        **{name: getattr(judged, name) for name in PLAN_FIELDS},
        **({} if keeps_bound else borrowed),
    )
