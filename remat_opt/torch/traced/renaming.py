"""Reading a saved plan for a trace of the same operations whose nodes are numbered otherwise."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.core.schedule import Schedule, Step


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
    tangents = sorted({str(x) for _, x in plan.schedule if str(x).partition(".")[0] not in names}, key=_parts)
    own_tangents = sorted(
        (str(x.id) for x in graph.nodes if str(x.id).partition(".")[0] not in ours.values()), key=_parts
    )
    names |= dict(zip(tangents, own_tangents, strict=False))
    parts = ((action, *str(node).partition(".")) for action, node in plan.schedule)
    steps = [Step(action, names.get(name, name) + dot + part) for action, name, dot, part in parts]
    return replace(
        plan,
        schedule=Schedule(steps),
        fingerprint=None,
        status="feasible",
        lower_bound=None,
        bound_class=None,
        covers=None,
    )


def _parts(name: str) -> tuple[str, int]:
    kind, number = re.fullmatch(r"(.*?)(?:_(\d+))?", name).groups()  # type: ignore[union-attr]
    return kind, int(number or 0)


def _ranked(names: Iterable[str]) -> dict[tuple[str, int], str]:
    counts: Counter[str] = Counter()
    found = {}
    for name in sorted(set(names), key=_parts):
        kind = _parts(name)[0]
        found[kind, counts[kind]] = name
        counts[kind] += 1
    return found
