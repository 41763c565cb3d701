"""The calls to omnimalloc. Import this late: omnimalloc loads matplotlib if that is installed.

Its objects never leave a function here, as it prints a warning about any that are alive at exit.
"""

from collections.abc import Sequence

from omnimalloc import Allocation
from omnimalloc.allocators import GreedyBySizeAllocator, SupermallocAllocator

from remat_opt.placement.spans import Span


def largest_first(spans: Sequence[Span]) -> list[int]:
    return _offsets(GreedyBySizeAllocator().allocate(_allocations(spans)))


def search(spans: Sequence[Span], seconds: float) -> list[int]:
    """Branch and bound. On one thread, every run that ends in time gives the same answer."""
    return _offsets(SupermallocAllocator(seconds, num_threads=1).allocate(_allocations(spans)))


def _allocations(spans: Sequence[Span]) -> tuple[Allocation, ...]:
    return tuple(Allocation(number, span.size, span.start, span.stop) for number, span in enumerate(spans))


def _offsets(placed: Sequence[Allocation]) -> list[int]:
    return [block.offset or 0 for block in sorted(placed, key=lambda block: block.id)]
