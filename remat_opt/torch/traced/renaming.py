"""Reading a saved plan for a trace of the same operations whose nodes are numbered otherwise."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.core.schedule import Schedule, Step
from remat_opt.frontends.planner import carried_over
from remat_opt.torch.traced.lowering import TURN


def for_graph(plan: Result, graph: Graph) -> Result:
    """A tracer also numbers the nodes that it later removes, and workspaces differ between machines.

    So operations are matched by their kind and their rank within it. The simulator then judges the plan.
    """
    if plan.schedule is None or plan.fingerprint == graph.fingerprint:
        return plan
    theirs = _ranked(str(node) for action, node in plan.schedule if action == "compute")
    ours = _ranked(str(node.id) for node in graph.operations)
    if theirs.keys() != ours.keys():
        return plan
    names = {name: ours[key] for key, name in theirs.items()}
    # What is left are the gradients that arrive.
    left = {str(x) for _, x in plan.schedule if str(x).partition(".")[0] not in names}
    own = [str(x.id) for x in graph.nodes if x.produced_by == TURN]
    names |= dict(zip(sorted(left, key=_parts), own, strict=False))
    parts = ((action, *str(node).partition(".")) for action, node in plan.schedule)
    steps = [Step(action, names.get(name, name) + dot + part) for action, name, dot, part in parts]
    renamed = carried_over(replace(plan, schedule=Schedule(steps)), graph, None)
    return plan if renamed is None else replace(renamed, budget=plan.budget)


def _parts(name: str) -> tuple[str, int]:
    kind, number = re.fullmatch(r"(.*?)(?:_(\d+))?", name).groups()  # type: ignore[union-attr]
    return kind, int(number or 0)


def _ranked(names: Iterable[str]) -> dict[tuple[str, int], str]:
    kinds = groupby(sorted(set(names), key=_parts), lambda name: _parts(name)[0])
    return {(kind, rank): name for kind, group in kinds for rank, name in enumerate(group)}
