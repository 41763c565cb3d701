"""Any plan as the matrices of Checkmate and POET."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from remat_opt.analysis.explain import replay_plan
from remat_opt.core.result import Result
from remat_opt.core.schedule import COMPUTE, PAGE_IN, PAGE_OUT
from remat_opt.errors import OptionError
from remat_opt.io.sources import GraphSource, as_graph
from remat_opt.simulator import lifetimes_of

_MOST_CELLS = 400_000_000


class Matrices(NamedTuple):
    """Row t is the stage that ends with first run number t, and a last row is what follows the last one.

    Columns are numbered by `graph.operation_index` in R, and by `graph.tensor_index` in the others.
    Stored tensors have their places in the order, and so the first rows, in which nothing happens.
    """

    R: NDArray[np.int32]  # how often the operation runs in the stage, its first run included
    S: NDArray[np.int8]  # whether the tensor is resident when the stage starts
    Min: NDArray[np.int32]  # how often it is paged in
    Mout: NDArray[np.int32]


def matrices(graph: GraphSource, plan: Result) -> Matrices:
    """R, S, Min and Mout of a plan from any method. Transfers after a first run are its stage's."""
    graph = as_graph(graph)
    count = len(graph.operations)
    if (count + 1) * len(graph) > _MOST_CELLS:
        raise OptionError(
            f"The matrices would have {(count + 1) * len(graph):,} cells each. The limit is "
            f"{_MOST_CELLS:,}. Read plan.schedule instead."
        )
    judged = replay_plan(graph, plan)
    indexed = judged._problem.indexed
    actions, tensors = judged.schedule._arrays(indexed.ids)
    computes = np.flatnonzero(actions == COMPUTE)
    first_runs = np.sort(computes[np.unique(tensors[computes], return_index=True)[1]])
    # A stage starts at the first computation after the first run that ended the one before.
    starts = np.append(0, np.append(computes, len(actions))[np.searchsorted(computes, first_runs) + 1])
    starts = np.pad(starts, (indexed.stored_count, 0))
    stage = np.searchsorted(starts, np.arange(len(actions)), side="right") - 1

    def counted(action: int, columns: NDArray[np.int64], width: int) -> NDArray[np.int32]:
        matrix = np.zeros((count + 1, width), np.int32)
        np.add.at(matrix, (stage[actions == action], columns[actions == action]), 1)
        return matrix

    kept = np.zeros((count + 1, len(graph)), np.int8)
    for tensor, start, stop, cause in lifetimes_of(judged):
        since = -1 if cause == "start" else start
        kept[slice(*np.searchsorted(starts, [since, stop], side="right")), tensor] = 1
    return Matrices(
        R=counted(COMPUTE, indexed.arrays.producer[tensors], count),
        S=kept,
        Min=counted(PAGE_IN, tensors, len(graph)),
        Mout=counted(PAGE_OUT, tensors, len(graph)),
    )
