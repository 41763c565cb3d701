"""Exhaustive search, one step at a time and with no shortcuts."""

import heapq
import itertools
import math

from tests.support.rules import PlainRules
from tests.support.twin import Plain

NOTHING = frozenset()
NO_RULES = PlainRules()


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


def optimum(graph, budget, *, reorder=False, paging=False, recompute=True, rules=NO_RULES):
    """The least cost of any valid schedule, or infinity."""
    plain = Plain(graph)

    def moves(state):
        done, resident, stored, left = state
        for op in plain.order:
            node, is_rerun = plain.nodes[op], op in done
            allowed = node.recomputable and recompute if is_rerun else plain.may_start(op, done, reorder)
            if allowed and plain.reads[op] <= resident and not plain.makes[op] <= resident:
                now_left = rules.spend(left, "compute", op) if is_rerun else left
                limit = rules.budget(budget, done, None if is_rerun else op)
                if now_left is not None and plain.ram_during(op, resident) <= limit:
                    yield (
                        node.cost_cpu * is_rerun,
                        (done | {op}, resident | plain.makes[op], stored, now_left),
                    )
        for price, *changed in _frees_and_page_outs(plain, rules, done, resident, stored, left, paging):
            yield price, (done, *changed)
        for tensor in stored - resident:
            if plain.fixed_ram + plain.size(resident | {tensor}) <= rules.budget(budget, done):
                yield plain.nodes[tensor].page_in_time, (done, resident | {tensor}, stored, left)

    def is_final(state):
        return len(state[0]) == len(plain.order) and plain.outputs <= state[1]

    return graph.base_cost + _shortest((NOTHING, NOTHING, NOTHING, rules.unspent()), moves, is_final)


def staged_optimum(graph, budget, *, paging=False, rules=NO_RULES):
    """The same over staged schedules: reruns go in order, each once a stage, and page-ins come last."""
    plain = Plain(graph)
    count = len(plain.order)

    def moves(state):
        stage, earliest, resident, stored, left = state
        done = plain.order[:stage]
        for index in range(earliest, min(stage + 1, count)):
            op = plain.order[index]
            limit = rules.budget(budget, done, op if index == stage else None)
            if plain.reads[op] <= resident and plain.ram_during(op, resident) <= limit:
                after, now_left = resident | plain.makes[op], rules.spend(left, "compute", op)
                if index == stage:
                    yield 0, (stage + 1, 0, after, stored, left)
                elif plain.nodes[op].recomputable and now_left is not None:
                    yield plain.nodes[op].cost_cpu, (stage, index + 1, after, stored, now_left)
        for price, *changed in _frees_and_page_outs(plain, rules, done, resident, stored, left, paging):
            yield price, (stage, earliest, *changed)
        for tensor in stored - resident if earliest == 0 or stage == count else ():
            if plain.fixed_ram + plain.size(resident | {tensor}) <= rules.budget(budget, done):
                following = (stage, earliest and count, resident | {tensor}, stored, left)
                yield plain.nodes[tensor].page_in_time, following

    def is_final(state):
        return state[0] == count and plain.outputs <= state[2]

    return graph.base_cost + _shortest((0, 0, NOTHING, NOTHING, rules.unspent()), moves, is_final)


def _frees_and_page_outs(plain, rules, done, resident, stored, left, paging):
    for tensor in resident:
        if rules.may_free(plain, tensor, done):
            yield 0, resident - {tensor}, stored, left
        if (
            paging
            and tensor not in stored
            and (now_left := rules.spend(left, "page_out", tensor)) is not None
        ):
            yield plain.nodes[tensor].page_out_time, resident, stored | {tensor}, now_left


def least_budget(graph, accepts):
    """The smallest budget that `accepts`, which must accept the base peak."""
    low, high = -1, graph.base_peak
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if accepts(middle) else (middle, high)
    return high
