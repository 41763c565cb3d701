"""The rules of channels again, in plain Python, and exhaustive search under them."""

import dataclasses
import math
import random
from typing import NamedTuple

import remat_opt as ro
from tests.support.graphs import random_graph
from tests.support.oracle import NOTHING, _shortest
from tests.support.twin import Plain


class Queues(NamedTuple):
    """Counted from now: until when each channel is busy, and when each transfer under way ends."""

    busy: tuple
    under_way: frozenset = NOTHING  # of (action, tensor, end)

    def wait_for(self, actions, tensors):
        return max((end for a, t, end in self.under_way if a in actions and t in tensors), default=0)

    def later(self, seconds):
        return Queues(
            tuple(max(0, end - seconds) for end in self.busy),
            frozenset((a, t, end - seconds) for a, t, end in self.under_way if end > seconds),
        )


def take_step(plain, queues, action, name):
    """How long the step holds the clock, and the queues after it."""
    node = plain.nodes[name]
    if action == "compute":
        seconds = queues.wait_for(["page_in"], plain.reads[name]) + node.cost_cpu
    elif action == "free":
        seconds = queues.wait_for(["page_in", "page_out"], [name])
    elif not queues.busy:  # with no channel, a transfer blocks
        seconds = getattr(node, f"{action}_time")
    else:
        channel = len(queues.busy) - 1 if action == "page_in" else 0
        start = max(queues.busy[channel], queues.wait_for(["page_in", "page_out"], [name]))
        end = start + getattr(node, f"{action}_time")
        busy = (*queues.busy[:channel], end, *queues.busy[channel + 1 :])
        return 0, Queues(busy, queues.under_way | {(action, name, end)}).later(0)
    return seconds, queues.later(seconds)


def time_of(graph, steps, channels):
    plain, queues, total = Plain(graph), Queues((0,) * channels), 0
    for action, name in steps:
        seconds, queues = take_step(plain, queues, action, name)
        total += seconds
    return total + max(queues.busy, default=0)


def optimum(graph, budget, channels, *, reorder=False, staged=False, deadline=None):
    """The least time of any valid schedule, or with a deadline the least energy; or infinity."""
    plain = Plain(graph)

    def steps(done, resident, stored, earliest):
        for index, op in enumerate(plain.order):
            if op in done:
                allowed = plain.nodes[op].recomputable and index >= earliest
            else:
                allowed = plain.may_start(op, done, reorder)
            allowed &= plain.reads[op] <= resident and not plain.makes[op] <= resident
            if allowed and plain.ram_during(op, resident) <= budget:
                next_rerun = index + 1 if staged and op in done else 0
                yield "compute", op, (done | {op}, resident | plain.makes[op], stored, next_rerun)
        for tensor in resident:
            yield "free", tensor, (done, resident - {tensor}, stored, earliest)
        for tensor in resident - stored:
            yield "page_out", tensor, (done, resident, stored | {tensor}, earliest)
        for tensor in stored - resident if earliest == 0 or len(done) == len(plain.order) else ():
            if plain.fixed_ram + plain.size(resident | {tensor}) <= budget:
                yield "page_in", tensor, (done, resident | {tensor}, stored, earliest and len(done))

    def moves(state):
        machine, queues, spare = state
        options = [(a, name, after, *take_step(plain, queues, a, name)) for a, name, after in steps(*machine)]
        if len(machine[0]) == len(plain.order) and plain.outputs <= machine[1]:
            options.append(("end", None, None, max(queues.busy, default=0), None))
        for action, name, after, seconds, later in options:
            is_first = action == "compute" and name not in machine[0]
            delay = seconds - plain.nodes[name].cost_cpu if is_first else seconds
            if deadline is None:
                yield delay, (after, later, spare)
            elif delay <= spare:
                attribute = "cost_energy" if action == "compute" else f"{action}_energy"
                energy = 0 if is_first else getattr(plain.nodes.get(name), attribute, 0)
                yield energy, (after, later, spare - delay)

    start = (NOTHING, NOTHING, NOTHING, 0), Queues((0,) * channels), (deadline or 0) - graph.base_cost
    base = graph.base_cost if deadline is None else sum(op.cost_energy for op in graph.operations)
    return base + _shortest(start, moves, lambda state: state[0] is None)


def small_case(seed, operations=(4, 5)):
    """Small whole times keep the search's states few. The budget is too low to keep everything."""
    rng = random.Random(seed)
    while True:
        shape = random_graph(rng.random(), operations)
        nodes = [
            dataclasses.replace(
                node,
                cost_cpu=0 if node.produced_by else rng.randint(0, 4),
                cost_energy=0 if node.produced_by else rng.randint(1, 9),
                cost_ram=rng.randint(1, 4),
                workspace=rng.randint(1, 3) if node.workspace else 0,
                **{
                    f"page_{way}_{unit}": rng.randint(1, 4)
                    for way in ("in", "out")
                    for unit in ("time", "energy")
                },
            )
            for node in shape.nodes
        ]
        graph = ro.Graph(nodes, shape.edges)
        plain = Plain(graph)
        floor = max(plain.size(plain.outputs), *(plain.ram_during(op, plain.reads[op]) for op in plain.order))
        if floor < graph.base_peak and graph.base_cost and len(graph) <= operations[1]:
            return graph, rng.randrange(floor, graph.base_peak)


def assert_claims_hold(graph, result, truth):
    """Nothing in the result contradicts `truth`, the optimum of its class. Returns whether it is reached."""
    assert result.lower_bound is None or result.lower_bound <= truth + 1e-9
    if result.schedule is None:
        assert result.status == "no_solution" or truth == math.inf
        return truth == math.inf
    assert sum(result.timing) == time_of(graph, result.schedule, result.channels)
    assert result.status == "feasible" or result.cost <= truth
    return result.cost <= truth
