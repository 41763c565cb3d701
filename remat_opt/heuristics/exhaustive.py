"""Exhaustive search, which settles small graphs that a relaxation cannot."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem
from remat_opt.heuristics.labels import Label, State, cheapest_path


class Optimum(NamedTuple):
    """No schedule costs less than `bound`, which is infinite if none exists. `runs` reaches it."""

    bound: float
    runs: Ints | None


def search_exhaustively(
    problem: Problem, *, recompute: bool, paging: bool, cutoff: float, max_states: int
) -> Optimum:
    """The cheapest sequence of runs, up to a cost of `cutoff`.

    It ignores the user's own constraints and the stalls on channels, which leaves its bound true.
    """
    bound, runs = cheapest_path(Moves(problem, recompute, paging), cutoff, max_states)
    return Optimum(bound, None if runs is None else np.array(runs, np.int64))


def _bits(numbers: Iterator[int] | range | tuple[int, ...]) -> int:
    return sum(1 << number for number in numbers)


def members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class Moves:
    """Tensors are freed only to make room, and a page-out is paid for with the first page-in.

    Beyond a bit for each tensor, a state's `stored` has one for each last version that must end resident.
    """

    def __init__(self, problem: Problem, recompute: bool, paging: bool) -> None:
        self.problem, self.paging = problem, paging
        self.count = problem.operation_count
        self.reads = [_bits(tensors) for tensors in problem.inputs]
        self.makes = [_bits(tensors) for tensors in problem.results]
        self.may_rerun = (problem.limits.may_rerun & recompute).tolist()
        self.run_once = _bits(iter(np.flatnonzero(~problem.arrays.recomputable).tolist()))
        self.compute, self.page_out, self.page_in = (prices.tolist() for prices in problem.prices)
        self._rerun_time, self._write_time, self._read_time = (times.tolist() for times in problem.times)
        self._useful: dict[int, int] = {}
        self._tensors, self._last_versions = len(problem.graph), _bits(iter(problem.indexed.last_version))

    @property
    def start(self) -> Label:
        """Under a separate deadline a label has one clock: the base time, plus all that has been added."""
        problem = self.problem
        clocks = (problem.graph.base_cost,) if problem.has_separate_deadline else ()
        return Label(
            float(problem.base_cost), clocks, (0, 0, 0, tuple(problem.limits.matrix.at_most.tolist()))
        )

    def is_final(self, state: State) -> bool:
        done, resident, stored, _ = state
        return (
            done.bit_count() == self.count
            and not (self.reads[self.count] | stored >> self._tensors) & ~resident
        )

    def leaving(self, label: Label) -> Iterator[Label]:
        for run, price, time, following in self._runs(label.state):
            clocks = label.clocks and (label.clocks[0] + time,)
            if not clocks or clocks[0] <= self.problem.time_cap:
                yield Label(label.cost + price, clocks, following, run, label)

    def _runs(self, state: State) -> Iterator[tuple[int, float, float, State]]:
        """Each with what it adds to the base cost and to the base time, and the state that follows."""
        done, resident, stored, left = state
        if done.bit_count() < self.problem.indexed.stored_count:
            yield from self._starts(state)
            return
        held = resident & self.held(done)
        for operation in self.first_runs(state):
            after, room = done | 1 << operation, self.capacity(done, operation)
            for kept in self._after_running(resident, operation, held, room):
                yield operation, 0.0, 0.0, (after, kept & self.useful(after), stored, left)
        useful, room, missing = self.useful(done), self.capacity(done, None), self.missing(state)
        for operation, now_left in self.reruns(state, missing):
            price, time = self.compute[operation], self._rerun_time[operation]
            for kept in self._after_running(resident, operation, held, room):
                yield operation, price, time, (done, kept & useful, stored, now_left)
        for tensor in missing if self.paging else ():
            run, price, time = (
                self.problem.indexed.page_in(tensor),
                self.page_in[tensor],
                self._read_time[tensor],
            )
            still_left: tuple[float, ...] | None = left
            written, now_stored = self.problem.indexed.written_for(tensor), stored
            if written is not None and not stored >> written & 1:
                price, time = price + self.page_out[written], time + self._write_time[written]
                still_left, now_stored = self.storing(state, written), stored | 1 << written
            if still_left is not None:
                for kept in self.fitting(resident | 1 << tensor, held | 1 << tensor, room):
                    yield run, price, time, (done, kept, now_stored, still_left)

    def _starts(self, state: State) -> Iterator[tuple[int, float, float, State]]:
        """The next stored tensor starts resident, or on storage alone."""
        problem, (done, resident, stored, left) = self.problem, state
        tensor = done.bit_count()
        bit, ending = 1 << tensor, 1 << self._tensors + problem.indexed.last_version[tensor]
        if self.bytes(resident | bit) <= problem.capacity:
            yield tensor, 0.0, 0.0, (done | bit, resident | bit, stored | ending, left)
        if self.paging and tensor not in problem.limits.kept:
            yield tensor, 0.0, 0.0, (done | bit, resident, stored, left)

    def missing(self, state: State) -> list[int]:
        """The useful tensors that have been made, and are not resident."""
        done, resident, _, _ = state
        return [t for t in members(self.useful(done) & ~resident) if done >> self.problem.producer[t] & 1]

    def reruns(self, state: State, missing: list[int]) -> Iterator[tuple[int, tuple[float, ...]]]:
        """The operations that can bring back a missing tensor now, each with what it leaves of the caps."""
        _, resident, _, left = state
        for operation in sorted({self.problem.producer[tensor] for tensor in missing}):
            may_run = self.may_rerun[operation] and not self.reads[operation] & ~resident
            if may_run and (now_left := self._spending(left, operation)) is not None:
                yield operation, now_left

    def storing(self, state: State, tensor: int) -> tuple[float, ...] | None:
        """What is left of the caps after a page-out, or None if it breaks one or overfills the storage."""
        _, _, stored, left = state
        storage = self.problem.storage_capacity
        written = (t for t in members(stored | 1 << tensor) if t < self._tensors)
        if storage is not None and sum(self.problem.storage_sizes[t] for t in written) > storage:
            return None
        return self._spending(left, self.problem.indexed.page_in(tensor))

    def held(self, done: int) -> int:
        """The tensors that a constraint keeps, and that an operation or the end has yet to read."""
        if not self.problem.limits.kept:
            return 0
        to_come = {i for v, reads in enumerate(self.problem.inputs) if not done >> v & 1 for i in reads}
        return _bits(iter(self.problem.limits.kept & to_come.union(self.problem.indexed.last_version)))

    def capacity(self, done: int, first_run: int | None) -> int:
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
            useful = self.reads[self.count] | self._last_versions
            for operation in reversed(range(self.count)):
                if not done >> operation & 1 or (
                    self.may_rerun[operation] and self.makes[operation] & useful
                ):
                    useful |= self.reads[operation]
            gone = (old for v, olds in self.problem.indexed.replaced.items() if done >> v & 1 for old in olds)
            self._useful[done] = useful & ~_bits(gone)
        return self._useful[done]

    def waiting(self, done: int) -> list[int]:
        return list(members(~done & (1 << self.count) - 1))

    def first_runs(self, state: State) -> list[int]:
        """The operations that may start now."""
        done, resident, _, _ = state
        waiting = self.waiting(done) if self.problem.rules.reorder else self.waiting(done)[:1]
        return [v for v in waiting if not (self.reads[v] & ~resident or self._overtakes(v, done))]

    def _overtakes(self, operation: int, done: int) -> bool:
        return bool(self.run_once >> operation & 1 and self.run_once & ~done & (1 << operation) - 1)

    def _after_running(self, resident: int, operation: int, held: int, room: int) -> list[int]:
        needed = self.reads[operation] | self.makes[operation] | held
        second_copies = self.bytes(held & self.makes[operation])
        return self.fitting(
            resident | needed, needed, room - self.problem.workspace[operation] - second_copies
        )

    def fitting(self, tensors: int, needed: int, room: int) -> list[int]:
        """Each way to drop just enough of `tensors`, none of them `needed`."""
        size = self.problem.size
        excess = self.bytes(tensors) - room
        if excess <= 0:
            return [tensors]
        droppable = sorted(members(tensors & ~needed), key=lambda tensor: -size[tensor])
        choices, pending = [], [(tensors, excess, 0, self.bytes(tensors & ~needed))]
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

    def bytes(self, tensors: int) -> int:
        return sum(self.problem.size[tensor] for tensor in members(tensors))
