"""From the joint graph to a `Graph`: views dissolve into the tensors that own their storage."""

import operator
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from remat_opt.core.graph import Graph, Node
from remat_opt.frontends.planner import Planner
from remat_opt.torch.costs import Cost
from remat_opt.torch.devices import library_bytes
from remat_opt.torch.generators import STATE_BYTES
from remat_opt.torch.private.operators import operator_of, schema_of
from remat_opt.torch.settings import Settings
from remat_opt.torch.tensors import storage_bytes, tensors_in
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.costing import costs_of
from remat_opt.torch.traced.joint import Joint, has_effect, is_random, may_draw
from remat_opt.torch.traced.origins import site_of
from remat_opt.torch.traced.sizes import Values, fixed_sizes

# Node names that no traced operation can have.
TURN = "<backward starts>"
END = "<gradients are stored>"


class Lowered:
    """A trace's graph for calls up to the sizes `values`, with `extra` bytes set aside."""

    def __init__(
        self, joint: Joint, call: Call, settings: Settings, planner: Planner, values: Values, extra: int
    ) -> None:
        self.joint, self.device, self.settings = joint, call.device, settings
        self.values, self.extra = values, extra
        self.operations: dict[str, fx.Node] = {}
        self.results: dict[str, list[str | None]] = {}  # by operation: a tensor for each thing it returns
        self.owned = {x: x.name for x in joint.tangents.values()}  # the nodes that are a tensor, and no view
        self._viewed: dict[fx.Node, list[str]] = {}
        self.programs: list[Any] = []  # for the call as a step of its own, once it is planned
        with fixed_sizes(joint.graph, joint.sizes.bound_to(values)) if values else nullcontext():
            for node in joint.graph.nodes:
                if node.op == "call_function" and "size" not in node.meta and node not in self.owned:
                    self._sort(node)
            # The caller holds these, whatever the plan does.
            self.held = set(self.reads([*joint.results, *joint.tangents.values()]))
            self.gradients = self.reads(joint.gradients.values())
            self.graph = self._graph(call, planner)

    def reads(self, nodes: Iterable[fx.Node]) -> list[str]:
        """The tensors whose storage they use."""
        return [y for x in nodes for y in ([self.owned[x]] if x in self.owned else self._viewed.get(x, ()))]

    def _sort(self, node: fx.Node) -> None:
        """As a result of an operation, a view or an operation."""
        sources, value, schema = node.all_input_nodes, node.meta.get("val"), schema_of(node.target)
        if any(tensor.layout != torch.strided for tensor in tensors_in(value)):
            problem = f"{node.target} makes a sparse tensor, whose size is unknown"
            raise site_of(node).refusal(problem, "Use sparse=False")
        if node.target is operator.getitem and sources[0].name in self.results:
            if (tensor := self.results[sources[0].name][node.args[1]]) is not None:
                self.owned[node] = tensor
        elif node.target is operator.getitem or _is_view(node):
            self._viewed[node] = self.reads(sources)
        elif schema is None or schema.is_mutable:
            problem = f"the operation {node.target} changes a tensor in place, or is no plain operation"
            raise site_of(node).refusal(problem, "Register the tensors that the model changes as buffers")
        else:
            parts = value if isinstance(value, list | tuple) else [value]
            present = [index for index, part in enumerate(parts) if isinstance(part, torch.Tensor)]
            names = {i: node.name if i == present[0] else f"{node.name}.{i}" for i in present}
            self.operations[node.name], self.results[node.name] = node, [*map(names.get, range(len(parts)))]
            if isinstance(value, torch.Tensor):
                self.owned[node] = node.name

    def _graph(self, call: Call, planner: Planner) -> Graph:
        joint, costs = self.joint, costs_of([*self.operations.values()], call, self.settings)
        edges = [(tensor, TURN) for tensor in self.reads([*joint.results, *joint.updates.values()])]
        edges += [(tensor, END) for tensor in self.gradients]
        tensors, backward, first_tangent = list[Node](), False, next(iter(joint.tangents.values()))
        for node in joint.graph.nodes:
            if node is first_tangent:
                backward = True
                tensors.append(_node(TURN, "", backward=True, recomputable=False))
                for i, x in joint.tangents.items():
                    layer, size = site_of(joint.results[i]).layer, storage_bytes(x.meta["val"])
                    tensors.append(_node(x.name, layer, size, backward=True, produced_by=TURN))
            if node in costs:
                tensors += self._operation(node, costs[node], backward=backward, reorders=planner.reorders)
                edges += [(tensor, node.name) for tensor in self.reads(node.all_input_nodes)]
        tensors.append(_node(END, "", workspace=_copied_bytes(joint), backward=True, recomputable=False))
        outputs = self.held.union(self.gradients)
        tensors = [replace(node, output=True) if node.id in outputs else node for node in tensors]
        given = tensors_in([node.meta.get("val") for node in (*joint.inputs, *joint.constants)])
        fixed_ram = sum(x.nbytes for x in given) + call.unread_bytes + library_bytes(self.device)
        fixed_ram += self.extra + self.settings.reserved_bytes(sum(x.nbytes for x in call.trained))
        if planner.pages:  # paging out what the caller holds would free nothing
            fixed_ram += sum(node.cost_ram for node in tensors if node.id in self.held)
            tensors = [replace(node, cost_ram=0) if node.id in self.held else node for node in tensors]
        name = type(call.model).__name__
        return Graph(tensors, edges, name=name, fixed_ram=fixed_ram, seconds_per_cost=1.0)

    def _operation(self, node: fx.Node, cost: Cost, *, backward: bool, reorders: bool) -> list[Node]:
        results, site, on_accelerator = self.results[node.name], site_of(node), self.device.type != "cpu"
        if backward and is_random(node) and "attention" not in str(node.target):  # which reuses a seed
            problem = f"the backward pass draws random numbers ({node.target})"
            raise site.refusal(problem, "Draw them in the forward pass")
        once = node in self.joint.snapshots or not self.held.isdisjoint(results)
        # A rerun replays the generator's state, but first runs must draw in their order.
        once |= has_effect(node) and (reorders or not may_draw(node) or not results)
        races = operator_of(node.target).races(node.args, node.kwargs, on_accelerator=on_accelerator)
        size, *sizes = cost.sizes or [0]
        workspace = cost.workspace + (STATE_BYTES if may_draw(node) else 0)
        first = _node(node.name, site.layer, size, backward=backward, workspace=workspace)
        extra, once = {"op": str(node.target), **first.extra}, once or (races and not backward)
        others = zip([*filter(None, results)][1:], sizes, strict=True)
        rest = [_node(name, site.layer, n, backward=backward, produced_by=node.name) for name, n in others]
        return [replace(first, cost_cpu=cost.seconds, recomputable=not once, extra=extra), *rest]


