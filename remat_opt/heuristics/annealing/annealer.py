"""Simulated annealing over sequences of runs, after FastSA (Preferred Networks, NeurIPS 2023).

It minimises the cost plus a penalty on the summed bytes over the budget. Each part of the schedule
has its own penalty weight, which rises while that part overflows and falls while everything fits.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from remat_opt._support.jit import inner, kernel
from remat_opt.core.graph import Floats, GraphArrays, Ints
from remat_opt.core.problem import Problem
from remat_opt.core.tuning import GROUPING, PENALTY_FADE, PENALTY_RAISE, PENALTY_RELAX
from remat_opt.heuristics.annealing.board import EDITS, MOST_EDITS, Board, gather, new_board, spread, undo
from remat_opt.heuristics.annealing.caps import WEIGHT, Caps, are_kept, count_move, new_caps
from remat_opt.heuristics.annealing.excess import (
    BLOCK,
    Profile,
    commit,
    new_profile,
    penalty_change,
    sort_changes,
)
from remat_opt.heuristics.annealing.moves import Mover, try_move
from remat_opt.heuristics.chance import uniform

_SLOTS_PER_RUN = 4
_STUCK, _WARY = 1e6, 1e3  # weights, as multiples of the first
_COST, _BEST_COST = range(2)


class Annealer:
    """One walk. `best` is the cheapest sequence that it has seen fit, by its own accounting."""

    def __init__(
        self, problem: Problem, runs: Ints, guide: Ints, seed: int, *, long_bursts: bool = False
    ) -> None:
        """Start from `runs`, which need not fit. The reruns of `guide` set the scale of temperatures."""
        graph, count = problem.arrays, problem.operation_count
        self.problem = problem
        self.runs = runs
        self.best: Ints | None = None
        self._cramped = False
        self._costs = np.array([problem.prices.compute[runs].sum(), math.inf])
        earlier, later = np.full(count, -1, np.int64), np.full(count, -1, np.int64)
        once = np.flatnonzero(~graph.recomputable)
        earlier[once[1:]], later[once[:-1]] = once[:-1], once[1:]
        self._mover = Mover(
            random=np.array([seed], np.uint64),
            reorder=problem.rules.reorder,
            grouping=GROUPING * long_bursts,
            earlier=earlier,
            later=later,
            outputs=np.flatnonzero(graph.output),
            pending=np.empty(MOST_EDITS, np.int64),
        )
        self._widest = 1 + int((graph.result_stop - graph.result_start + np.diff(graph.input_start)).max())
        self.typical_cost = _typical_cost(problem, guide)
        self._first_weight = 5 * self.typical_cost / (count * max(float(graph.size.mean()), 1.0))
        self._cap_weight = self.typical_cost
        # It does not rerun what a constraint keeps, not even after the last read.
        may_rerun = problem.limits.may_rerun.copy()
        may_rerun[graph.producer[problem.limits.is_kept]] = False
        self._graph = graph._replace(recomputable=may_rerun)
        self._reserved = _reserved_steps(problem)
        self._resize(np.array([self._first_weight]))

    @property
    def best_cost(self) -> float:
        return float(self._costs[_BEST_COST])

    def walk(self, moves: int, temperature: float, pressure: float | None = None) -> None:
        """Try some moves at a temperature, which is in units of a typical rerun's cost.

        A `pressure` levels the weights first. At 1, a typical rerun is worth a typical tensor's
        overflow through a fifth of the schedule.
        """
        if pressure is not None:
            self._profile.weight[:] = pressure * self._first_weight
        count, best_count = self._call(_walk, moves, temperature)
        self.runs = self._current[: abs(count)].copy()
        if best_count:
            self.best = self._best[:best_count].copy()
        self._cramped = count < 0
        if self._caps is not None:
            self._cap_weight = float(self._caps.totals[WEIGHT])

    @property
    def is_compiled(self) -> bool:
        """The first asking starts the compiler. Interpreted, a walk is a hundred times slower."""
        return self._call(_walk.compiled, 0, 0.0) is not None

    @property
    def is_stuck(self) -> bool:
        """Whether some overflow has withstood every penalty."""
        return bool(self._profile.weight.max() > _STUCK * self._first_weight)

    def go_back_to(self, runs: Ints) -> None:
        """Carry on from other runs, still wary of the places that overflowed."""
        self.runs, self._cramped = runs, True
        self._costs[_COST] = self.problem.prices.compute[runs].sum()
        np.minimum(self._profile.weight, _WARY * self._first_weight, out=self._profile.weight)

    def _call(self, function: Callable[..., Any], moves: int, temperature: float) -> Any:
        count = len(self.runs)
        if self._cramped or not 0.75 < _SLOTS_PER_RUN * (count + BLOCK) / len(self._current) < 1.25:
            self._resize(self._profile.weight)
        self._current[:count] = self.runs
        # With None, Numba compiles a kernel that has no trace of caps, and is a tenth faster.
        limits = self.problem.limits
        self._caps = new_caps(limits, self.runs, self._cap_weight) if limits.caps else None
        return function(
            self._graph,
            self._board,
            self._profile,
            self._mover,
            self._caps,
            self.problem.prices.compute,
            self.problem.capacity,
            self._current,
            count,
            self._best,
            self._costs,
            moves,
            float(temperature * self.typical_cost),
            self._first_weight,
        )

    def _resize(self, weight: Floats) -> None:
        blocks = _SLOTS_PER_RUN * (len(self.runs) + BLOCK) // BLOCK
        stretched = weight[np.arange(blocks) * len(weight) // blocks]
        self._profile = new_profile(stretched, 2 * MOST_EDITS * self._widest)
        self._board = new_board(self.problem.arrays, self.runs, blocks * BLOCK, self._widest, self._reserved)
        self._current, self._best = np.empty(blocks * BLOCK, np.int64), np.empty(blocks * BLOCK, np.int64)


def _reserved_steps(problem: Problem) -> Floats:
    """By how much the phases cut the room just before each first run, and just after it."""
    during, before = (np.maximum(room, 0) for room in problem.capacities)
    return np.stack([before[:-1] - during[:-1], during[:-1] - before[1:]], axis=1).astype(np.float64)


def _typical_cost(problem: Problem, runs: Ints) -> float:
    """The mean cost of the reruns, or failing that of the operations."""
    costs = problem.prices.compute
    reruns = np.bincount(runs, minlength=len(costs)) - 1
    extra = float(reruns @ costs)
    return extra / int(reruns.sum()) if extra > 0 else float(costs.mean()) or 1.0


@kernel
def _walk(
    graph: GraphArrays,
    board: Board,
    profile: Profile,
    mover: Mover,
    caps: Caps | None,
    prices: Floats,
    capacity: int,
    runs: Ints,
    count: int,
    best: Ints,
    costs: Floats,
    moves: int,
    temperature: float,
    first_weight: float,
) -> tuple[int, int]:
    """Returns the lengths of `runs`, negated if the board is too small, and of a new `best`, or 0."""
    best_count = 0
    while moves > 0:
        group = 1 if uniform(mover.random) >= mover.grouping else 4 << int(3 * uniform(mover.random))
        if not spread(
            graph, board, profile, runs, count, capacity, group, int(group * uniform(mover.random))
        ):
            return -count, best_count
        batch = min(moves, 20 * count + 1000)
        tick = min(count, 1000) // 10 + len(profile.weight) // 8 + 50
        for move in range(batch):
            if profile.total[0] == 0 and costs[_COST] < costs[_BEST_COST] * (1 - 1e-12) and _keeps(caps):
                best_count, costs[_BEST_COST] = gather(board, best), costs[_COST]
            try_move(graph, board, profile, mover)
            if board.counters[EDITS]:
                costs[_COST] += _judge(graph, board, profile, mover, caps, prices, temperature)
            if move % tick == tick - 1:
                _adapt(profile, 1e-3 * first_weight, 1e18 * first_weight)
                _adapt_caps(caps, temperature)
        moves -= batch
        count = gather(board, runs)
    return count, best_count


@inner
def _judge(
    graph: GraphArrays,
    board: Board,
    profile: Profile,
    mover: Mover,
    caps: Caps | None,
    prices: Floats,
    temperature: float,
) -> float:
    """Keep the move or undo it, by Metropolis's rule. Returns the change in cost."""
    change = 0.0
    for index in range(board.counters[EDITS]):
        change += prices[board.edits[index, 1]] * (2 * board.edits[index, 2] - 1)
    allowance = -temperature * math.log(1 - uniform(mover.random))
    if caps is not None:
        allowance -= count_move(caps, board, 1.0)
    if change <= allowance or profile.total[0] > 0:
        sort_changes(profile)
        if change + penalty_change(profile) <= allowance:
            commit(profile)
            return change
    if caps is not None:
        count_move(caps, board, -1.0)
    undo(graph, board)
    return 0.0


@inner
def _adapt(profile: Profile, least: float, most: float) -> None:
    for block in range(len(profile.weight)):
        step = PENALTY_RAISE if profile.excess[block] > 0 else PENALTY_FADE
        step = PENALTY_RELAX if profile.total[0] == 0 else step
        profile.weight[block] = min(max(profile.weight[block] * step, least), most)


@inner
def _adapt_caps(caps: Caps | None, temperature: float) -> None:
    if caps is not None:
        weight = caps.totals[WEIGHT] * (PENALTY_RELAX if are_kept(caps) else PENALTY_RAISE)
        caps.totals[WEIGHT] = min(max(weight, 1e-3 * temperature), 1e18 * temperature)


@inner
def _keeps(caps: Caps | None) -> bool:
    if caps is None:
        return True
    return are_kept(caps)
