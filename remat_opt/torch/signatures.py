"""Finding the measurement of a call among those of the same family at other sizes."""

import math
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

import torch

from remat_opt.torch.costs import Cost, Dimensions
from remat_opt.torch.tensors import Layout

_LARGEST_OPTION = 4  # a larger integer argument is taken for a size, not for an axis or a stride
_SMALL_WORKSPACE = 1 / 16  # of the results
_MOST_GROWTH, _MOST_SHRINKING = 1.3, 1.6  # of any dimension, beyond which a call is measured anew


class Signature(NamedTuple):
    """`ends` cuts `dimensions` into those of each tensor or number."""

    family: str
    dimensions: Dimensions
    ends: tuple[int, ...]

    @classmethod
    def of(cls, name: str, arguments: Iterable[Any]) -> "Signature":
        dimensions: list[int] = []
        ends: list[int] = []

        def describe(x: Any) -> str:
            if isinstance(x, Layout):
                dimensions.extend(size for size in x.shape if size > 1)
                ends.append(len(dimensions))
                pattern = [(axis, min(gap, 2)) for axis, gap in _gaps(x.shape, x.strides)]
                return f"{x.dtype}{x.device.type}{[min(size, 2) for size in x.shape]}{pattern}"
            if isinstance(x, tuple | list):
                return f"({','.join(map(describe, x))})"
            if isinstance(x, int) and x > _LARGEST_OPTION:
                dimensions.append(x)
                ends.append(len(dimensions))
                return "n"
            if isinstance(x, float | complex):
                return str(x) if x in (0, 1, 2) else "x"
            return "generator" if isinstance(x, torch.Generator) else str(x)

        return cls(f"{name}{describe(list(arguments))}", tuple(dimensions), tuple(ends))

    def _growth(self, measured: Dimensions) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.dimensions, measured, strict=True)]

    def _ratios(self, measured: Dimensions) -> list[float]:
        """The size of each tensor or number, over its size in a measured call."""
        each = self._growth(measured)
        return [math.prod(each[start:end]) for start, end in zip((0, *self.ends), self.ends, strict=False)]

    def scaled(self, family: Mapping[Dimensions, Cost], *, exact: bool) -> Cost | None:
        """For a call that can be measured. A workspace scaled from other sizes could refuse a good budget."""
        cost = family.get(self.dimensions) if exact else self.nearest(family)
        is_small = cost is not None and cost.workspace <= _SMALL_WORKSPACE * sum(cost.sizes)
        return cost if is_small or self.dimensions in family else None

    def _closest(self, family: Mapping[Dimensions, Cost]) -> Dimensions | None:
        if self.dimensions in family:
            return self.dimensions
        best, distance = None, math.inf
        for measured in family:
            each = self._growth(measured)
            low, high = min(each), max(each)
            if low >= 1 / _MOST_SHRINKING and high <= _MOST_GROWTH and max(1 / low, high**2) < distance:
                best, distance = measured, max(1 / low, high**2)
        return best

    def growth_over_nearest(self, family: Mapping[Dimensions, Cost]) -> float:
        """Of its results over those in the `nearest` cost, which are as they were measured."""
        return 1.0 if (best := self._closest(family)) is None else max(self._ratios(best), default=1.0)

    def nearest(self, family: Mapping[Dimensions, Cost]) -> Cost | None:
        """The cost from the nearest measurement, if one is near. The workspace errs high."""
        if (best := self._closest(family)) is None or best == self.dimensions:
            return family.get(self.dimensions)
        cost, ratios = family[best], self._ratios(best)
        seconds = cost.seconds * max(ratios, key=lambda ratio: abs(math.log(ratio)))
        growth = max(1, *ratios, *self._growth(best))
        return cost._replace(seconds=seconds, workspace=math.ceil(cost.workspace * growth**2))

    def most_bytes(self, family: Mapping[Dimensions, Cost]) -> float:
        """A generous figure for results and workspace together; infinite with nothing to go by."""
        grown = ((math.prod(max(1, x) for x in self._growth(size)), cost) for size, cost in family.items())
        return min((growth * (sum(x.sizes) + x.workspace) for growth, x in grown), default=math.inf)


def _gaps(shape: Iterable[int], strides: Iterable[int]) -> list[tuple[int, int]]:
    """The axes from the innermost, each with its stride over a dense tensor's: 0 where expanded."""
    found, dense = [], 1
    for stride, axis, size in sorted(zip(strides, count(), shape)):
        if size > 1:
            found.append((axis, -(-stride // dense)))
            dense = stride * size or dense
    return found


def strides_like(shape: tuple[int, ...], old_shape: list[int], old_strides: list[int]) -> tuple[int, ...]:
    """Strides for `shape` with the order and the gaps of another tensor's."""
    if list(shape) == list(old_shape):
        return tuple(old_strides)
    strides, dense = [1] * len(shape), 1
    for axis, gap in _gaps(old_shape, old_strides):
        strides[axis] = gap * dense
        dense = strides[axis] * shape[axis] or dense
    return tuple(strides)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_laid_out_like(ours: Layout, theirs: Layout) -> bool:
    return _gaps(ours.shape, ours.strides) == _gaps(theirs.shape, theirs.strides)
