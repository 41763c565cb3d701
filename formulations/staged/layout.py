"""Which variables a full model has, and how many it may have."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt._support.units import require_number
from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem
from remat_opt.encodings.stages import must_keep
from remat_opt.errors import OptionError
from remat_opt.formulations.context import Pair

MAX_OPERATIONS = 400
MAX_WRITTEN_AT_ONCE = 30  # operations; beyond it, lazy rows pay for their extra rounds


def require_size(problem: Problem, name: str, limit: int | None, adaptive_form: str) -> None:
    require_number("max_operations", limit, least=1, whole=True)
    count = problem.operation_count
    if limit is not None and count > limit:
        raise OptionError(
            f"{name!r} would need about {3 * count**2:,} variables for {count:,} operations; its limit is "
            f"{limit:,}. Use {adaptive_form!r}, or lift the limit with its option max_operations=None."
        )


class Extent(NamedTuple):
    """The part of a full model that is written. What it leaves out only relaxes the model."""

    depth: int = 8  # how many reruns back from a needed tensor it follows; beyond, inputs are free
    accounted: frozenset[int] = frozenset()  # the stages with U and Free_E; others check only their first run


@dataclass(frozen=True)
class StageLayout:
    """Which variables exist. `kept` has one more entry than `runs`: what may end resident."""

    problem: Problem
    frontier: bool
    runs: list[list[int]]  # by stage, in order
    kept: list[list[int]]
    accounted: list[int]  # the stages whose RAM is followed run by run
    extent: Extent | None

    @cached_property
    def freed_after(self) -> dict[Pair, list[int]]:
        """By accounted stage and tensor: the operations after which it may go."""
        freed_after: dict[Pair, list[int]] = {}
        for stage in self.accounted:
            check_time()
            for operation in self.runs[stage][:-1]:
                for tensor in freeable_after(self.problem, stage, operation, frontier=self.frontier):
                    freed_after.setdefault((stage, tensor), []).append(operation)
        return freed_after


def lay_out(problem: Problem, *, frontier: bool, recompute: bool, extent: Extent | None) -> StageLayout:
    """Under the frontier rule stage t ends with the first run of operation t; otherwise all is open."""
    count = problem.operation_count
    outputs = [*problem.inputs[count], *problem.indexed.last_version]
    stages, operations = range(count + bool(outputs)), np.arange(count)
    if frontier:
        rerun_until, needed_until = _horizons(problem, recompute, extent)
        runs = [operations[(operations == t) | (operations < t) & (t <= rerun_until)] for t in stages]
        kept = [np.flatnonzero((problem.arrays.producer < t) & (t <= needed_until)) for t in stages]
    else:
        runs, kept = [operations for _ in stages], [np.arange(len(problem.graph) if t else 0) for t in stages]
    accounted = [t for t in stages if extent is None or t in extent.accounted]
    return StageLayout(
        problem,
        frontier,
        [x.tolist() for x in runs],
        [*(x.tolist() for x in kept), outputs],
        accounted,
        extent,
    )


def freeable_after(problem: Problem, stage: int, operation: int, *, frontier: bool = True) -> list[int]:
    """The tensors that may be freed after an operation that is not the last of its stage."""
    results = problem.results[operation]
    # The only result of a rerun is read or kept, or else the rerun was useless.
    unread = results if len(results) > 1 or not frontier else ()
    # What the stage's first run reads stays until then, but for the second copy of a tensor that is kept.
    staying = problem.inputs[stage] if frontier else ()
    return [
        tensor
        for tensor in (*problem.inputs[operation], *unread)
        if problem.size[tensor]
        and (tensor not in staying or (tensor in results and must_keep(problem, stage, tensor)))
    ]


def _horizons(problem: Problem, recompute: bool, extent: Extent | None) -> tuple[Ints, Ints]:
    """The last stage that can have a use for a rerun of each operation, and for each tensor."""
    graph = problem.arrays
    may_rerun, starts = problem.limits.may_rerun & recompute, graph.result_start[: problem.operation_count]
    needed_until, depth = graph.last_read, 1
    while True:
        rerun_until = np.where(may_rerun, np.maximum.reduceat(needed_until, starts), -1)
        rerun_until = np.minimum(rerun_until, problem.indexed.rerun_before)
        longer = needed_until.copy()
        np.maximum.at(longer, graph.inputs, rerun_until[problem.indexed.readers])
        if (longer == needed_until).all() or (extent is not None and depth >= extent.depth):
            return rerun_until, needed_until
        needed_until, depth = longer, depth + 1
