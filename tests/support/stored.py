"""The rules of stored tensors again, in plain Python, and exhaustive search under them."""

import dataclasses
import math
import random
from itertools import chain, combinations
from typing import NamedTuple

import remat_opt as ro
from tests.support.channels import Queues, take_step
from tests.support.graphs import random_graph
from tests.support.oracle import NOTHING, _shortest
from tests.support.twin import Plain


class State(NamedTuple):
    start: frozenset  # the stored tensors that were resident when the step began
    resident: frozenset
    done: frozenset = NOTHING
    written: frozenset = NOTHING
    owed: frozenset = NOTHING  # last versions that the next step will look for on storage


class Rules(Plain):
    def __init__(self, graph):
        super().__init__(graph)
        self.stored = frozenset(x.id for x in graph.nodes if x.stored)
        self.order = [op for op in self.order if op not in self.stored]
        self.next = {x.updates: x.id for x in graph.nodes if x.updates is not None}
        self.overwrites = {
            op: frozenset(old for old, new in self.next.items() if new in self.makes[op]) for op in self.order
        }

    def last(self, tensor):
        return self.last(self.next[tensor]) if tensor in self.next else tensor

    def take(self, state, action, name):
        """The state after a step and the RAM during it, or None if it is impossible."""
        _, resident, done, written, owed = state
        if action == "compute":
            if name not in self.order or not self.reads[name] <= resident or self.makes[name] <= resident:
                return None
            if not (self.nodes[name].recomputable if name in done else self.may_start(name, done, False)):
                return None
            after = state._replace(
                resident=resident - self.overwrites[name] | self.makes[name], done=done | {name}
            )
            return after, self.ram_during(name, resident - self.overwrites[name])
        if action == "page_in":
            is_gone = any(name in self.overwrites[op] for op in done)
            if is_gone or name in resident or name not in written | self.stored:
                return None
            owes = {self.last(name)} if name in self.stored and name in self.next else NOTHING
            after = state._replace(resident=resident | {name}, owed=owed | owes)
        elif name not in resident or (action == "page_out" and name in self.stored):
            return None
        elif action == "free":
            after = state._replace(resident=resident - {name})
        else:
            after = state._replace(written=written | {name})
        return after, self.fixed_ram + self.size(after.resident)

    def is_final(self, state):
        must_be_resident = self.outputs.union(map(self.last, state.start))
        is_whole = len(state.done) == len(self.order)
        return is_whole and must_be_resident <= state.resident and state.owed <= state.written

    def wait(self, queues, action, name):
        """How long a step holds the clock, and the queues after it."""
        early = queues.wait_for(["page_out"], self.overwrites[name]) if action == "compute" else 0
        seconds, queues = take_step(self, queues.later(early), action, name)
        return early + seconds, queues


def follow(graph, plan):
    """The time and the peak of a plan, which must keep every rule."""
    rules, start = Rules(graph), frozenset(plan.resident)
    state, queues, time, peak = State(start, start), Queues((0,) * (plan.channels or 0)), 0, 0
    for action, name in plan.schedule:
        state, ram = rules.take(state, action, name)
        seconds, queues = rules.wait(queues, action, name)
        time, peak = time + seconds, max(peak, ram)
    assert rules.is_final(state)
    return time + max(queues.busy, default=0), peak


