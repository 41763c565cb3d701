"""Offsets for spans, from ever stronger allocators until no hole is left or the time is spent."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from itertools import count
from typing import NamedTuple

from remat_opt._support.clock import Clock
from remat_opt._support.units import padded
from remat_opt.placement.best_fit import best_fit
from remat_opt.placement.checking import require_sound
from remat_opt.placement.spans import Span, arena_size, padded_peak

_MOST_PAIRS = 20_000_000  # of blocks that are live together; omnimalloc lists them, in half a gigabyte
_MOST_BLOCKS_TO_SEARCH = 5_000  # its search seldom reads the clock, and at this size overruns by seconds
_MOST_AREA = 2**62  # it multiplies sizes by steps in 64 bits
_TO_FIT, _TO_SHRINK = 4.0, 1.0  # seconds of search, for an arena over the budget and for one within it
_NO_LIBRARY = (
    "Best fit left holes that put the arena over the budget. For tighter packings, run "
    "pip install omnimalloc, which may need a C++ compiler."
)


class Effort(NamedTuple):
    """An arena over `room` gets a longer search: a few seconds or, if it `persists`, all that `clock` has."""

    room: int
    clock: Clock
    persists: bool = False


def pack(spans: Sequence[Span], alignment: int, effort: Effort) -> list[int]:
    """The lowest packing found, checked. It may exceed the room."""
    # In units of the alignment, every offset is aligned. An empty tensor stays at offset 0.
    filled = [number for number, span in enumerate(spans) if span.size]
    units = [spans[n]._replace(size=padded(spans[n].size, alignment) // alignment) for n in filled]
    offsets = [0] * len(spans)
    if not units:
        return offsets
    least, size = padded_peak(units, 1), None

    def is_worth_more() -> bool:
        return size is not None and size > effort.room > (least - 1) * alignment

    for packing in _packings(units, effort, is_worth_more):
        found = [0] * len(spans)
        for number, unit in zip(filled, packing, strict=True):
            found[number] = unit * alignment
        if size is None or arena_size(spans, found) < size:
            offsets, size = found, arena_size(spans, found)
        if size <= least * alignment:
            break
    require_sound(spans, offsets, alignment)
    return offsets


def _packings(
    spans: Sequence[Span], effort: Effort, is_worth_more: Callable[[], bool]
) -> Iterator[list[int]]:
    clock = effort.clock
    yield best_fit(spans)
    area = sum(span.size * (span.stop - span.start) for span in spans)
    if clock.expired or area > _MOST_AREA or _live_pairs(spans) > _MOST_PAIRS:
        return
    if find_spec("omnimalloc") is None:  # it is not required where it has no wheel
        if is_worth_more():
            warnings.warn(_NO_LIBRARY, stacklevel=1)
        return
    from remat_opt.placement import allocator

    yield allocator.largest_first(spans)
    # The library cannot be stopped, so a long search is many short ones.
    for attempt in count() if len(spans) <= _MOST_BLOCKS_TO_SEARCH else ():
        seconds = clock.remaining / (1 if effort.persists else 4)  # the rest is to plan again
        if (seconds := min(_TO_FIT if is_worth_more() else _TO_SHRINK, seconds)) <= 0:
            return
        offsets, is_lowest = allocator.search(spans, seconds, attempt)
        yield offsets
        if is_lowest or not (effort.persists and is_worth_more()):
            return


def _live_pairs(spans: Sequence[Span]) -> int:
    stops = sorted(span.stop for span in spans)
    return sum(earlier - bisect_right(stops, span.start) for earlier, span in enumerate(spans))
