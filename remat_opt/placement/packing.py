"""Offsets for spans, from ever stronger allocators until no hole is left or the time is spent."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from remat_opt._support.clock import Clock
from remat_opt.placement.best_fit import best_fit
from remat_opt.placement.checking import require_sound
from remat_opt.placement.spans import Span, arena_size, padded, padded_peak

# omnimalloc lists the pairs of blocks that are live together, and cannot be stopped while it does.
# At these limits that takes some seconds and a gigabyte.
_MOST_PAIRS, _MOST_BLOCKS_TO_SEARCH = 20_000_000, 10_000
_MOST_AREA = 2**62  # it multiplies sizes by steps in 64 bits
_FIRST_SEARCH, _SECOND_SEARCH = 2.0, 4.0  # seconds


def pack(spans: Sequence[Span], alignment: int, room: int, clock: Clock) -> list[int]:
    """The lowest packing found, checked. It may exceed `room`, which only says when to try harder."""
    # In units of the alignment, every offset is aligned. An empty tensor stays at offset 0.
    filled = [number for number, span in enumerate(spans) if span.size]
    units = [spans[n]._replace(size=padded(spans[n].size, alignment) // alignment) for n in filled]
    offsets = [0] * len(spans)
    if not units:
        return offsets
    least, size = padded_peak(units, 1), None

    def is_worth_more() -> bool:
        return size is not None and size > room > (least - 1) * alignment

    for packing in _packings(units, clock, is_worth_more):
        found = [0] * len(spans)
        for number, unit in zip(filled, packing, strict=True):
            found[number] = unit * alignment
        if size is None or arena_size(spans, found) < size:
            offsets, size = found, arena_size(spans, found)
        if size <= least * alignment:
            break
    require_sound(spans, offsets, alignment)
    return offsets


def _packings(spans: Sequence[Span], clock: Clock, is_worth_more: Callable[[], bool]) -> Iterator[list[int]]:
    yield best_fit(spans)
    area = sum(span.size * (span.stop - span.start) for span in spans)
    if clock.expired or area > _MOST_AREA or _live_pairs(spans) > _MOST_PAIRS:
        return
    from remat_opt.placement import allocator

    yield allocator.largest_first(spans)
    if len(spans) > _MOST_BLOCKS_TO_SEARCH:
        return
    # One thread gives the same answer in every run that ends in time. Three race its three strategies.
    for threads, most in ((1, _FIRST_SEARCH), (3, _SECOND_SEARCH)):
        seconds = min(most, clock.remaining / 4)  # the rest is for planning again
        if seconds <= 0:
            return
        offsets, is_proven = allocator.search(spans, seconds, threads)
        yield offsets
        if is_proven or not is_worth_more():
            return


def _live_pairs(spans: Sequence[Span]) -> int:
    stops = sorted(span.stop for span in spans)
    return sum(earlier - bisect_right(stops, span.start) for earlier, span in enumerate(spans))
