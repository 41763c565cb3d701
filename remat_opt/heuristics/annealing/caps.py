"""The annealer's account of the constraints' caps. Going over one is penalised, as overflow is."""

from typing import NamedTuple

import numpy as np

from remat_opt._support.jit import inner
from remat_opt.core.graph import Floats, Ints
from remat_opt.core.limits import CapMatrix, Limits
from remat_opt.heuristics.annealing.board import EDITS, Board

OVER, WEIGHT = range(2)


class Caps(NamedTuple):
    matrix: CapMatrix
    left: Floats  # by cap; negative when it is broken
    unit: Floats  # by cap: its largest weight
    totals: Floats  # how many units they are over in all, and the penalty on one


def new_caps(limits: Limits, runs: Ints, weight: float) -> Caps:
    matrix, graph = limits.matrix, limits.graph
    reruns = np.bincount(runs, minlength=graph.operation_count) - 1
    left = matrix.at_most - limits.use_of_caps(reruns, np.zeros(len(graph.ids), np.int64))
    unit = np.full(len(left), 1e-300)
    np.maximum.at(unit, matrix.cap, matrix.weight)
    return Caps(matrix, left, unit, np.array([(np.maximum(-left, 0) / unit).sum(), weight]))


@inner
def count_move(caps: Caps, board: Board, sign: float) -> float:
    """Enter the move's edits, or with a negative sign take them out. Returns the change in the penalty."""
    matrix, change = caps.matrix, 0.0
    for index in range(board.counters[EDITS]):
        operation, times = board.edits[index, 1], sign * (2 * board.edits[index, 2] - 1)
        for entry in range(matrix.start[operation], matrix.start[operation + 1]):
            cap = matrix.cap[entry]
            before = caps.left[cap]
            caps.left[cap] -= times * matrix.weight[entry]
            change += (max(-caps.left[cap], 0.0) - max(-before, 0.0)) / caps.unit[cap]
    caps.totals[OVER] += change
    return change * caps.totals[WEIGHT]


@inner
def are_kept(caps: Caps) -> bool:
    return caps.totals[OVER] < 1e-9
