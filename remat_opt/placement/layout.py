"""A schedule with addresses, and what each of its steps reads and writes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from remat_opt._support.units import format_exact_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, PAGE_OUT
from remat_opt.placement.packing import Effort
from remat_opt.placement.spans import Span, arena_size, spans_of
from remat_opt.placement.ties import pack_tied
from remat_opt.simulator import Replay


class Operand(NamedTuple):
    tensor: int
    offset: int


class PlacedStep(NamedTuple):
    """`offset` and `size` are the tensor's, or for a compute the workspace's. Tensors are numbers."""

    action: int
    tensor: int
    offset: int
    size: int
    storage_offset: int | None = None
    inputs: tuple[Operand, ...] = ()
    results: tuple[Operand, ...] = ()


@dataclass(frozen=True, eq=False)
class Layout:
    replay: Replay
    alignment: int
    spans: list[Span]
    offsets: list[int]

    @property
    def graph(self) -> Graph:
        return self.replay._problem.graph

    @cached_property
    def size(self) -> int:
        return arena_size(self.spans, self.offsets)

    @cached_property
    def storage_offsets(self) -> dict[int, int]:
        """By tensor. They lie end to end, so a plan that keeps the storage's capacity still does.

        The homes of the stored tensors come first, and each serves all the versions of its tensor.
        """
        indexed = self.replay._problem.indexed
        written = (tensor for action, tensor in self._schedule() if action == PAGE_OUT)
        offsets, end = dict[int, int](), 0
        for tensor in (*range(indexed.stored_count), *written):
            if tensor not in offsets and indexed.home[tensor] in (-1, tensor):
                offsets[tensor] = end
                end += indexed.size[tensor]
        return offsets

    @cached_property
    def resident(self) -> dict[int, int]:
        """The offset of each stored tensor that is in the arena between steps."""
        at_start = self.replay._at_start
        return {
            span.tensor: offset
            for span, offset in zip(self.spans, self.offsets, strict=True)
            if span.start == 0 and span.tensor < len(at_start) and at_start[span.tensor]
        }

    @property
    def storage_size(self) -> int:
        return sum(self.replay._problem.size[tensor] for tensor in self.storage_offsets)

    def steps(self) -> Iterator[PlacedStep]:
        problem, resident = self.replay._problem, dict(self.resident)
        taken = {
            (span.start, None if span.kind == "workspace" else span.tensor): offset
            for span, offset in zip(self.spans, self.offsets, strict=True)
        }
        for step, (action, tensor) in enumerate(self._schedule()):
            if action == COMPUTE:
                operation = problem.producer[tensor]
                inputs = tuple(Operand(read, resident[read]) for read in problem.inputs[operation])
                results = tuple(Operand(made, taken[step, made]) for made in problem.results[operation])
                for result in results:
                    resident.setdefault(*result)
                workspace = taken.get((step, None), 0), self.graph.operations[operation].workspace
                yield PlacedStep(action, tensor, *workspace, inputs=inputs, results=results)
            elif action == FREE:
                yield PlacedStep(action, tensor, resident.pop(tensor), problem.size[tensor])
            else:
                if action == PAGE_IN:
                    resident[tensor] = taken[step, tensor]
                home = int(problem.indexed.home[tensor])
                stored_at = self.storage_offsets[tensor if home < 0 else home]
                yield PlacedStep(action, tensor, resident[tensor], problem.size[tensor], stored_at)

    def _schedule(self) -> Iterator[tuple[int, int]]:
        actions, tensors = self.replay.schedule._arrays(self.replay._problem.indexed.ids)
        return zip(actions.tolist(), tensors.tolist(), strict=True)


def lay_out(judged: Replay, alignment: int, effort: Effort) -> Layout:
    """The smallest arena found for a schedule that runs to its end. It may exceed the room."""
    spans = spans_of(judged)
    return Layout(judged, alignment, spans, pack_tied(judged, spans, alignment, effort))


def over_budget(graph: Graph, size: int, alignment: int, budget: int) -> str:
    """The sentence that says by how much an arena fails to fit."""
    fixed = f", and {format_exact_bytes(graph.fixed_ram)} of fixed RAM" * bool(graph.fixed_ram)
    return (
        f"At an alignment of {alignment}, the smallest arena found takes {format_exact_bytes(size)}{fixed}: "
        f"{size + graph.fixed_ram - budget:,} B over the budget of {format_exact_bytes(budget)}."
    )
