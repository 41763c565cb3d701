"""Picking operations and tensors by id or by pattern."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from remat_opt._support.clock import check_overtime
from remat_opt._support.patterns import PatternIndex
from remat_opt.core.graph import Graph, Node, NodeId, numbered
from remat_opt.errors import OptionError, nearest_to

_SHOWN = 8  # kinds or layers in a message


@dataclass(frozen=True, kw_only=True, repr=False)
class Matching:
    """The nodes that fit all that is given. Patterns take `*`, `?` and `[abc]`, and mind the letter case.

    id: a pattern for the id, or for the attribute `name`.
    kind: for the attribute `op` or any dotted part of it, so "addmm" picks "aten.addmm.default". A node
        with no `op` has its name as its kind, less a number: "conv_3" is a "conv".
    layer: for the attribute `layer` or any of its parents, so "blocks.3" picks "blocks.3.mlp".
    backward: True or False to pick from one pass only.
    """

    id: str | None = None
    kind: str | None = None
    layer: str | None = None
    backward: bool | None = None

    def __post_init__(self) -> None:
        if not self._given:
            raise OptionError("Matching() picks by nothing. Give id=, kind=, layer= or backward=.")
        for name, value in self._given.items():
            if not isinstance(value, bool if name == "backward" else str):
                wanted = "True or False" if name == "backward" else "a pattern such as 'conv*'"
                raise OptionError(f"Matching's {name} is {value!r}. Give {wanted}.")

    def __repr__(self) -> str:
        return f"Matching({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"

    def nodes(self, graph: Graph) -> list[NodeId]:
        """The ids that it picks from a graph. A further result has its operation's kind and layer."""
        if not isinstance(graph, Graph):
            raise OptionError(f"{graph!r:.100} is not a Graph. Load it with read_graph or examples.load.")
        return [graph.nodes[tensor].id for tensor in sorted(Selector(graph).fitting(self))]

    @property
    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


Pick: TypeAlias = NodeId | Matching
Picks: TypeAlias = Pick | Iterable[Pick]


def as_picks(name: str, given: Any) -> tuple[Pick, ...]:
    """One pick or several, with a `Node` taken for its id."""
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | dict)
    picks = tuple(as_pick(name, pick) for pick in (given if many else [given]))
    return tuple(sorted(picks, key=repr)) if isinstance(given, set | frozenset) else picks


def as_pick(name: str, given: Any) -> Pick:
    if isinstance(given, Node):
        return given.id
    if isinstance(given, Matching):
        return given
    if isinstance(given, str | Integral) and not isinstance(given, bool):
        return str(given) if isinstance(given, str) else int(given)
    raise OptionError(f"{name} holds {given!r:.100}. Give node ids, patterns such as 'conv*', or a Matching.")


