"""The calls to omnimalloc. Import this late: omnimalloc loads matplotlib if that is installed.

Its objects never leave a function here, as it prints a warning about any that are alive at exit.
"""

import random
from collections.abc import Sequence
from typing import Any

from omnimalloc import Allocation
from omnimalloc.allocators import GreedyBySizeAllocator, SupermallocAllocator
from omnimalloc.allocators.supermalloc import SortKey

from remat_opt.placement.spans import Span


def largest_first(spans: Sequence[Span]) -> list[int]:
    return _offsets(GreedyBySizeAllocator().allocate(_allocations(spans)))


def search(spans: Sequence[Span], seconds: float, attempt: int = 0) -> tuple[list[int], bool]:
    """Branch and bound, and whether it proved its packing the lowest. Each attempt branches in other orders.

    On one thread, every run that ends in time gives the same answer.
    """
    rng = random.Random(attempt)
    orders = tuple(tuple(rng.sample(list(SortKey), 3)) for _ in range(3))
    options: dict[str, Any] = {"heuristics": orders} if attempt else {}
    found = SupermallocAllocator(seconds, num_threads=1, **options).solve(_allocations(spans))
    return _offsets(found.allocations), found.proved_optimal


def _allocations(spans: Sequence[Span]) -> tuple[Allocation, ...]:
    return tuple(Allocation(number, span.size, span.start, span.stop) for number, span in enumerate(spans))


def _offsets(placed: Sequence[Allocation]) -> list[int]:
    return [block.offset or 0 for block in sorted(placed, key=lambda block: block.id)]
