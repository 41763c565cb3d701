"""The steps seen so far, by their tape and by the look of their arguments."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from remat_opt.core.result import Result
from remat_opt.torch.tape.cells import Packed
from remat_opt.torch.tape.directions import Directions, directions_for
from remat_opt.torch.tape.fitting import reruns_in
from remat_opt.torch.tape.lowering import Lowered
from remat_opt.torch.tape.routine import Routine, routine_for

_MOST_NODES = 400_000  # in all the graphs that are kept
_MOST_LOOKS = 4000
_NEAR = 0.75


class Look(NamedTuple):
    """What can be told of a step before it runs. It suggests a plan, and proves nothing."""

    pattern: Hashable
    dimensions: tuple[int, ...]
    elements: int
    has_gradients: bool  # from an earlier step

    @classmethod
    def of(cls, leaves: Iterable[Any], conditions: Hashable, *, has_gradients: bool) -> "Look":
        pattern: list[Any] = [conditions]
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
        return cls(tuple(pattern), tuple(dimensions), elements, has_gradients)


@dataclass(eq=False)
class KnownStep:
    lowered: Lowered
    plan: Result
    packed: list[Packed]  # every tensor that autograd saved, in order
    found_bytes: int  # the part of `fixed_ram` that was only found while it ran
    is_predicted: bool  # nothing in its backward pass is a guess
    is_whole: bool  # every operation is on the tape, and none overwrites what a rerun would read

    @cached_property
    def directions(self) -> Directions:
        assert self.plan.schedule is not None
        return directions_for(self.lowered, reruns_in(self.plan.schedule))

    @cached_property
    def fits_as_it_is(self) -> bool:
        return self.is_predicted and not any(stop.reruns for stop in self.directions.stops)

    @cached_property
    def routine(self) -> Routine | None:
        return (
            routine_for(self.lowered, self.plan, self.packed) if self.is_predicted and self.is_whole else None
        )

    @property
    def capacity(self) -> int:
        return (self.plan.budget or 0) - self.lowered.resident

    @property
    def activations(self) -> int:
        """At the peak, with nothing recomputed."""
        return self.lowered.graph.base_peak - self.lowered.resident


class Memo:
    def __init__(self) -> None:
        self._by_tape: dict[Hashable, KnownStep] = {}
        self._by_look: dict[Hashable, dict[Look, KnownStep]] = {}
        self._uses: Counter[Look] = Counter()
        self._nodes = 0

    def by_tape(self, key: Hashable) -> KnownStep | None:
        return self._by_tape.get(key)

    def nearest(self, look: Look) -> tuple[Look, KnownStep] | None:
        """The step that looked the same, or else the one nearest in size. A larger one counts as nearer."""
        alike = self._by_look.get(look.pattern, {})
        if look in alike:
            return look, alike[look]

        def distance(item: tuple[Look, KnownStep]) -> tuple[float, bool]:
            ratio = math.log(item[0].elements / look.elements)
            return max(ratio, -2 * ratio), item[0].has_gradients != look.has_gradients

        return min(reversed(alike.items()), key=distance, default=None)

    def at_least_as_large(self, look: Look) -> list[KnownStep]:
        """The step that looked the same, or else those with no smaller dimension, the smallest first."""
        alike = self._by_look.get(look.pattern, {})
        if look in alike:
            return [alike[look]]
        larger = [
            other
            for other in alike
            if other.has_gradients == look.has_gradients
            and all(map(int.__le__, look.dimensions, other.dimensions))
        ]
        return [alike[other] for other in sorted(larger, key=lambda other: other.elements)]

    def is_near(self, look: Look, known: KnownStep) -> bool:
        """Whether a step is large enough for the plan of `known` to waste little on it."""
        alike = self._by_look[look.pattern].items()
        return any(step is known and look.elements >= _NEAR * other.elements for other, step in alike)

    def note_use(self, look: Look) -> None:
        if look not in self._by_look.get(look.pattern, {}):
            if len(self._uses) > _MOST_LOOKS:
                self._uses.clear()
            self._uses[look] += 1

    def uses_of_others(self, look: Look) -> int:
        """How often a step of this look has followed the plan of a larger one."""
        return self._uses[look]

    def replace(self, old: KnownStep, new: KnownStep) -> None:
        tables: list[dict[Any, KnownStep]] = [self._by_tape, *self._by_look.values()]
        for table in tables:
            table.update({key: new for key, known in table.items() if known is old})

    def add(self, look: Look, key: Hashable, known: KnownStep) -> None:
        self._uses.pop(look, None)
        self._by_look.setdefault(look.pattern, {})[look] = known
        if self._by_tape.get(key) is not known:
            self._by_tape[key] = known
            self._nodes += len(known.lowered.graph)
        if self._nodes > _MOST_NODES or len(self._by_look[look.pattern]) > _MOST_LOOKS:
            self._by_tape, self._by_look = {key: known}, {look.pattern: {look: known}}
            self._nodes = len(known.lowered.graph)
