"""Exhaustive search, one step at a time and with no shortcuts."""

import heapq
import itertools
import math

from tests.support.twin import Plain

NOTHING = frozenset()


def _shortest(start, moves, is_final):
    tie = itertools.count()
    frontier, settled = [(0, next(tie), start)], set()
    while frontier:
        cost, _, state = heapq.heappop(frontier)
        if state not in settled:
            settled.add(state)
            if is_final(state):
                return cost
            for price, following in moves(state):
                if following not in settled:
                    heapq.heappush(frontier, (cost + price, next(tie), following))
    return math.inf


def optimum(graph, budget, *, reorder=False, paging=False, recompute=True):
    """The least cost of any valid schedule, or infinity."""
    plain = Plain(graph)

    def moves(state):
        done, resident, stored = state
        for op in plain.order:
            node = plain.nodes[op]
            allowed = node.recomputable and recompute if op in done else plain.may_start(op, done, reorder)
            useful = plain.reads[op] <= resident and not plain.makes[op] <= resident
            if allowed and useful and plain.ram_during(op, resident) <= budget:
                yield node.cost_cpu * (op in done), (done | {op}, resident | plain.makes[op], stored)
        for tensor in resident:
            yield 0, (done, resident - {tensor}, stored)
            if paging:
                yield plain.nodes[tensor].page_out_time, (done, resident, stored | {tensor})
        for tensor in stored - resident:
            if plain.fixed_ram + plain.size(resident | {tensor}) <= budget:
                yield plain.nodes[tensor].page_in_time, (done, resident | {tensor}, stored)

    def is_final(state):
        return len(state[0]) == len(plain.order) and plain.outputs <= state[1]

    return graph.base_cost + _shortest((NOTHING, NOTHING, NOTHING), moves, is_final)


def staged_optimum(graph, budget, *, paging=False):
    """The same over staged schedules: reruns go in order, each once a stage, and page-ins come last."""
    plain = Plain(graph)
    count = len(plain.order)

    def moves(state):
        stage, earliest, resident, stored = state
        for index in range(earliest, min(stage + 1, count)):
            op = plain.order[index]
            if plain.reads[op] <= resident and plain.ram_during(op, resident) <= budget:
                after = resident | plain.makes[op]
                if index == stage:
                    yield 0, (stage + 1, 0, after, stored)
                elif plain.nodes[op].recomputable:
                    yield plain.nodes[op].cost_cpu, (stage, index + 1, after, stored)
        for tensor in resident:
            yield 0, (stage, earliest, resident - {tensor}, stored)
            if paging:
                yield plain.nodes[tensor].page_out_time, (stage, earliest, resident, stored | {tensor})
        for tensor in stored - resident if earliest == 0 or stage == count else ():
            if plain.fixed_ram + plain.size(resident | {tensor}) <= budget:
                yield (
                    plain.nodes[tensor].page_in_time,
                    (stage, earliest and count, resident | {tensor}, stored),
                )

    def is_final(state):
        return state[0] == count and plain.outputs <= state[2]

    return graph.base_cost + _shortest((0, 0, NOTHING, NOTHING), moves, is_final)


def least_budget(graph, accepts):
    """The smallest budget that `accepts`, which must accept the base peak."""
    low, high = -1, graph.base_peak
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if accepts(middle) else (middle, high)
    return high
