"""The steps seen so far, by their tape and by the look of their arguments."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from remat_opt.result import Result
from remat_opt.torch.tape.directions import Directions
from remat_opt.torch.tape.lowering import Lowered

_MOST_NODES = 400_000  # in all the graphs that are kept


class Look(NamedTuple):
    """What can be told of a step before it runs. It suggests a plan, and proves nothing."""

    pattern: Hashable
    dimensions: tuple[int, ...]
    elements: int

    @classmethod
    def of(cls, leaves: Iterable[Any], conditions: Hashable) -> "Look":
        pattern: list[Hashable] = [conditions]
        dimensions: list[int] = []
        elements = 1
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor):
                pattern.append((leaf.dtype, leaf.dim(), leaf.requires_grad))
                dimensions += [leaf.numel()] * leaf.dim() if leaf.is_nested else leaf.shape
                elements += leaf.numel()
            elif type(leaf) is int:
                pattern.append(int)
                dimensions.append(leaf)
            else:
                pattern.append(leaf if type(leaf) in (bool, str) else type(leaf))
        return cls(tuple(pattern), tuple(dimensions), elements)


@dataclass(eq=False)
class KnownStep:
    lowered: Lowered
    plan: Result
    directions: Directions
    saved_sizes: list[int]  # of every tensor that autograd saved, in order
    found_bytes: int  # the part of `fixed_ram` that was only found while it ran
    may_skip_tape: bool

    @property
    def capacity(self) -> int:
        return (self.plan.budget or 0) - self.lowered.graph.fixed_ram

    @property
    def activations(self) -> int:
        """At the peak, with nothing recomputed."""
        return self.lowered.graph.base_peak - self.lowered.graph.fixed_ram


class Memo:
    def __init__(self) -> None:
        self._by_tape: dict[Hashable, KnownStep] = {}
        self._by_look: dict[Hashable, dict[Look, KnownStep]] = {}
        self._nodes = 0

    def by_tape(self, key: Hashable) -> KnownStep | None:
        return self._by_tape.get(key)

    def nearest(self, look: Look) -> tuple[Look, KnownStep] | None:
        """The step that looked the same, or else the one nearest in size. A larger one counts as nearer."""
        alike = self._by_look.get(look.pattern, {})
        if look in alike:
            return look, alike[look]

        def distance(item: tuple[Look, KnownStep]) -> float:
            ratio = math.log(item[0].elements / look.elements)
            return max(ratio, -2 * ratio)

        return min(reversed(alike.items()), key=distance, default=None)

    def at_least_as_large(self, look: Look) -> list[KnownStep]:
        """The steps that may run with no tape, among those with no smaller dimension; the same one if known."""
        alike = self._by_look.get(look.pattern, {})
        if look in alike:
            return [alike[look]] if alike[look].may_skip_tape else []
        return [
            known
            for other, known in alike.items()
            if known.may_skip_tape and all(map(int.__le__, look.dimensions, other.dimensions))
        ]

    def add(self, look: Look, key: Hashable, known: KnownStep) -> None:
        self._by_look.setdefault(look.pattern, {})[look] = known
        if self._by_tape.get(key) is not known:
            self._by_tape[key] = known
            self._nodes += len(known.lowered.graph)
        if self._nodes > _MOST_NODES or len(self._by_look[look.pattern]) > _MOST_NODES // 100:
            self._by_tape, self._by_look = {key: known}, {look.pattern: {look: known}}
            self._nodes = len(known.lowered.graph)
