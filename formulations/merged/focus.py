"""What an adaptive model looks at, and so which variables it has."""

from dataclasses import dataclass

import numpy as np

from remat_opt._support.clock import check_time
from remat_opt.core.graph import Bools
from remat_opt.formulations.context import Context, Pair


@dataclass(frozen=True)
class Focus:
    """What the relaxation looks at. Refining only ever adds to it."""

    points: tuple[int, ...]
    depth: int = 16  # how many reruns back from a needed tensor it follows; beyond, inputs are free
    folds: bool = False  # one block stands for all that are like it
    bursts: frozenset[Pair] = frozenset()  # (p, v): RAM is checked while v is rerun just before point p
    covers: frozenset[tuple[int, tuple[int, ...]]] = frozenset()  # (p, tensors): not all are resident at p


@dataclass(frozen=True)
class Scope:
    """The variables of one stage."""

    tensors: list[int]
    reruns: list[int]
    pinned: set[int]  # what the point's own operation reads and makes
    deepest: list[int]  # reruns with an input that is out of scope


def scope_at(context: Context, point: int, depth: int, is_live: Bools) -> Scope:
    """The tensors that are made by a point and read after it, which `is_live` marks, and their ancestors.

    A tensor too small for the model to see is taken as always resident.
    """
    problem, size = context.problem, context.scale.sizes
    check_time()
    pinned = {i for i in (*problem.inputs[point], *problem.results[point]) if size[i]}
    layer = [i for i in np.flatnonzero(is_live).tolist() if size[i]]
    tensors, reruns, operations = set(layer), set[int](), set[int]()
    may_rerun = (problem.limits.may_rerun & context.recomputes).tolist()
    for level in range(1, depth + 1):
        operations = {v for i in layer if may_rerun[v := problem.producer[i]]} - reruns
        reruns |= operations
        layer = list({i for v in operations for i in problem.inputs[v] if size[i]} - tensors)
        if not layer or level == depth:
            break
        tensors.update(layer)
    unseen = set(layer) - pinned
    deepest = [v for v in operations if unseen.intersection(problem.inputs[v])]
    return Scope(sorted(tensors | pinned), sorted(reruns), pinned, deepest)
