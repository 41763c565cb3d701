"""Picking operations and tensors by id or by pattern."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, TypeAlias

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
        makers = numbered(graph).producer
        return [
            node.id
            for node, maker in zip(graph.nodes, makers, strict=True)
            if self._fits(node, graph.operations[maker])
        ]

    @property
    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def _fits(self, node: Node, operation: Node) -> bool:
        kind, layer = _kind(operation), _layer(operation)
        return (
            self.backward in (None, operation.backward)
            and _any_fits(self.id, [str(node.id), node.label])
            and _any_fits(self.kind, [kind, *_dotted_parts(kind)])
            and _any_fits(self.layer, [layer[: end.start()] for end in re.finditer(r"\.|$", layer) if layer])
        )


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


def tensors_of(graph: Graph, picks: Iterable[Pick]) -> list[int]:
    return sorted({graph.tensor_index(node) for pick in picks for node in _nodes(graph, pick)})


def operations_of(graph: Graph, picks: Iterable[Pick]) -> list[int]:
    return sorted({numbered(graph).producer[tensor] for tensor in tensors_of(graph, picks)})


def _nodes(graph: Graph, pick: Pick) -> list[NodeId]:
    """Text that is not an id is a pattern for one, which also finds the id 3 for a JSON key "3"."""
    if pick in numbered(graph).position:
        return [pick]
    pattern = pick if isinstance(pick, Matching) else Matching(id=str(pick))
    if nodes := pattern.nodes(graph):
        return nodes
    if pattern.layer is not None and not any(map(_layer, graph.operations)):
        raise OptionError(
            f"{pick!r} picks by layer, and no node has the attribute 'layer'. Pick by id or kind."
        )
    field, wanted = next(iter(pattern._given.items()))
    read = {"kind": _kind, "layer": _layer}.get(field, lambda node: node.label)
    known = list(dict.fromkeys(filter(None, map(read, graph.nodes if field == "id" else graph.operations))))
    raise OptionError(
        f"{pick!r} picks no node of the graph.{nearest_to(wanted, known)} Its "
        f"{'id' if field == 'backward' else field}s include {', '.join(known[:_SHOWN])}."
    )


def _any_fits(pattern: str | None, texts: list[str]) -> bool:
    return pattern is None or any(text == pattern or fnmatchcase(text, pattern) for text in texts)


def _dotted_parts(kind: str) -> list[str]:
    """Every run of parts of each name in it. Operations that were joined are listed with commas."""
    names = [name.split(".") for name in kind.split(", ")]
    return [".".join(x[i:j]) for x in names for i in range(len(x)) for j in range(i + 1, len(x) + 1)]


def _kind(operation: Node) -> str:
    stated = operation.extra.get("op") or operation.extra.get("kind")
    return str(stated) if stated else re.sub(r"_\d+(?=_|$)", "", operation.label)


def _layer(operation: Node) -> str:
    return str(operation.extra.get("layer") or "")
