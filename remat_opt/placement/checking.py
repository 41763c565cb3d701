"""Checking the allocator's answer, with none of its code."""

from bisect import bisect_left
from collections.abc import Sequence
from heapq import heappop, heappush

from remat_opt.errors import SolverError
from remat_opt.placement.spans import Span


def require_sound(spans: Sequence[Span], offsets: Sequence[int], alignment: int) -> None:
    """Raise unless every offset is aligned and no two blocks share a byte. `spans` is sorted by start."""
    live: list[tuple[int, int]] = []  # first byte and end, sorted
    endings: list[tuple[int, int]] = []  # a heap of stop and first byte
    for span, offset in zip(spans, offsets, strict=True):
        if offset < 0 or offset % alignment:
            raise _fault(span, f"the offset {offset}, at an alignment of {alignment}")
        if span.size == 0:
            continue
        while endings and endings[0][0] <= span.start:
            del live[bisect_left(live, (heappop(endings)[1], 0))]
        end = offset + span.size
        above = bisect_left(live, (end, 0))
        if above and live[above - 1][1] > offset:
            raise _fault(span, f"the offset {offset}, where it overlaps another")
        live.insert(above, (offset, end))
        heappush(endings, (span.stop, offset))


def _fault(span: Span, what: str) -> SolverError:
    return SolverError(
        f"The allocator gave a block of step {span.start} {what}. Install another release of omnimalloc."
    )
