"""The steps seen so far, by their tape and by the look of their arguments."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from remat_opt.torch.planning.program import Program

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


class Memo:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._by_tape: dict[Hashable, Program] = {}
        self._by_look: dict[Hashable, dict[Look, Program]] = {}
        self._uses: Counter[Look] = Counter()
        self._nodes = 0

    def by_tape(self, key: Hashable) -> Program | None:
        return self._by_tape.get(key)

    def nearest(self, look: Look) -> tuple[Look, Program] | None:
        """The step that looked the same, or else the one nearest in size. A larger one counts as nearer."""
        alike = self._by_look.get(look.pattern, {})
        if look in alike:
            return look, alike[look]

        def distance(item: tuple[Look, Program]) -> tuple[float, bool]:
            ratio = math.log(item[0].elements / look.elements)
            return max(ratio, -2 * ratio), item[0].has_gradients != look.has_gradients

        return min(reversed(alike.items()), key=distance, default=None)

    def at_least_as_large(self, look: Look) -> list[Program]:
        """The step that looked the same, or else those with no smaller dimension, the smallest first."""
        alike = self._by_look.get(look.pattern, {})
        if look in alike:
            return [alike[look]]
        larger = [x for x in alike if all(map(int.__le__, look.dimensions, x.dimensions))]
        # A plan that makes the gradients also serves a step that adds to them, if there is room for both.
        larger = [x for x in larger if x.has_gradients <= look.has_gradients]
        return [alike[x] for x in sorted(larger, key=lambda x: (x.elements, not x.has_gradients))]

    def is_near(self, look: Look, known: Program) -> bool:
        """Whether a step is large enough for the plan of `known` to waste little on it."""
        alike = self._by_look.get(look.pattern, {}).items()
        return any(step is known and look.elements >= _NEAR * other.elements for other, step in alike)

    def has_dimensions(self, look: Look, known: Program) -> bool:
        alike = self._by_look.get(look.pattern, {}).items()
        return any(step is known and look.dimensions == other.dimensions for other, step in alike)

    def note_use(self, look: Look) -> None:
        if look not in self._by_look.get(look.pattern, {}):
            if len(self._uses) > _MOST_LOOKS:
                self._uses.clear()
            self._uses[look] += 1

    def uses_of_others(self, look: Look) -> int:
        """How often a step of this look has followed the plan of a larger one."""
        return self._uses[look]

    def replace(self, old: Program, new: Program) -> None:
        tables: list[dict[Any, Program]] = [self._by_tape, *self._by_look.values()]
        for table in tables:
            table.update({key: new for key, known in table.items() if known is old})

    def supersede(self, look: Look, old: Program, new: Program) -> None:
        """It has less room, and so serves the old one's steps too."""
        self._by_tape = {key: known for key, known in self._by_tape.items() if known is not old}
        self.replace(old, new)
        self._by_look[look.pattern][look] = new

    def add(self, look: Look, key: Hashable, known: Program) -> None:
        self._uses.pop(look, None)
        self._by_look.setdefault(look.pattern, {})[look] = known
        if self._by_tape.get(key) is not known:
            self._by_tape[key] = known
            self._nodes += len(known.lowered.graph)
        if self._nodes > _MOST_NODES or len(self._by_look[look.pattern]) > _MOST_LOOKS:
            self._by_tape, self._by_look = {key: known}, {look.pattern: {look: known}}
            self._nodes = len(known.lowered.graph)
