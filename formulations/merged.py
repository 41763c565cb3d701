"""The variables and constraints of the adaptive models, whose stages run from point to point.

A point is the moment at which an operation first runs, or the end, and is named by that operation's
number. Stage p starts at point p, so `S[p, i]` is what is resident there, and `R[p, v]` counts
reruns only. Every schedule in the given order satisfies all that is written here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyomo.environ as pyo

from remat_opt.clock import check_time
from remat_opt.formulations.groups import (
    Amount,
    Pair,
    Relation,
    Term,
    assign,
    at_most,
    binaries,
    carry_over,
    chosen,
    entry,
    require_inputs,
)
from remat_opt.scheduling.points import AtPoint


@dataclass(frozen=True)
class Focus:
    """What the relaxation looks at. Refining only ever adds to it."""

    points: tuple[int, ...]
    depth: int = 16  # how many reruns back from a needed tensor it follows; beyond, inputs are free
    bursts: frozenset[Pair] = frozenset()  # (p, v): RAM is checked while v is rerun just before point p
    covers: frozenset[tuple[int, tuple[int, ...]]] = frozenset()  # (p, tensors): not all are resident at p


@dataclass(frozen=True)
class Scope:
    """The variables of one stage."""

    tensors: list[int]
    reruns: list[int]
    pinned: set[int]  # what the point's own operation reads and makes
    deepest: list[int]  # reruns with an input that is out of scope


def scope_at(block: pyo.Block, point: int, depth: int, recompute: bool) -> Scope:
    """The tensors that are read after a point, and their ancestors.

    A tensor too small for the model to see is taken as always resident.
    """
    problem, size = block.problem, block.scale.sizes
    graph = problem.arrays
    check_time()
    pinned = {i for i in (*problem.inputs[point], *problem.results[point]) if size[i]}
    layer = [
        i for i in np.flatnonzero((graph.producer <= point) & (graph.last_read > point)).tolist() if size[i]
    ]
    tensors, reruns, operations = set(layer), set[int](), set[int]()
    may_rerun = (graph.recomputable & recompute).tolist()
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


def add_variables(block: pyo.Block, focus: Focus, *, recompute: bool) -> None:
    block.focus = focus
    block.scopes = {point: scope_at(block, point, focus.depth, recompute) for point in focus.points}
    block.S = binaries((p, i) for p, scope in block.scopes.items() for i in scope.tensors)
    block.R = binaries((p, v) for p, scope in block.scopes.items() for v in scope.reruns)
    for point, scope in block.scopes.items():
        for tensor in scope.pinned:
            block.S[point, tensor].fix(1)


def fit_at_points(block: pyo.Block) -> None:
    """What is resident at a point fits, with its operation's workspace."""
    scale = block.scale

    @block.Constraint(block.focus.points)
    def fits(b: pyo.Block, point: int) -> Relation:
        resident = pyo.quicksum(scale.sizes[i] * b.S[point, i] for i in b.scopes[point].tensors)
        return at_most(resident, scale.capacity - scale.workspaces[point])

    @block.Constraint(range(len(covers := sorted(block.focus.covers))))
    def fits_to_the_byte(b: pyo.Block, number: int) -> Relation:
        point, tensors = covers[number]
        return at_most(sum(entry(b.S, point, i) for i in tensors), len(tensors) - 1)


def supply_reads(block: pyo.Block, supply: Amount) -> None:
    """Each stage supplies what its first runs and reruns read, and what the next one starts with."""
    problem, points, scopes = block.problem, block.focus.points, block.scopes
    ends = [*points[1:], problem.operation_count + 1]
    read = [
        (point, tensor)
        for point, end in zip(points, ends, strict=True)
        for tensor in sorted(
            {i for v in range(point + 1, end) for i in problem.inputs[v]} - scopes[point].pinned
        )
        if (point, tensor) in block.S
    ]

    @block.Constraint(pyo.Set(initialize=read, dimen=2))
    def first_run_supplied(b: pyo.Block, point: int, tensor: int) -> Relation:
        return supply(b, point, tensor) >= 1

    def is_open(point: int, tensor: int) -> bool:
        return (point, tensor) in block.S and tensor not in scopes[point].pinned

    reads = [(p, i, v) for p, v in block.R for i in problem.inputs[v] if is_open(p, i)]
    require_inputs(block, reads, lambda b, point, tensor, _: supply(b, point, tensor))
    carried = [(q, i) for p, q in pairwise(points) for i in scopes[q].tensors if is_open(p, i)]
    carry_over(block, {q: p for p, q in pairwise(points)}, carried, supply)


def fit_in_bursts(block: pyo.Block, supply: Amount) -> None:
    """While an operation is rerun, it fits beside the tensors that are held through its stage.

    `H[p, i]`: i is resident at the next point without being made anew, so it never left RAM.
    """
    problem, scale, points = block.problem, block.scale, block.focus.points
    previous = {q: p for p, q in pairwise(points)}
    bursts = [(previous[q], v) for q, v in sorted(block.focus.bursts) if (previous.get(q), v) in block.R]
    following = {p: q for q, p in previous.items()}
    stages = sorted({p for p, _ in bursts})
    through = {p: [i for i in block.scopes[following[p]].tensors if (p, i) in block.S] for p in stages}
    block.H = binaries(((p, i) for p in stages for i in through[p]), relaxed=True)
    block.held = pyo.Var(stages, within=pyo.NonNegativeReals)

    @block.Constraint(block.H.index_set())
    def held_through(b: pyo.Block, point: int, tensor: int) -> Relation:
        made_anew = supply(b, point, tensor) - b.S[point, tensor]
        return b.H[point, tensor] >= b.S[following[point], tensor] - made_anew

    @block.Constraint(stages)
    def held_in_all(b: pyo.Block, point: int) -> Relation:
        return b.held[point] == pyo.quicksum(scale.sizes[i] * b.H[point, i] for i in through[point])

    @block.Constraint(pyo.Set(initialize=bursts, dimen=2))
    def rerun_fits(b: pyo.Block, point: int, operation: int) -> Relation:
        own = (*problem.inputs[operation], *problem.results[operation])
        footprint = sum(scale.sizes[i] for i in own) + scale.workspaces[operation]
        beside: Term = b.held[point] - sum(scale.sizes[i] * entry(b.H, point, i) for i in own)
        return beside + footprint * b.R[point, operation] <= scale.capacity


def assign_held(block: pyo.Block, seen: Mapping[int, AtPoint]) -> None:
    """Set H and its sums to the values that a schedule gives them."""
    problem, following = block.problem, dict(pairwise(block.focus.points))

    def is_held(point: int, tensor: int) -> bool:
        makers = (problem.producer[tensor], problem.operation_count + tensor)
        return tensor in seen[following[point]].resident and seen[point].reruns.isdisjoint(makers)

    assign(block.H, is_held)
    totals = dict.fromkeys(block.held, 0.0)
    for point, tensor in chosen(block.H):
        totals[point] += block.scale.sizes[tensor]
    assign(block.held, totals.__getitem__)
