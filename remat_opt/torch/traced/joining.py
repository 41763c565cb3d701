"""The graphs of several calls as the graph of one step, and its plan as a plan for each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from remat_opt.analysis.simulate import simulate
from remat_opt.core.graph import Graph, Node
from remat_opt.core.result import Result
from remat_opt.core.schedule import Schedule, Step
from remat_opt.frontends.planner import carried_over
from remat_opt.torch.traced.lowering import END, TURN

_STOP = "<forward ends>"


class Part(NamedTuple):
    """One call. The forward passes run in their order, and the backward passes in the opposite one."""

    graph: Graph
    takers: dict[str, int]  # for a gradient that is no parameter's, the earlier call that takes it


def join(parts: Sequence[Part], fixed_ram: int) -> Graph:
    forward: list[Node] = []
    backward: list[Node] = []
    edges = []
    for index, (graph, takers) in enumerate(parts):
        # An arriving gradient goes with its call's backward pass, and one that is passed on with the taker's.
        lasts = {x.id: index for x in graph.nodes if x.produced_by == TURN} | takers
        nodes = [_renamed(index, replace(x, output=x.output and x.id not in lasts)) for x in graph.nodes]
        turn = graph.tensor_index(TURN)
        forward += [*nodes[:turn], Node(_name(index, _STOP), 0, 0, recomputable=False)]
        backward[:0] = nodes[turn:]
        edges += [(_name(index, u), _name(index, _STOP if v == TURN else v)) for u, v in graph.edges]
        edges += [(_name(index, tensor), _name(last, END)) for tensor, last in lasts.items()]
    nodes, name = forward + backward, f"{len(parts)} graphs"
    return Graph(nodes, dict.fromkeys(edges), name=name, fixed_ram=fixed_ram, seconds_per_cost=1.0)


def divide(plan: Result, parts: Sequence[Part], fixed_ram: int) -> list[Result]:
    """A plan for each call, whose budget is what the others leave it. Empty if one does not fit there.

    A call can act only in its own passes, so what it does in between waits for its backward pass.
    """
    forwards, backwards = [list[Step]() for _ in parts], [[Step("compute", TURN)] for _ in parts]
    returned = [{u for u, v in part.graph.edges if v == TURN} for part in parts]
    stopped, resumed = set(), set()
    for action, node in plan.schedule or ():
        number, _, name = str(node).partition(":")
        index = int(number)
        if index in stopped and action not in ("free", "page_out"):
            resumed.add(index)
        is_handed_over = action == "free" and name != _STOP and parts[index].graph.node(name).output
        if name == _STOP:
            stopped.add(index)
        elif (action, name) != ("compute", TURN) and not is_handed_over:
            waits = index in resumed or (index in stopped and name in returned[index])
            (backwards if waits else forwards)[index].append(Step(action, name))
    plans, before = [], fixed_ram
    for index, (graph, _) in enumerate(parts):
        own = replace(plan, schedule=Schedule([*forwards[index], *backwards[index]]), fingerprint=None)
        after = sum(left_behind(part, index) for part in parts[index + 1 :])
        plans.append(carried_over(own, graph, (plan.budget or 0) - before - after + graph.fixed_ram))
        resident = simulate(graph, own).resident_at(len(forwards[index]) - 1) if forwards[index] else ()
        before += sum(graph.node(name).cost_ram for name in resident)
    return [] if None in plans else list(filter(None, plans))


def left_behind(part: Part, now: int) -> int:
    """A finished call's bytes while call `now` runs: its results, and the gradients not yet taken."""
    outputs = (x for x in part.graph.nodes if x.output and x.produced_by != TURN)
    return sum(x.cost_ram for x in outputs if part.takers.get(str(x.id), -1) < now)


def _renamed(index: int, x: Node) -> Node:
    return replace(x, id=_name(index, x.id), produced_by=x.produced_by and _name(index, x.produced_by))


def _name(index: int, node: object) -> str:
    return f"{index}:{node}"