def optimum(graph, budget, *, paging=True, channels=None, staged=False, pinned=NOTHING):
    """The least time of any valid step that can be repeated, or infinity. `pinned` are never freed."""
    rules = Rules(graph)
    rank, count = {op: index for index, op in enumerate(rules.order)}, len(rules.order)

    def steps(state, earliest):
        """A stage reruns in order, and pages in before that. The closing one may page in last too."""
        for op in rules.order:
            if op not in state.done or rank[op] >= earliest:
                yield "compute", op, rank[op] + 1 if staged and op in state.done else 0
        yield from (("free", tensor, earliest) for tensor in state.resident - pinned)
        if paging:
            yield from (("page_out", tensor, earliest) for tensor in state.resident - state.written)
        if paging and (earliest == 0 or len(state.done) == count):
            yield from (("page_in", tensor, earliest and count) for tensor in state.written | rules.stored)

    def moves(position):
        if position == "begin":
            for start in map(frozenset, _subsets(rules.stored)):
                if rules.fixed_ram + rules.size(start) <= budget and pinned & rules.stored <= start:
                    yield 0, (State(start, start), 0, Queues((0,) * (channels or 0)))
            return
        state, earliest, queues = position
        if rules.is_final(state):
            yield max(queues.busy, default=0), "end"
        for action, name, next_rerun in steps(state, earliest):
            if (taken := rules.take(state, action, name)) and taken[1] <= budget:
                seconds, later = rules.wait(queues, action, name)
                is_first = action == "compute" and name not in state.done
                yield seconds - rules.nodes[name].cost_cpu * is_first, (taken[0], next_rerun, later)

    return graph.base_cost + _shortest("begin", moves, lambda position: position == "end")


def _subsets(items):
    return chain.from_iterable(combinations(sorted(items), size) for size in range(len(items) + 1))


def training_step():
    """A weight, a layer, the weight's gradient and its update."""
    times = {"page_in_time": 4, "page_out_time": 5}
    nodes = [
        ro.Node("w", 0, 10, stored=True, page_in_time=4),
        ro.Node("y", 1, 2, **times),
        ro.Node("grad", 1, 8, **times),
        ro.Node("new", 1, 10, updates="w", **times),
    ]
    return ro.Graph(nodes, [("w", "y"), ("y", "grad"), ("grad", "new")])


def stored_case(seed, operations=(3, 5), most_stored=3, most_tensors=9):
    """Frozen tensors and ones updated once or twice, anywhere in the order, and a budget below the peak."""
    rng = random.Random(seed)

    def priced(node, size):
        times = {"page_in_time": rng.randint(1, 4), "page_out_time": rng.randint(1, 4)}
        return dataclasses.replace(node, cost_ram=size, **times)

    shape = random_graph(rng.random(), operations)
    nodes = [
        dataclasses.replace(
            priced(x, rng.randint(1, 4)),
            cost_cpu=0 if x.produced_by else rng.randint(0, 4),
            workspace=rng.randint(1, 3) if x.workspace else 0,
        )
        for x in shape.nodes
    ]
    edges = list(shape.edges)
    for number in range(rng.randint(1, most_stored)):
        version, size = f"w{number}", rng.randint(1, 4)
        nodes.append(priced(ro.Node(version, 0, 0, stored=True), size))
        for op in sorted(rng.sample(shape.order, rng.randint(1, 3)), key=shape.order.index):
            edges.append((version, op))
            if rng.random() < 0.3:
                nodes.append(priced(ro.Node(f"{version}'", 0, 0, produced_by=op, updates=version), size))
                version += "'"
    graph = ro.Graph(nodes, edges, fixed_ram=rng.choice([0, 5]))
    if len(graph) > most_tensors:  # the search would take too long
        return stored_case(rng.random(), operations, most_stored, most_tensors)
    rules = Rules(graph)
    floor = max(rules.ram_during(op, rules.reads[op] - rules.overwrites[op]) for op in rules.order)
    return graph, rng.randint(floor - (rng.random() < 0.1), max(floor, graph.base_peak - 1))


def assert_true(graph, result, truth):
    """Nothing in the result contradicts `truth`, the optimum of its class. Returns whether it is reached."""
    assert result.lower_bound is None or result.lower_bound <= truth + 1e-9
    if result.schedule is None:
        assert result.status == "no_solution" or truth == math.inf
        return truth == math.inf
    assert follow(graph, result) == (result.cost, result.peak_ram)
    assert result.peak_ram <= result.budget
    assert result.status == "feasible" or result.cost <= truth
    return result.cost <= truth
