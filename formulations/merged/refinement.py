"""Deciding, from where a decoded schedule overflows, what an adaptive model must look at next."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from remat_opt.core.graph import Ints
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import COMPUTE, PAGE_IN
from remat_opt.core.tuning import FOLLOWED_DEPTH, MOST_FOLDED_POINTS, NEW_POINTS
from remat_opt.encodings.runs import first_run_positions, first_runs, runs_of
from remat_opt.formulations.context import Pair
from remat_opt.formulations.costs import smallest_cover
from remat_opt.formulations.merged.focus import Focus, start_point, with_ancestors
from remat_opt.formulations.merged.model import MergedModel
from remat_opt.simulator import Replay


def first_focus(problem: Problem) -> Focus:
    stored, start = problem.indexed.stored_count, start_point(problem)
    fullest = stored + int((problem.indexed.unplanned_ram - problem.capacities[0][:-1])[stored:].argmax())
    points = {fullest} if start is None else {start, fullest, *_where_stored_wait(problem, fullest)}
    return Focus(points=tuple(sorted(points)))


def _where_stored_wait(problem: Problem, fullest: int) -> Iterator[int]:
    """The moments of a training step at which stored tensors and their gradients compete most for RAM."""
    indexed = problem.indexed
    first_reads = [readers[0] for readers in indexed.readers_of[: indexed.stored_count] if readers[1:]]
    if first_reads:
        yield max(first_reads)  # the end of the forward pass
    if indexed.replaced:
        first, last = min(indexed.replaced), max(indexed.replaced)
        yield from (first, last)
        if (before := indexed.footprints[fullest + 1 : first]).size:
            yield first - 1 - int(before[::-1].argmax())  # the last large operation of the backward pass


def refined_focus(m: MergedModel, replay: Replay, kept: list[Pair], reruns: list[Pair]) -> Focus:
    """From the replay of a solution, and the S and R that it sets."""
    if (focus := deepened(m, m.focus, reruns)) != m.focus:
        return focus
    refined = _with_overflows(m, replay)
    if refined == focus and not replay.valid:
        refined = _with_updates(m, reruns)
    if not m.repeats.operations:
        return _with_covers(m, replace(refined, folds=False), kept)
    is_exhausted = refined == focus and m.context._hints.is_finished
    # Folding hides reruns that run on through many blocks, which a tight budget needs.
    return replace(refined, folds=not is_exhausted and len(refined.points) <= MOST_FOLDED_POINTS)


def deepened(m: MergedModel, focus: Focus, reruns: list[Pair]) -> Focus:
    """Bring into scope the inputs that these reruns got for nothing."""
    rerun = set(reruns)
    at_edge = {v for point, scope in m.scopes.items() for v in scope.deepest if (point, v) in rerun}
    return replace(
        focus,
        depth=focus.depth * (2 if at_edge - focus.unfollowed else 1),
        unfollowed=focus.unfollowed - with_ancestors(m.problem, at_edge, FOLLOWED_DEPTH),
    )


def _with_overflows(m: MergedModel, replay: Replay) -> Focus:
    """A point at each of the worst overflows; where one is in a burst, points round it and a cut."""
    problem, focus, possible = m.problem, m.focus, np.array(m.possible_points)
    actions, _ = replay.schedule._arrays(problem.indexed.ids)
    runs = runs_of(problem, replay.schedule)
    is_first = first_runs(problem, runs)
    during, before = problem.limits.capacities(
        problem.capacity, first_run_positions(problem, runs), len(runs)
    )
    room = problem.graph.fixed_ram + np.where(is_first, during, before)
    during_runs = replay.timeline[(actions == COMPUTE) | (actions == PAGE_IN)]
    excess = np.pad(during_runs, (problem.indexed.stored_count, 0)) - room
    is_point = is_first & np.isin(runs, possible)
    upcoming: Ints = np.cumsum(is_point) - is_point  # which of the possible points is next
    points, bursts = set(focus.points), set(focus.bursts)
    allowance = max(1, min(NEW_POINTS, len(points)), len(points) // 4)
    for stretch in _overflowing_stretches(excess):
        for position in stretch.tolist():
            rank, run = int(upcoming[position]), int(runs[position])
            point, previous = int(possible[rank]), int(possible[max(rank - 1, 0)])
            known = len(points) + len(bursts)
            if not is_point[position] and point in focus.points:
                if previous in focus.points and problem.indexed.paged_tensor(run) is None:
                    bursts.update(
                        (point, int(v)) for v in runs[(upcoming == rank) & ~is_first & (excess > 0)]
                    )
                points.add(previous)
            points.add(point)
            if len(points) + len(bursts) > known:
                break
        if len(points) - len(focus.points) >= allowance:
            break
    return replace(focus, points=tuple(sorted(points)), bursts=frozenset(bursts))


def _with_updates(m: MergedModel, reruns: list[Pair]) -> Focus:
    """Points at the updates that these reruns must precede, where the model sees both in one stage."""
    before, end = m.problem.indexed.rerun_before, m.problem.operation_count
    updates = {int(before[v]) for p, v in reruns if before[v] < m.following.get(p, end)}
    return replace(m.focus, points=tuple(sorted({*m.points, *updates})))


def _overflowing_stretches(excess: Ints) -> list[Ints]:
    """The positions of each unbroken overflow. The worst comes first, of the stretches and within each."""
    over = np.flatnonzero(excess > 0)
    stretches = np.split(over, np.flatnonzero(np.diff(over) > 1) + 1) if len(over) else []
    ranked = [stretch[np.argsort(-excess[stretch], kind="stable")] for stretch in stretches]
    return sorted(ranked, key=lambda stretch: -excess[stretch[0]])


def _with_covers(m: MergedModel, focus: Focus, kept: list[Pair]) -> Focus:
    """Forbid what is over the budget at a point by less than the solver's tolerance."""
    problem = m.problem
    resident: dict[int, dict[int, int]] = {point: {} for point in m.scopes}
    for point, tensor in kept:
        resident[point][tensor] = problem.size[tensor]
    covers = set(focus.covers)
    for point, sizes in resident.items():
        own = (*problem.inputs[point], *problem.results[point])
        others = {tensor: size for tensor, size in sizes.items() if tensor not in own}
        room = m.room_at(point)
        if sum(others.values()) > room:
            covers.add((point, tuple(sorted(smallest_cover(others, room)))))
    return replace(focus, covers=frozenset(covers))
