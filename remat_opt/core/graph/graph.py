"""The immutable graph that everything else takes."""

import hashlib
import json
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remat_opt._support.units import Budget, budget_bytes
from remat_opt.core.graph import structure, versions
from remat_opt.core.graph.indexed import IndexedGraph
from remat_opt.core.graph.node import (
    MAX_BYTES,
    Node,
    NodeId,
    node_from_record,
    node_to_record,
    read_bytes,
    read_unit,
)
from remat_opt.core.graph.spelling import EXTRA_REMEDY, EXTRAS, doubts, lost_edges, named_extras
from remat_opt.errors import GraphError

if TYPE_CHECKING:
    import networkx as nx

ATTRIBUTES: tuple[str, ...] = ("name", "fixed_ram", "order", "seconds_per_cost")


class Graph:
    """A DAG of operations and the tensors they produce. An edge `(u, v)` means that `v` reads `u`.

    `nodes` holds every tensor in the given order, each operation followed by its further results.
    Stored tensors come first, there and in `operations` and `order`, although they never run.
    `fixed_ram` is always resident. `seconds_per_cost` is the length of one unit of `cost_cpu`, if that is
    known: 1e-9 for nanoseconds. `extra` keeps attributes that remat_opt does not use.
    """

    name: str
    fixed_ram: int
    seconds_per_cost: float | None = None
    nodes: tuple[Node, ...]
    operations: tuple[Node, ...]
    extra: Mapping[str, Any]
    _indexed: IndexedGraph
    _whole: "Graph | None" = None  # the graph whose stored tensors this one counts as `fixed_ram`
    _model_path: Path | None = None  # of the model that it was read from; it is never saved

    def __init__(
        self,
        nodes: Iterable[Node],
        edges: Iterable[tuple[NodeId, NodeId]] = (),
        *,
        name: str = "",
        fixed_ram: int = 0,
        order: Sequence[NodeId] | None = None,
        extra: Mapping[str, Any] | None = None,
        seconds_per_cost: float | None = None,
    ) -> None:
        by_id = structure.index_nodes(nodes)
        reads = structure.collect_inputs(by_id, edges)
        versions.add_updated_inputs(by_id, reads)
        operations = structure.given_order(by_id, reads, order)
        versions.check_reads(by_id, reads, operations)
        results = {operation: [by_id[operation]] for operation in operations}
        for node in by_id.values():
            if node.produced_by is not None:
                results[node.produced_by].append(node)
        tensors = tuple(node for group in results.values() for node in group)
        fixed_ram = read_bytes("fixed_ram", fixed_ram)
        if fixed_ram + sum(node.cost_ram + node.workspace for node in tensors) > MAX_BYTES:
            raise GraphError(f"The sizes add up to over {MAX_BYTES:.3g} bytes. Check their unit.")
        position = {node.id: index for index, node in enumerate(tensors)}
        inputs = tuple(tuple(sorted(position[read] for read in reads[operation])) for operation in results)
        vars(self).update(
            name=str(name),
            fixed_ram=fixed_ram,
            seconds_per_cost=read_unit(seconds_per_cost),
            nodes=tensors,
            operations=tuple(group[0] for group in results.values()),
            extra=dict(extra or {}),
            _indexed=IndexedGraph(tensors, inputs),
        )

    @classmethod
    def from_networkx(cls, graph: "nx.DiGraph") -> "Graph":
        """Read a directed networkx graph whose nodes carry `cost_cpu` and `cost_ram`."""
        if not graph.is_directed():
            raise GraphError(
                "The networkx graph is undirected. Use a DiGraph, with edges from input to reader."
            )
        records = ({**attributes, "id": node} for node, attributes in graph.nodes(data=True))
        remedy = f"If it is just an extra, list it in graph.graph[{EXTRAS!r}]."
        return cls._from_records(records, graph.edges(), graph.graph, remedy)

    @classmethod
    def _from_records(
        cls,
        records: Iterable[Mapping[str, Any]],
        edges: Iterable[tuple[NodeId, NodeId]],
        attributes: Mapping[str, Any],
        remedy: str = EXTRA_REMEDY,
    ) -> "Graph":
        extra = {key: value for key, value in attributes.items() if value is not None}
        extras = named_extras(extra.pop(EXTRAS, None))
        known = {key: extra.pop(key) for key in ATTRIBUTES if key in extra}
        try:
            read_unit(known.get("seconds_per_cost"))
        except GraphError:  # a file of version 1 may use the name for something else
            if "seconds_per_cost" not in extras:
                raise
            extra["seconds_per_cost"] = known.pop("seconds_per_cost")
        graph = cls(map(node_from_record, records), edges, **known, extra=extra)
        for name, reason in graph._doubts(extras):
            raise GraphError(f"The attribute {name!r} would not be used: {reason} {remedy}")
        return graph

    def _doubts(self, extras: Container[str] = ()) -> Iterator[tuple[str, str]]:
        yield from doubts((x.extra for x in self.nodes), self.extra, self.seconds_per_cost, extras)
        yield from lost_edges(self.nodes, self.edges, extras)

    def to_networkx(self) -> "nx.DiGraph":
        """A new networkx graph with every attribute, its nodes in the given order."""
        import networkx as nx

        graph = nx.DiGraph()
        graph.graph.update(self._attributes())
        if doubted := dict(self._doubts()):
            graph.graph[EXTRAS] = ",".join(map(str, doubted))
        graph.add_nodes_from((record.pop("id"), record) for record in map(node_to_record, self.nodes))
        graph.add_edges_from(self.edges)
        return graph

    def _attributes(self) -> dict[str, Any]:
        unit = {} if self.seconds_per_cost is None else {"seconds_per_cost": self.seconds_per_cost}
        return {**self.extra, "name": self.name, "fixed_ram": self.fixed_ram, **unit}

    def with_order(self, order: Sequence[NodeId]) -> "Graph":
        """The same graph with another given order."""
        own: dict[str, Any] = {name: getattr(self, name) for name in ATTRIBUTES}
        graph = Graph(self.nodes, self.edges, **{**own, "order": order}, extra=self.extra)
        vars(graph)["_model_path"] = self._model_path
        return graph

    def _with_unit(self, seconds_per_cost: float | None) -> "Graph":
        graph = object.__new__(Graph)
        vars(graph).update(vars(self), seconds_per_cost=read_unit(seconds_per_cost))
        return graph

    def _with_amounts(self, changes: Callable[[Node], Mapping[str, Any]]) -> "Graph":
        """The same graph with other costs and sizes. They must be valid, since checking takes most time."""
        nodes = tuple(object.__new__(Node) for _ in self.nodes)
        for node, old in zip(nodes, self.nodes, strict=True):
            vars(node).update(vars(old), **changes(old))
        graph = object.__new__(Graph)
        vars(graph).update(
            name=self.name,
            fixed_ram=self.fixed_ram,
            seconds_per_cost=self.seconds_per_cost,
            nodes=nodes,
            operations=tuple(node for node in nodes if node.produced_by is None),
            extra=dict(self.extra),
            _indexed=IndexedGraph(nodes, self._reads),
        )
        return graph

    @cached_property
    def _with_stored_fixed(self) -> "Graph":
        """For schedules that do not page: the stored tensors take no bytes, and `fixed_ram` has theirs."""
        graph = self._with_amounts(lambda x: {"cost_ram": 0} if x.stored or x.updates is not None else {})
        vars(graph).update(
            fixed_ram=self.fixed_ram + self.stored_bytes, fingerprint=self.fingerprint, _whole=self
        )
        return graph

    @property
    def _reads(self) -> tuple[tuple[int, ...], ...]:
        return self._indexed.inputs[:-1]

    @cached_property
    def edges(self) -> tuple[tuple[NodeId, NodeId], ...]:
        pairs = zip(self.operations, self._reads, strict=True)
        return tuple(
            (self._indexed.ids[tensor], operation.id) for operation, read in pairs for tensor in read
        )

    @cached_property
    def order(self) -> tuple[NodeId, ...]:
        """The ids of the operations in the given order."""
        return tuple(operation.id for operation in self.operations)

    @cached_property
    def stored(self) -> tuple[NodeId, ...]:
        """The ids of the tensors whose home is the storage."""
        return self._indexed.ids[: self._indexed.stored_count]

    @cached_property
    def stored_bytes(self) -> int:
        """What those take together. A later version takes the place of the one before."""
        return sum(node.cost_ram for node in self.nodes[: len(self.stored)])

    @cached_property
    def base_cost(self) -> float:
        """The `cost_cpu` of running every operation once."""
        costs = [operation.cost_cpu for operation in self.operations]
        return sum(costs) if all(isinstance(cost, int) for cost in costs) else math.fsum(costs)

    @cached_property
    def base_peak(self) -> int:
        """The peak RAM of the given order with nothing recomputed or paged, `fixed_ram` included."""
        return self.fixed_ram + int(self._indexed.unplanned_ram.max())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides whether a schedule is valid: all but costs and labels."""
        nodes = [
            (node.id, node.cost_ram, node.workspace, node.output, node.recomputable, node.produced_by)
            for node in self.nodes
        ]
        facts: list[Any] = [self.fixed_ram, nodes, self._reads]
        if self.stored:  # the others keep the fingerprints that saved plans hold
            facts += [len(self.stored), [node.updates for node in self.nodes]]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def budget_bytes(self, budget: Budget) -> int:
        """A budget in bytes, `fixed_ram` included. A share is of the rest of `base_peak`."""
        if self._whole is not None:
            return self._whole.budget_bytes(budget)
        return budget_bytes(budget, self.fixed_ram, self.base_peak)

    def node(self, node: NodeId) -> Node:
        return self.nodes[self.tensor_index(node)]

    def tensor_index(self, node: NodeId) -> int:
        """The position of a node in `nodes`, which indexes `S` in the models."""
        if node not in self._indexed.position:
            raise GraphError(f"The graph has no node {node!r}. Its ids look like {self._indexed.ids[0]!r}.")
        return self._indexed.position[node]

    def operation_index(self, node: NodeId) -> int:
        """The position in `operations` of the node's producer, which indexes `R` in the models."""
        return int(self._indexed.arrays.producer[self.tensor_index(node)])

    def __len__(self) -> int:
        return len(self.nodes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        return (self.fixed_ram, self.nodes, self._reads) == (other.fixed_ram, other.nodes, other._reads)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Graph is immutable. Edit to_networkx() and build a new one from it.")

    def __repr__(self) -> str:
        operations = len(self.operations) - len(self.stored)
        return f"<Graph {self.name!r}: {operations:,} operations, {len(self.nodes):,} tensors>"


def numbered(graph: Graph) -> IndexedGraph:
    """The graph as algorithms see it. It is a function so that it stays off the public class."""
    return graph._indexed
