"""PyTorch's estimate of the backward pass's peak under a split, which looks at the candidates alone."""

from collections import deque
from collections.abc import Iterator, Set
from typing import NamedTuple

from remat_opt.core.problem import Problem


class Level(NamedTuple):
    """The estimated bytes after one event."""

    bytes: int
    label: str


def nearest_candidates(
    problem: Problem, candidates: Set[int], *, through_paths: bool
) -> dict[int, list[int]]:
    """For each candidate, those that it reads, or that reach it through no third candidate."""
    nearest: list[set[int]] = []  # by tensor
    for operation in problem.producer:
        nearest.append(set(problem.inputs[operation]) & candidates)
        if through_paths:
            nearest[-1].update(*(nearest[i] for i in problem.inputs[operation] if i not in candidates))
    return {tensor: sorted(nearest[tensor]) for tensor in sorted(candidates)}


def estimate_backward(problem: Problem, candidates: Set[int], saved: Set[int]) -> tuple[Level, ...]:
    """From the saved bytes, last candidate first: bring it back with its missing ancestors, and drop it."""
    sources, present = nearest_candidates(problem, candidates, through_paths=True), set(saved)
    ids, size = problem.indexed.ids, problem.size

    def events() -> Iterator[tuple[int, str]]:
        yield sum(size[tensor] for tensor in saved), "saved"
        for tensor in reversed(sources):
            pending = deque([tensor])
            while pending:
                if (missing := pending.popleft()) not in present:
                    present.add(missing)
                    pending += sources[missing]
                    yield (
                        size[missing],
                        f"recompute {ids[missing]}" + f" for {ids[tensor]}" * (missing != tensor),
                    )
            yield -size[tensor], f"drop {ids[tensor]}"

    trace: list[Level] = []
    for change, label in events():
        trace.append(Level(change + (trace[-1].bytes if trace else 0), label))
    return tuple(trace)