class Selector:
    """Finds picks in one graph, in a time that grows with what they pick and not with the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.indexed = graph, numbered(graph)
        self._indexes: dict[str, PatternIndex] = {}
        self._tensors: dict[tuple[Pick, ...], frozenset[int]] = {}
        self._operations: dict[tuple[Pick, ...], tuple[int, ...]] = {}
        self._weights: dict[tuple[str, tuple[Pick, ...] | None], Mapping[int, float]] = {}

    def tensors(self, picks: tuple[Pick, ...]) -> frozenset[int]:
        if picks not in self._tensors:
            self._tensors[picks] = frozenset(tensor for pick in picks for tensor in self._picked(pick))
        return self._tensors[picks]

    def operations(self, picks: tuple[Pick, ...]) -> tuple[int, ...]:
        """In the given order. No operation makes a stored tensor."""
        if picks not in self._operations:
            producer, tensors = self.indexed.producer, self.tensors(picks)
            operations = {producer[tensor] for tensor in tensors if tensor >= self.indexed.stored_count}
            if tensors and not operations:
                raise OptionError(
                    f"{', '.join(map(repr, picks)):.100} picks only stored tensors, which no operation "
                    "makes. Pick an operation."
                )
            self._operations[picks] = tuple(sorted(operations))
        return self._operations[picks]

    def versions(self, tensors: Iterable[int]) -> frozenset[int]:
        """Every version of the stored tensors that these are versions of."""
        home = self.indexed.home
        homes = home[list(tensors)] if self.indexed.stored_count else home[:0]
        return frozenset(np.flatnonzero(np.isin(home, homes[homes >= 0])).tolist() if len(homes) else ())

    def each_operation_once(self, picks: tuple[Pick, ...] | None) -> Mapping[int, float]:
        """A weight of 1 for these operations, or for all. The same picks get the same object."""
        if ("operations", picks) not in self._weights:
            chosen = range(self.indexed.operation_count) if picks is None else self.operations(picks)
            self._weights["operations", picks] = dict.fromkeys(chosen, 1.0)
        return self._weights["operations", picks]

    def each_tensor_once(self, picks: tuple[Pick, ...]) -> Mapping[int, float]:
        if ("tensors", picks) not in self._weights:
            self._weights["tensors", picks] = dict.fromkeys(sorted(self.tensors(picks)), 1.0)
        return self._weights["tensors", picks]

    def fitting(self, pattern: Matching) -> frozenset[int]:
        found = [self._index(field).fitting(str(wanted)) for field, wanted in pattern._given.items()]
        return frozenset.intersection(*sorted(found, key=len))

    def _picked(self, pick: Pick) -> Iterable[int]:
        """Text that is not an id is a pattern for one, which also finds the id 3 for a JSON key "3"."""
        check_overtime()
        if not isinstance(pick, Matching) and pick in self.indexed.position:
            return [self.indexed.position[pick]]
        pattern = pick if isinstance(pick, Matching) else Matching(id=str(pick))
        if tensors := self.fitting(pattern):
            return tensors
        raise OptionError(_why_nothing_fits(self.graph, pick, pattern))

    def _index(self, field: str) -> PatternIndex:
        if field not in self._indexes:
            self._indexes[field] = PatternIndex(self._texts(field))
        return self._indexes[field]

    def _texts(self, field: str) -> Iterator[tuple[str, int]]:
        """What each tensor goes by in a field of `Matching`."""
        if field == "id":
            for tensor, node in enumerate(self.graph.nodes):
                yield from ((text, tensor) for text in {str(node.id), node.label})
            return
        read, spell = _OF_OPERATIONS[field]
        spell = cache(spell)
        for operation, results in zip(self.graph.operations, self.indexed.results, strict=False):
            yield from product(spell(read(operation)), results)


def _why_nothing_fits(graph: Graph, pick: Pick, pattern: Matching) -> str:
    if pattern.layer is not None and not any(map(_layer, graph.operations)):
        return f"{pick!r} picks by layer, and no node has the attribute 'layer'. Pick by id or kind."
    field, wanted = next(iter(pattern._given.items()))
    read = {"kind": _kind, "layer": _layer}.get(field, lambda node: node.label)
    known = list(dict.fromkeys(filter(None, map(read, graph.nodes if field == "id" else graph.operations))))
    return (
        f"{pick!r} picks no node of the graph.{nearest_to(wanted, known)} Its "
        f"{'id' if field == 'backward' else field}s include {', '.join(known[:_SHOWN])}."
    )


def _with_parents(layer: str) -> list[str]:
    return [layer[: end.start()] for end in re.finditer(r"\.|$", layer) if layer]


def _dotted_parts(kind: str) -> list[str]:
    """Every run of parts of each name in it. Operations that were joined are listed with commas."""
    names = [name.split(".") for name in kind.split(", ")]
    return [".".join(x[i:j]) for x in names for i in range(len(x)) for j in range(i + 1, len(x) + 1)]


def _kind(operation: Node) -> str:
    stated = operation.extra.get("op") or operation.extra.get("kind")
    return str(stated) if stated else re.sub(r"_\d+(?=_|$)", "", operation.label)


def _layer(operation: Node) -> str:
    return str(operation.extra.get("layer") or "")


# By field of `Matching`: an operation's value, and the texts that a pattern for that value may fit.
_OF_OPERATIONS: dict[str, tuple[Callable[[Node], str], Callable[[str], Iterable[str]]]] = {
    "kind": (_kind, lambda kind: {kind, *_dotted_parts(kind)}),
    "layer": (_layer, _with_parents),
    "backward": (lambda operation: str(operation.backward), lambda text: [text]),
}