def _node(name: str, layer: str, size: int = 0, **fields: Any) -> Node:
    return Node(name, 0, size, extra={"layer": layer, "name": f"{layer}/{name}" if layer else name}, **fields)


def _is_view(node: fx.Node) -> bool:
    """Some views' fake results do not share storage, and some that share it are not declared."""
    made, read = (
        {StorageWeakRef(x.untyped_storage()) for x in tensors_in([each.meta.get("val") for each in nodes])}
        for nodes in ([node], node.all_input_nodes)
    )
    is_declared = getattr(node.target, "is_view", False) or "unsafe_split" in str(node.target)
    return is_declared or (bool(made) and made <= read)


def _copied_bytes(joint: Joint) -> int:
    """Autograd copies a gradient that two inputs share, or that is laid out unlike its input."""
    seen, shared, largest = set(), 0, 0
    for position, node in joint.gradients.items():
        gradient, source = node.meta["val"], joint.inputs[position].meta["val"]
        storage, size = StorageWeakRef(gradient.untyped_storage()), source.nbytes
        strides = zip(source.shape, source.stride(), gradient.stride(), strict=True)
        if storage in seen or storage_bytes(gradient) < size:
            shared += size
        elif any(length > 1 and wanted != given for length, wanted, given in strides):
            largest = max(largest, size)
        seen.add(storage)
    return shared + largest
