"""What an adaptive model looks at, and so which variables it has."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Bools
from remat_opt.core.problem import Problem
from remat_opt.formulations.context import Context, Pair


class Rounding(NamedTuple):
    """RAM at a point is also counted in whole units of some bytes, beside the `likely` residents."""

    point: int
    unit: int
    likely: tuple[int, ...]


@dataclass(frozen=True)
class Focus:
    """What the relaxation looks at."""

    points: tuple[int, ...]
    depth: int = 16  # how many reruns back from a needed tensor it follows; beyond, inputs are free
    folds: bool = False  # one block stands for all that are like it
    bursts: frozenset[Pair] = frozenset()  # (p, v): RAM is checked while v is rerun just before point p
    covers: frozenset[tuple[int, tuple[int, ...]]] = frozenset()  # (p, tensors): not all are resident at p
    spans: Mapping[Pair, frozenset[int]] = field(
        default_factory=dict
    )  # from p up to q: the operations followed
    roundings: frozenset[Rounding] = frozenset()
    unfollowed: frozenset[int] = frozenset()  # operations whose reruns bring no input into scope
    # While the solver is given the LP: its bounds so far. None before, and after.
    lp_bounds: tuple[float, ...] | None = None
    is_tightened: bool = False
    was_late: bool = False  # a solution has missed the deadline on channels
    plain: "Focus | None" = None  # as it was before


@dataclass(frozen=True)
class Scope:
    """The variables of one stage."""

    tensors: list[int]
    reruns: list[int]
    pinned: set[int]  # what the point's own operation reads and makes
    deepest: list[int]  # reruns with an input that is out of scope


def start_point(problem: Problem) -> int | None:
    """The point at which a model chooses the stored tensors that are resident between steps, if any."""
    return problem.indexed.stored_count - 1 if problem.graph.stored_bytes else None


def scope_at(context: Context, point: int, focus: Focus, is_live: Bools) -> Scope:
    """The tensors that are made by a point and read after it, which `is_live` marks, and their ancestors.

    A tensor too small for the model to see is taken as always resident.
    """
    problem, size = context.problem, context.scale.sizes
    check_time()
    pinned = {i for i in (*problem.inputs[point], *problem.results[point]) if size[i]}
    if point < problem.indexed.stored_count:  # the start, where nothing runs
        pinned = set()
    layer = [i for i in np.flatnonzero(is_live).tolist() if size[i]]
    tensors, reruns, operations = set(layer), set[int](), set[int]()
    may_rerun = (
        problem.limits.may_rerun & context.recomputes & (point < problem.indexed.rerun_before)
    ).tolist()
    for level in range(1, focus.depth + 1):
        operations = {v for i in layer if may_rerun[v := problem.producer[i]]} - reruns
        reruns |= operations
        layer = list(
            {i for v in operations - focus.unfollowed for i in problem.inputs[v] if size[i]} - tensors
        )
        if not layer or level == focus.depth:
            break
        tensors.update(layer)
    tensors |= pinned
    at_edge = operations | (reruns & focus.unfollowed)
    deepest = [v for v in at_edge if any(size[i] and i not in tensors for i in problem.inputs[v])]
    return Scope(sorted(tensors), sorted(reruns), pinned, deepest)


def with_ancestors(problem: Problem, operations: Iterable[int], depth: int) -> frozenset[int]:
    found = layer = set(operations)
    for _ in range(depth):
        layer = {problem.producer[i] for v in layer for i in problem.inputs[v]} - found
        found = found | layer
    return frozenset(found)
