"""Bursts: the reruns that bring missing tensors back."""

from collections.abc import Callable, Iterable

from remat_opt.core.problem import Problem


def burst_for(problem: Problem, tensors: Iterable[int], needs_rerun: Callable[[int], bool]) -> list[int]:
    """The operations, in order, that make these tensors and the ancestors of theirs that need it too."""
    producer, inputs = problem.producer, problem.inputs
    burst, pending = set[int](), list(tensors)
    while pending:
        tensor = pending.pop()
        if producer[tensor] not in burst and needs_rerun(tensor):
            burst.add(producer[tensor])
            pending += inputs[producer[tensor]]
    return sorted(burst)
