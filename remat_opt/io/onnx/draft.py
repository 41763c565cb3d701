"""A graph while it is being put together."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from remat_opt.core.graph import Graph, Node
from remat_opt.errors import GraphError


class Draft:
    def __init__(self, taken: Iterable[str]) -> None:
        self.fixed_ram = 0
        self.nodes: dict[str, Node] = {}
        self._edges: list[tuple[str, str]] = []
        self._taken = set(taken)

    def new_id(self, wanted: str) -> str:
        """An id for a tensor that the file does not have."""
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name

    def add(
        self, results: Mapping[str, int], reads: Iterable[str], seconds: float, **attributes: Any
    ) -> None:
        """An operation with results of these sizes. What it reads of `fixed_ram` needs no edge."""
        first, *further = results
        self._edges += [(name, first) for name in reads if name in self.nodes]
        node = self.nodes[first] = Node(first, seconds, results[first], **attributes)
        for name in further:
            self.nodes[name] = Node(name, 0, results[name], produced_by=first, backward=node.backward)

    def keep_to_the_end(self, name: str) -> None:
        if name in self.nodes:
            self.nodes[name] = replace(self.nodes[name], output=True)

    def graph(self, name: str) -> Graph:
        if not self.nodes:
            raise GraphError(
                "It computes nothing from its inputs, so there is nothing to plan. Check that it is the "
                "model meant."
            )
        return Graph(
            self.nodes.values(), self._edges, name=name, fixed_ram=self.fixed_ram, seconds_per_cost=1
        )
