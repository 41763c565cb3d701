"""A packing in one pass, for plans that are too large for the allocator or leave it no time."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heappush

from remat_opt.placement.spans import Span


def best_fit(spans: Sequence[Span]) -> list[int]:
    """Offsets as `malloc` would give them. `spans` is sorted by start, and none is empty."""
    arena, offsets = _Arena(), []
    endings: list[tuple[int, int, int]] = []  # a heap of stop, offset and size
    for span in spans:
        while endings and endings[0][0] <= span.start:
            arena.release(*heappop(endings)[1:])
        offsets.append(arena.take(span.size))
        heappush(endings, (span.stop, offsets[-1], span.size))
    return offsets


class _Arena:
    """The holes below `top`. No two touch, and none touches the top."""

    def __init__(self) -> None:
        self.top = 0
        self.by_size: list[tuple[int, int]] = []  # size and start, sorted
        self.end_of: dict[int, int] = {}
        self.start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        found = bisect_left(self.by_size, (size, 0))
        if found == len(self.by_size):
            self.top += size
            return self.top - size
        room, start = self.by_size[found]
        self._close(start, start + room)
        if room > size:
            self._open(start + size, start + room)
        return start

    def release(self, offset: int, size: int) -> None:
        start, end = self.start_of.get(offset, offset), self.end_of.get(offset + size, offset + size)
        if start < offset:
            self._close(start, offset)
        if end > offset + size:
            self._close(offset + size, end)
        if end == self.top:
            self.top = start
        else:
            self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        insort(self.by_size, (end - start, start))
        self.end_of[start], self.start_of[end] = end, start

    def _close(self, start: int, end: int) -> None:
        del self.by_size[bisect_left(self.by_size, (end - start, start))]
        del self.end_of[start], self.start_of[end]
