"""A binary min-heap of items 0..n-1 whose keys can change, for Numba kernels."""

from typing import NamedTuple

import numpy as np

from remat_opt._support.jit import inner
from remat_opt.core.graph import Floats, Ints


class Heap(NamedTuple):
    items: Ints  # items[0] is the count, and the root is items[1]
    place: Ints  # by item; 0 while it is absent
    key: Floats  # by item


def new_heap(items: int) -> Heap:
    return Heap(np.zeros(items + 1, np.int64), np.zeros(items, np.int64), np.zeros(items))


@inner
def least_key(heap: Heap) -> float:
    return heap.key[heap.items[1]] if heap.items[0] else np.inf


@inner
def put(heap: Heap, item: int, key: float) -> None:
    """Insert an item, or change its key."""
    if heap.place[item] == 0:
        heap.items[0] += 1
        heap.place[item] = heap.items[0]
    heap.key[item] = key
    _settle(heap, item, heap.place[item])


@inner
def pop(heap: Heap) -> int:
    root, last = heap.items[1], heap.items[heap.items[0]]
    heap.items[0] -= 1
    heap.place[root] = 0
    if last != root:
        _settle(heap, last, 1)
    return root


@inner
def _settle(heap: Heap, item: int, place: int) -> None:
    items, key = heap.items, heap.key
    while True:
        other = place // 2
        if place == 1 or key[items[other]] <= key[item]:
            other = 2 * place
            if other < items[0] and key[items[other + 1]] < key[items[other]]:
                other += 1
            if other > items[0] or key[items[other]] >= key[item]:
                break
        items[place] = items[other]
        heap.place[items[place]] = place
        place = other
    items[place] = item
    heap.place[item] = place
