"""What a schedule needs room for, and during which steps."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from remat_opt._support.units import padded
from remat_opt.core.schedule import COMPUTE
from remat_opt.simulator import Replay
from remat_opt.simulator.lifetimes import lifetimes_of


class Span(NamedTuple):
    """Bytes held from step `start` to just before `stop`. A workspace's `tensor` is its operation's first."""

    start: int
    tensor: int
    kind: Literal["tensor", "second copy", "workspace"]
    stop: int
    size: int


def spans_of(judged: Replay) -> list[Span]:
    """In the order of the steps. During each step they add up to the simulator's RAM, less `fixed_ram`."""
    problem = judged._problem
    spans = [
        Span(stay.start, stay.tensor, "tensor", stay.stop, problem.size[stay.tensor])
        for stay in lifetimes_of(judged)
    ]
    begun = {(span.start, span.tensor) for span in spans}
    actions, tensors = judged.schedule._arrays(problem.indexed.ids)
    for step, (action, tensor) in enumerate(zip(actions.tolist(), tensors.tolist(), strict=True)):
        if action != COMPUTE:
            continue
        operation = problem.producer[tensor]
        # A rerun writes all its results. One that is resident stays put, as a transfer may be reading it.
        spans += [
            Span(step, result, "second copy", step + 1, problem.size[result])
            for result in problem.results[operation]
            if (step, result) not in begun
        ]
        if workspace := problem.graph.operations[operation].workspace:
            spans.append(Span(step, tensor, "workspace", step + 1, workspace))
    return sorted(spans, key=lambda span: (span.start, span.kind == "workspace", span.tensor))


def padded_peak(spans: Sequence[Span], alignment: int) -> int:
    """The most that is held at once, with each size rounded up to the alignment."""
    changes = [0] * (max(span.stop for span in spans) + 1)
    for span in spans:
        size = padded(span.size, alignment)
        changes[span.start] += size
        changes[span.stop] -= size
    return max(accumulate(changes))


def arena_size(spans: Sequence[Span], offsets: Sequence[int]) -> int:
    """Where the highest block ends. No padding follows it."""
    return max(offset + span.size for span, offset in zip(spans, offsets, strict=True))
