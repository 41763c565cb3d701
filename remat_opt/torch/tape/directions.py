"""A schedule, as what to keep in the forward pass and what to do before each node of the backward pass."""

from collections.abc import Mapping
from typing import NamedTuple

from remat_opt.core.schedule import Step
from remat_opt.torch.tape.cells import label
from remat_opt.torch.tape.gradients import NodeCall
from remat_opt.torch.tape.lowering import Lowered
from remat_opt.torch.tape.tape import DROP, KEEP, KEEP_AND_PAGE, PAGE, Guide

Reruns = Mapping[str, list[Step]]  # the reruns and page-ins before each point, by its id


class Rerun(NamedTuple):
    makes: list[int]
    frees: list[int]
    is_page_in: bool = False


class Stop(NamedTuple):
    """One point. `in_flight` and `stored` are the bytes of gradients before it, and `need` what it adds."""

    reruns: list[Rerun]
    reads: list[int]
    frees: list[int]
    in_flight: int
    stored: int
    need: int
    unknown: NodeCall | None


class Directions(NamedTuple):
    guide: Guide
    kept: set[int]  # when the backward pass starts
    paged: set[int]
    saved: set[int]
    stops: list[Stop]
    positions: dict[int | None, int]  # of the stops, by their node's number
    stored: int  # bytes of gradients at the end


def directions_for(lowered: Lowered, reruns: Reruns) -> Directions:
    """Walks the backward pass from its end, where it is known what is still read."""
    backward = lowered.backward
    cells = {name: cell for cell, name in enumerate(lowered.ids)}
    groups = {lowered.ids[group[-1].first]: group for group in lowered.groups}
    live: set[int] = set()
    paged: set[int] = set()
    gradients, stored = set(backward.stored), sum(backward.sizes[x] for x in backward.stored)
    in_flight, stops, total = 0, [], stored

    def read(inputs: list[int] | tuple[int, ...]) -> list[int]:
        last_read = [cell for cell in dict.fromkeys(inputs) if cell not in live]
        live.update(last_read)
        return last_read

    for point in reversed(backward.points):
        for gradient in gradients.intersection(point.makes):
            stored -= backward.sizes[gradient] * (gradient in backward.stored)
            in_flight -= backward.sizes[gradient] * (gradient not in backward.stored)
        in_flight += sum(backward.sizes[x] for x in point.reads if x not in gradients)
        gradients.update(point.reads)
        frees, own = read(point.cells), []
        for action, name in reversed(reruns.get(label(point.name), ())):
            if action == "page_in" and cells[str(name)] in live:
                live.remove(cells[str(name)])
                paged.add(cells[str(name)])
                own.append(Rerun([cells[str(name)]], [], is_page_in=True))
            for entry in reversed(groups[str(name)]) if action == "compute" else ():
                if makes := [cell for cell in range(entry.first, entry.stop) if cell in live]:
                    live.difference_update(makes)
                    own.append(Rerun(makes, read(entry.inputs)))
        need = point.workspace + sum(backward.sizes[x] for x in point.makes)
        stops.append(Stop(own[::-1], point.cells, frees, in_flight, stored, need, point.unknown))

    fates = ((DROP, KEEP), (PAGE, KEEP_AND_PAGE))
    guide = {
        entry.name: [fates[x in paged][x in live] for x in results]
        for entry in lowered.entries
        if lowered.reread.isdisjoint(results := range(entry.first, entry.stop))
    }
    saved = {cell for point in backward.points for cell in point.cells} | backward.unreached
    positions: dict[int | None, int] = {
        point.number: position for position, point in enumerate(backward.points)
    }
    return Directions(guide, live, paged, saved, stops[::-1], positions, total)
