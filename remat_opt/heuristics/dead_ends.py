"""Local proofs that no schedule fits: an operation whose inputs cannot be brought together.

The search goes back in time from the operation. A state is the set of tensors that must be resident, and a
move undoes the run that made one of them, which puts that run's inputs in its place. Only ancestors up to
some depth are followed; deeper ones count while they are read, and are otherwise free. If the set can never
be emptied, no schedule in any order runs the operation, unless it pages.
"""

import heapq
from collections.abc import Generator, Iterator
from typing import NamedTuple

from remat_opt._support.clock import check_time
from remat_opt.core.graph.node import MAX_BYTES
from remat_opt.core.problem import Problem
from remat_opt.core.tuning import DEAD_END_DEPTHS, DEAD_END_STATES

_EFFORT_PER_STEP = 500_000  # elements of sets handled
_EFFORT_PER_ANCESTOR = 30


class DeadEnd(NamedTuple):
    operation: int  # which can never run
    capacity: int  # with less than this


def look_for_dead_end(problem: Problem) -> Iterator[DeadEnd | None]:
    """Yields None after each step of work, and stops after yielding a dead end."""
    effort = 0
    for found in _search(problem):
        if isinstance(found, DeadEnd):
            yield found
        elif (effort := effort + found) > _EFFORT_PER_STEP:
            effort = 0
            yield None


def _search(problem: Problem) -> Iterator[DeadEnd | int]:
    """Yields its effort as it goes."""
    footprints = problem.indexed.footprints.tolist()
    # An operation that was hard to clear at one depth is the likeliest to be stuck at the next.
    queue = [(-float("inf"), 0, operation) for operation in range(problem.operation_count + 1)]
    while queue:
        _, level, operation = heapq.heappop(queue)
        ancestors, is_all = _ancestors(problem, operation, DEAD_END_DEPTHS[level])
        is_open: bool | None = True
        states = needed = 0
        if sum(footprints[v] for v in ancestors) > problem.capacity:
            is_open, states, needed = yield from _can_be_emptied(problem, operation, ancestors)
        if is_open is False:
            yield DeadEnd(operation, needed)
            return
        if is_open and not is_all and level + 1 < len(DEAD_END_DEPTHS):
            heaviest = max(footprints[v] for v in ancestors) / problem.capacity
            heapq.heappush(
                queue, (-heaviest * (1 + states) ** 0.1 / (2 + level) ** 0.5, level + 1, operation)
            )
        yield _EFFORT_PER_ANCESTOR * len(ancestors)


def _ancestors(problem: Problem, operation: int, depth: int) -> tuple[set[int], bool]:
    """Those within a depth, and whether that is all of them."""
    found, layer = set[int](), {operation}
    for _ in range(depth):
        layer = {problem.producer[i] for v in layer for i in problem.inputs[v]} - found
        found |= layer
    return found, not layer


def _can_be_emptied(
    problem: Problem, operation: int, ancestors: set[int]
) -> Generator[int, None, tuple[bool | None, int, int]]:
    """None if there are too many states to tell. Also the states, and the least capacity that allows more."""
    size, producer, inputs, results = problem.size, problem.producer, problem.inputs, problem.results
    followed = {
        v: frozenset(i for i in inputs[v] if producer[i] in ancestors) for v in (*ancestors, operation)
    }
    seen, states, needed = {followed[operation]}, 0, MAX_BYTES
    # The fewest bytes first, and among equals the newest.
    frontier = [(sum(size[i] for i in followed[operation]), 0, followed[operation])]
    while frontier and states < DEAD_END_STATES:
        check_time()
        held, _, wanted = heapq.heappop(frontier)
        if not wanted:
            return True, states, needed
        states += 1
        yield (len(wanted) + 8) ** 2
        if any(wanted - {i} in seen for i in wanted):  # whatever can follow this can follow that
            continue
        earlier = []
        for v in sorted({producer[i] for i in wanted}):
            extra = problem.workspace[v] + sum(size[i] for i in (*inputs[v], *results[v]) if i not in wanted)
            if held + extra > problem.capacity:
                needed = min(needed, held + extra)
            else:
                earlier.append(state := wanted.difference(results[v]) | followed[v])
                if state < wanted:  # nothing is lost by this move, so no other need be tried
                    earlier = [state]
                    break
        for state in earlier:
            if state not in seen:
                seen.add(state)
                heapq.heappush(frontier, (sum(size[i] for i in state), -len(seen), state))
    return None if frontier else False, states, needed
