"""A model's graph while it is being put together."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from remat_opt._support.files import PathLike
from remat_opt.core.graph import Graph, Node
from remat_opt.errors import GraphError
from remat_opt.io.program import ATTRIBUTE, Attributes, Call, Program, Source, Value


class DraftCall(NamedTuple):
    """Its arguments are whatever the reader knows tensors by, or None where one is left out."""

    operator: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attributes: Attributes


class Draft:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.fixed_ram = 0
        self.nodes: dict[str, Node] = {}
        self._calls: dict[str, DraftCall] = {}
        self._edges: list[tuple[str, str]] = []
        self._taken = set(taken)
        self._numbers: dict[str, int] = {}

    def new_id(self, wanted: str) -> str:
        """One that no other tensor has."""
        name = wanted
        while name in self._taken:
            self._numbers[wanted] = self._numbers.get(wanted, 1) + 1
            name = f"{wanted}_{self._numbers[wanted]}"
        self._taken.add(name)
        return name

    def add(
        self,
        results: Mapping[str, int],
        reads: Iterable[str],
        seconds: float,
        call: DraftCall,
        layer: str = "",
        **attributes: Any,
    ) -> None:
        """An operation with results of these sizes. What it reads of `fixed_ram` needs no edge."""
        first, *further = results
        self._calls[first] = call
        self._edges += [(name, first) for name in reads if name in self.nodes]
        labels = {"op": call.operator} | ({"layer": layer} if layer else {})
        node = self.nodes[first] = Node(first, seconds, results[first], **attributes, extra=labels)
        for name in further:
            self.nodes[name] = Node(name, 0, results[name], produced_by=first, backward=node.backward)

    def keep_to_the_end(self, name: str) -> None:
        if name in self.nodes:
            self.nodes[name] = replace(self.nodes[name], output=True)

    def program(
        self, source: Source, describe: Callable[[Any], Value], inputs: Iterable[Any], outputs: Iterable[Any]
    ) -> Program:
        numbers: dict[Value, int] = {}

        def numbered(keys: Iterable[Any]) -> list[Any]:
            return [None if key is None else numbers.setdefault(describe(key), len(numbers)) for key in keys]

        given = numbered(inputs)
        calls = {
            name: Call(call.operator, numbered(call.inputs), numbered(call.outputs), call.attributes)
            for name, call in self._calls.items()
        }
        returned = numbered(outputs)
        return Program(source, list(numbers), calls, given, returned)

    def graph(self, path: PathLike, program: Program, overrides: Mapping[str, Any]) -> Graph:
        """`overrides` replace the graph's attributes."""
        if not self.nodes:
            raise GraphError(
                "It computes nothing from its inputs, so there is nothing to plan. Check that it is the "
                "model meant."
            )
        graph = Graph(
            self.nodes.values(),
            self._edges,
            name=Path(Path(path).name.removesuffix(".gz")).stem,
            extra={ATTRIBUTE: json.dumps(program, separators=(",", ":"))},
            **{"fixed_ram": self.fixed_ram, "seconds_per_cost": 1, **overrides},
        )
        vars(graph)["_model_path"] = Path(path).absolute()
        return graph
