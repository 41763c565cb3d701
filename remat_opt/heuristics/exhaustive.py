"""Exhaustive search, which settles small graphs that a relaxation cannot."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem

# Bit sets of the operations run, the tensors resident and the tensors stored; and what is left of each cap.
State = tuple[int, int, int, tuple[float, ...]]


class Optimum(NamedTuple):
    """No schedule costs less than `bound`, which is infinite if none exists. `runs` reaches it."""

    bound: float
    runs: Ints | None


def search_exhaustively(
    problem: Problem, *, recompute: bool, paging: bool, cutoff: float, max_states: int
) -> Optimum:
    """Dijkstra's algorithm over states, up to a cost of `cutoff`.

    It ignores `max_slowdown` and the user's own constraints, which leaves its bound true.
    """
    moves = _Moves(problem, recompute, paging)
    start: State = (0, 0, 0, tuple(problem.limits.matrix.at_most.tolist()))
    reached: dict[State, tuple[float, State, int]] = {start: (problem.base_cost, start, -1)}
    frontier = [(float(problem.base_cost), 0, start)]
    while frontier:
        cost, _, state = heapq.heappop(frontier)
        if cost > reached[state][0]:
            continue
        if cost >= cutoff or len(reached) > max_states:
            return Optimum(min(cost, cutoff), None)
        if moves.is_final(state):
            runs = []
            while state != start:
                _, state, run = reached[state]
                runs.append(run)
            return Optimum(cost, np.array(runs[::-1], np.int64))
        check_time()
        for run, price, following in moves.leaving(state):
            if following not in reached or cost + price < reached[following][0]:
                reached[following] = (cost + price, state, run)
                heapq.heappush(frontier, (cost + price, -following[0].bit_count(), following))
    return Optimum(math.inf, None)


def _bits(members: Iterator[int] | range | tuple[int, ...]) -> int:
    return sum(1 << member for member in members)


def _members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class _Moves:
    """Tensors are freed only to make room, and a page-out is paid for with the first page-in."""

    def __init__(self, problem: Problem, recompute: bool, paging: bool) -> None:
        self.problem, self.paging = problem, paging
        self.count = problem.operation_count
        self.reads = [_bits(tensors) for tensors in problem.inputs]
        self.makes = [_bits(tensors) for tensors in problem.results]
        self.may_rerun = (problem.limits.may_rerun & recompute).tolist()
        self.run_once = _bits(iter(np.flatnonzero(~problem.arrays.recomputable).tolist()))
        self.compute, self.page_out, self.page_in = (prices.tolist() for prices in problem.prices)
        self._useful: dict[int, int] = {}

    def is_final(self, state: State) -> bool:
        return state[0].bit_count() == self.count and not self.reads[self.count] & ~state[1]

    def leaving(self, state: State) -> Iterator[tuple[int, float, State]]:
        done, resident, stored, left = state
        held = resident & self._held(done)
        for operation in self._first_runs(done):
            if not self.reads[operation] & ~resident:
                after, room = done | 1 << operation, self._capacity(done, operation)
                for kept in self._after_running(resident, operation, held, room):
                    yield operation, 0.0, (after, kept & self.useful(after), stored, left)
        useful, room = self.useful(done), self._capacity(done, None)
        missing = [t for t in _members(useful & ~resident) if done >> self.problem.producer[t] & 1]
        for operation in sorted({self.problem.producer[tensor] for tensor in missing}):
            may_run = self.may_rerun[operation] and not self.reads[operation] & ~resident
            if may_run and (now_left := self._spending(left, operation)) is not None:
                for kept in self._after_running(resident, operation, held, room):
                    yield operation, self.compute[operation], (done, kept & useful, stored, now_left)
        for tensor in missing if self.paging else ():
            run, now_stored = self.problem.indexed.page_in(tensor), stored | 1 << tensor
            now_left = left if now_stored == stored else self._spending(left, run)
            storage = self.problem.storage_capacity
            if now_left is not None and (storage is None or self._bytes(now_stored) <= storage):
                price = self.page_in[tensor] + (self.page_out[tensor] if now_stored != stored else 0.0)
                for kept in self._fitting(resident | 1 << tensor, held | 1 << tensor, room):
                    yield run, price, (done, kept, now_stored, now_left)

    def _held(self, done: int) -> int:
        """The tensors that a constraint keeps, and that an operation or the end has yet to read."""
        if not self.problem.limits.kept:
            return 0
        to_come = {i for v, reads in enumerate(self.problem.inputs) if not done >> v & 1 for i in reads}
        return _bits(iter(self.problem.limits.kept & to_come))

    def _capacity(self, done: int, first_run: int | None) -> int:
        room = self.problem.capacity
        for capacity, first, last in self.problem.limits.phases:
            if first_run in (first, last) or (done >> first ^ done >> last) & 1:
                room = min(room, capacity)
        return room

    def _spending(self, left: tuple[float, ...], run: int) -> tuple[float, ...] | None:
        """What is left of the caps after a run, or None if it breaks one."""
        if not left:
            return left
        matrix, now_left = self.problem.limits.matrix, list(left)
        for entry in range(matrix.start[run], matrix.start[run + 1]):
            now_left[matrix.cap[entry]] -= float(matrix.weight[entry])
        return tuple(now_left) if min(now_left) >= 0 else None

    def useful(self, done: int) -> int:
        """The tensors that something still to come can need."""
        if done not in self._useful:
            useful = self.reads[self.count]
            for operation in reversed(range(self.count)):
                if not done >> operation & 1 or (
                    self.may_rerun[operation] and self.makes[operation] & useful
                ):
                    useful |= self.reads[operation]
            self._useful[done] = useful
        return self._useful[done]

    def _first_runs(self, done: int) -> list[int]:
        waiting = list(_members(~done & (1 << self.count) - 1))
        if not self.problem.rules.reorder:
            return waiting[:1]
        return [operation for operation in waiting if not self._overtakes(operation, done)]

    def _overtakes(self, operation: int, done: int) -> bool:
        return bool(self.run_once >> operation & 1 and self.run_once & ~done & (1 << operation) - 1)

    def _after_running(self, resident: int, operation: int, held: int, room: int) -> list[int]:
        needed = self.reads[operation] | self.makes[operation] | held
        second_copies = self._bytes(held & self.makes[operation])
        return self._fitting(
            resident | needed, needed, room - self.problem.workspace[operation] - second_copies
        )

    def _fitting(self, tensors: int, needed: int, room: int) -> list[int]:
        """Each way to drop just enough of `tensors`, none of them `needed`."""
        size = self.problem.size
        excess = self._bytes(tensors) - room
        if excess <= 0:
            return [tensors]
        droppable = sorted(_members(tensors & ~needed), key=lambda tensor: -size[tensor])
        choices, pending = [], [(tensors, excess, 0, self._bytes(tensors & ~needed))]
        while pending:
            check_time()
            kept, excess, index, available = pending.pop()
            if excess <= 0:
                choices.append(kept)
            elif available >= excess:
                tensor = droppable[index]
                pending.append((kept, excess, index + 1, available - size[tensor]))
                pending.append(
                    (kept ^ 1 << tensor, excess - size[tensor], index + 1, available - size[tensor])
                )
        return choices

    def _bytes(self, tensors: int) -> int:
        return sum(self.problem.size[tensor] for tensor in _members(tensors))
