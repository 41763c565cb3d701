"""A plan as instructions for each node of the backward pass that unpacks something."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from remat_opt.torch.planning.records import Backward, Entry
from remat_opt.torch.runtime.slots import COMPUTE, PAGE_IN, Instruction, label

Work = Mapping[str, Sequence[int | Sequence[Entry]]]  # by point: slots to page in, and operations to rerun


class Stop(NamedTuple):
    """A point where the step can act. `in_flight` and `stored` are the bytes of gradients before it."""

    instructions: list[Instruction]
    saved: list[int]  # ordinals
    frees: list[int]
    in_flight: int
    stored: int
    need: int  # what its node adds
    later_need: int  # what the nodes up to the next stop add
    freed: int  # the bytes of `frees`, which are gone by then unless the graph is retained
    largest: int  # of the gradients that its node makes
    is_custom: bool
    rank: int
    unknown: Any


class Directions(NamedTuple):
    kept: set[int]  # when the backward pass starts
    paged: set[int]
    saved: set[int]
    stops: list[Stop]
    stop_of: dict[int, int]  # by a saved tensor's ordinal
    first_need: int  # of the nodes before the first stop
    stored: int  # bytes of gradients at the end


def directions_for(backward: Backward, sizes: Sequence[int], work: Work) -> Directions:
    """Walks the backward pass from its end, where it is known what is still read."""
    live: set[int] = set()
    paged: set[int] = set()
    rerun_later: set[int] = set()
    gradients, stored = set(backward.stored), sum(backward.sizes[x] for x in backward.stored)
    in_flight, stops, total, later_peak = 0, [], stored, 0

    def read(inputs: Sequence[int]) -> list[int]:
        last_read = [slot for slot in dict.fromkeys(inputs) if slot not in live]
        live.update(last_read)
        return last_read

    def instructions(item: int | Sequence[Entry]) -> list[Instruction]:
        """The last comes first."""
        if isinstance(item, int):
            is_read = item in live
            live.discard(item)
            paged.update([item] * is_read)
            return [Instruction(PAGE_IN, [item])] * is_read
        found: list[Instruction] = []
        final = [x for entry in item for x in range(entry.first, entry.stop) if x not in rerun_later]
        for entry in reversed(item):
            if makes := [slot for slot in range(entry.first, entry.stop) if slot in live]:
                live.difference_update(makes)
                found.append(Instruction(COMPUTE, makes, read(entry.inputs), () if found else final))
        rerun_later.update(x for each in found for x in each.slots)
        return found

    for point in reversed(backward.points):
        for gradient in gradients.intersection(point.makes):
            stored -= backward.sizes[gradient] * (gradient in backward.stored)
            in_flight -= backward.sizes[gradient] * (gradient not in backward.stored)
        in_flight += sum(backward.sizes[x] for x in point.reads if x not in gradients)
        gradients.update(point.reads)
        need = point.workspace + sum(backward.sizes[x] for x in point.makes)
        if not (point.slots or point.unknown):
            later_peak = max(later_peak, in_flight + stored + need)
            continue
        frees = read(point.slots)
        own = [x for item in reversed(work.get(label(point.name), ())) for x in instructions(item)]
        bytes_ = in_flight, stored, need, later_peak - in_flight - stored, sum(sizes[x] for x in frees)
        node = max((backward.sizes[x] for x in point.makes), default=0), point.is_custom, point.rank
        stops.append(Stop(own[::-1], point.saved, frees, *bytes_, *node, point.unknown))
        later_peak = 0

    stops.reverse()
    saved = {slot for point in backward.points for slot in point.slots} | backward.unreached
    stop_of = {ordinal: position for position, stop in enumerate(stops) for ordinal in stop.saved}
    return Directions(live, paged, saved, stops, stop_of, later_peak, total)
