"""A known step and its plan, laid out so that a step with the same operations needs little work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from remat_opt.core.result import Result
from remat_opt.core.schedule import Step
from remat_opt.torch.tape.cells import Packed, label
from remat_opt.torch.tape.directions import Directions, Reruns, directions_for
from remat_opt.torch.tape.fitting import follow, reruns_in
from remat_opt.torch.tape.lowering import Lowered
from remat_opt.torch.tape.tape import Entry


class Line(NamedTuple):
    """One operation. Its results are the new values of `entry.written`, then the tensors at `positions`."""

    func: Any
    need: int
    is_rerun: bool
    writes: bool
    results: list[tuple[int | None, int, int, bool]]  # position (None if returned alone), cell, bytes, kept
    entry: Entry


class Pack(NamedTuple):
    """One saved tensor. The cells are -1 unless it is rerun, and the stop unless the step made it."""

    size: int
    cell: int
    last_cell: int  # after any later operations in place
    stop: int
    may_be_result: bool
    may_change: bool  # an operation in place, or the caller, can reach it


class Stop(NamedTuple):
    reruns: list[tuple[int, list[int], list[int]]]  # the line, the cells to take from it, and those to free
    frees: list[int]


@dataclass(frozen=True)
class Routine:
    lines: list[Line]
    packs: list[Pack]
    stops: list[Stop]
    kept: set[int]  # the cells that must be at hand for reruns, or that a rerun would otherwise make
    survivors: set[int]  # those of them that the caller holds
    private: set[int]  # those that nothing else holds
    bytes_at_end: int  # of the forward pass
    peak: int  # beyond `fixed_ram`
    lowered: Lowered
    directions: Directions


def routine_for(lowered: Lowered, plan: Result, packed: Sequence[Packed]) -> Routine | None:
    """None where the step needs the whole tape."""
    assert plan.schedule is not None
    assert plan.budget is not None
    backward, entries = lowered.backward, lowered.entries
    if backward.unreached or lowered.reread or any(x.call is None for x in entries):
        return None
    reruns = _at_unpacking(lowered, reruns_in(plan.schedule))
    directions = directions_for(lowered, reruns)
    if directions.paged or not (judged := follow(lowered.graph, plan.budget, plan._rules, reruns)).valid:
        return None
    line_of = [line for line, entry in enumerate(entries) for _ in range(entry.first, entry.stop)]
    stops: list[Stop] = []
    stop_of: dict[int, int] = {}
    last_cells: dict[int, int] = {}
    for point, stop in zip(backward.points, directions.stops, strict=True):
        if point.cells:
            stop_of |= dict.fromkeys(point.saved, len(stops))
            last_cells |= point.saved
            stops.append(
                Stop([(line_of[makes[0]], makes, frees) for makes, frees, _ in stop.reruns], stop.frees)
            )
    rerun = {line for stop in stops for line, _, _ in stop.reruns}
    read = {cell for line in rerun for cell in entries[line].inputs}
    kept = {cell for cell in directions.kept if cell in read or line_of[cell] in rerun}
    packs = []
    for ordinal, (size, cell, _, may_be_result) in enumerate(packed):
        last = last_cells.get(ordinal, -1)
        is_rerun = last >= 0 and line_of[last] in rerun
        ends = (cell, last) if is_rerun else (-1, -1)
        may_change = last != cell or cell in lowered.outputs
        packs.append(
            Pack(size, ends[0], ends[1], stop_of.get(ordinal, -1), may_be_result or cell < 0, may_change)
        )
    lines = []
    for line, entry in enumerate(entries):
        call = entry.call
        assert call is not None
        if line in rerun and call.operator.is_custom:  # its reruns have to be checked
            return None
        cells = enumerate(call.positions, entry.first + len(entry.written))
        results = [
            (None if call.is_single else x, cell, lowered.sizes[cell], cell in kept)
            for cell, x in cells
            if cell < entry.stop
        ]
        writes = bool(call.operator.written or call.operator.statistics)
        need = call.workspace + sum(size for _, _, size, _ in results)
        lines.append(Line(call.operator.func, need, line in rerun, writes, results, entry))
    private = kept - lowered.outputs - {cell for cell in last_cells.values() if line_of[cell] not in rerun}
    at_end = sum(lowered.sizes[cell] for cell in directions.kept | lowered.outputs)
    peak = judged.peak_ram - lowered.resident
    return Routine(
        lines, packs, stops, kept, read & lowered.outputs, private, at_end, peak, lowered, directions
    )


def _at_unpacking(lowered: Lowered, reruns: Reruns) -> Reruns:
    """With no hooks on the nodes, a rerun waits for the next one that unpacks a cell."""
    moved: dict[str, list[Step]] = {}
    waiting: list[Step] = []
    for point in lowered.backward.points:
        waiting += reruns.get(label(point.name), ())
        if waiting and point.cells:
            moved[label(point.name)], waiting = waiting, []
    return moved
