"""From the joint graph to a `Graph`: views dissolve into the tensors that own their storage."""

import operator
from dataclasses import dataclass, replace

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from remat_opt.core.graph import Graph, Node
from remat_opt.torch.costs import Cost
from remat_opt.torch.devices import library_bytes
from remat_opt.torch.generators import STATE_BYTES
from remat_opt.torch.private.operators import operator_of, schema_of
from remat_opt.torch.tensors import storage_bytes, tensors_in
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import Joint, has_effect, is_random, may_draw
from remat_opt.torch.traced.costing import estimated_costs, fused_cost, measured_costs
from remat_opt.torch.traced.origins import site_of
from remat_opt.torch.traced.sizes import is_size

# Node names that no traced operation can have.
TURN = "<backward starts>"
END = "<gradients are stored>"


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    operations: dict[str, fx.Node]
    results: dict[str, list[str | None]]  # by operation: a tensor's id for each thing that it returns
    owned: dict[fx.Node, str]  # the nodes that are a tensor of the graph, and no view
    held: set[str]  # the tensors that the caller holds, whatever the plan does
    gradients: dict[int, list[str]]  # by input: the tensors that own its gradient's storage


def lower(
    joint: Joint, call: Call, *, measured: bool, reserve: int, pages: bool, reorders: bool, fused: bool
) -> Lowered:
    nodes = list(joint.module.graph.nodes)
    tangents = list(joint.tangents.values())
    owners, owned, results = _find_owners(nodes, tangents)
    operations = {node.name: node for node in nodes if node.name in results}
    work = list(operations.values())
    costs = dict(
        zip(work, measured_costs(work, call.device) if measured else estimated_costs(work), strict=True)
    )
    if fused:
        costs = {node: fused_cost(node, cost) for node, cost in costs.items()}

    def reads(sources: list[fx.Node]) -> list[str]:
        return [tensor for source in sources for tensor in owners.get(source, ())]

    returned = reads([*joint.results, *joint.updates.values()])
    held = {*reads(joint.results), *reads(tangents)}
    gradients = reads(list(joint.gradients.values()))
    tensors: list[Node] = []
    edges = [(tensor, TURN) for tensor in returned] + [(tensor, END) for tensor in gradients]
    backward = False
    for node in nodes:
        if node is tangents[0]:
            backward = True
            tensors.append(Node(TURN, 0, 0, backward=True, recomputable=False, extra=_names("", TURN)))
            tensors += [
                Node(
                    x.name,
                    0,
                    storage_bytes(x.meta["val"]),
                    backward=True,
                    produced_by=TURN,
                    extra=_names(site_of(joint.results[i]).layer, x.name),
                )
                for i, x in joint.tangents.items()
            ]
        if node.name in results:
            once = node in joint.snapshots or not held.isdisjoint(results[node.name])
            # A rerun replays the generator's state, but first runs must draw in their order.
            once |= has_effect(node) and (reorders or not may_draw(node) or not results[node.name])
            once |= (
                operator_of(node.target).races(
                    node.args, node.kwargs, on_accelerator=call.device.type != "cpu"
                )
                and not backward
            )
            tensors += _operation(node, results[node.name], costs[node], backward=backward, once=once)
            edges += [(tensor, node.name) for tensor in reads(node.all_input_nodes)]
    copied = _copied_bytes(joint)
    tensors.append(
        Node(END, 0, 0, workspace=copied, backward=True, recomputable=False, extra=_names("", END))
    )

    outputs = held.union(gradients)
    tensors = [replace(node, output=True) if node.id in outputs else node for node in tensors]
    constants = [x for node in nodes if node.op == "get_attr" for x in tensors_in(node.meta.get("val"))]
    given = [node.meta["val"] for node in joint.inputs]
    fixed_ram = (
        reserve + call.others + library_bytes(call.device) + sum(x.nbytes for x in [*given, *constants])
    )
    if pages:  # paging out what the caller holds would free nothing
        fixed_ram += sum(node.cost_ram for node in tensors if node.id in held)
        tensors = [replace(node, cost_ram=0) if node.id in held else node for node in tensors]
    graph = Graph(tensors, edges, name=call.source.name, fixed_ram=fixed_ram, seconds_per_cost=1.0)
    return Lowered(
        graph, operations, results, owned, held, {i: reads([x]) for i, x in joint.gradients.items()}
    )


def _find_owners(
    nodes: list[fx.Node], tangents: list[fx.Node]
) -> tuple[dict[fx.Node, list[str]], dict[fx.Node, str], dict[str, list[str | None]]]:
    """The tensors whose storage each node uses; the nodes that own one; and each operation's results."""
    owners: dict[fx.Node, list[str]] = {}
    owned: dict[fx.Node, str] = {}
    results: dict[str, list[str | None]] = {}
    for node in nodes:
        if node.op != "call_function" or is_size(node):
            continue
        sources, value = node.all_input_nodes, node.meta.get("val")
        if any(tensor.layout != torch.strided for tensor in tensors_in(value)):
            raise site_of(node).refusal(
                f"{node.target} makes a sparse tensor, whose size is unknown", "Use sparse=False"
            )
        if node in tangents:
            owned[node] = node.name
        elif node.target is operator.getitem and sources[0].name in results:
            if (tensor := results[sources[0].name][node.args[1]]) is not None:
                owned[node] = tensor
        elif node.target is operator.getitem or _is_view(node):
            owners[node] = [tensor for source in sources for tensor in owners.get(source, ())]
        else:
            _require_pure(node)
            parts = value if isinstance(value, list | tuple) else [value]
            present = [index for index, part in enumerate(parts) if isinstance(part, torch.Tensor)]
            names = {index: f"{node.name}.{index}" for index in present[1:]} | dict.fromkeys(
                present[:1], node.name
            )
            results[node.name] = [names.get(index) for index in range(len(parts))]
            if isinstance(value, torch.Tensor):
                owned[node] = node.name
        if node in owned:
            owners[node] = [owned[node]]
    return owners, owned, results


def _is_view(node: fx.Node) -> bool:
    def storages(value: object) -> set[StorageWeakRef]:
        return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors_in(value)}

    # Some views' fake results do not share storage, and some that share it are not declared.
    if getattr(node.target, "is_view", False) or "unsafe_split" in str(node.target):
        return True
    made = storages(node.meta.get("val"))
    return bool(made) and made <= storages([source.meta.get("val") for source in node.all_input_nodes])


def _require_pure(node: fx.Node) -> None:
    schema = schema_of(node.target)
    if schema is None or schema.is_mutable:
        raise site_of(node).refusal(
            f"the operation {node.target} changes a tensor in place, or is no plain operation",
            "Register the tensors that the model changes as buffers",
        )


def _operation(
    node: fx.Node, results: list[str | None], cost: Cost, *, backward: bool, once: bool
) -> list[Node]:
    if backward and is_random(node) and "attention" not in str(node.target):  # whose gradient reuses a seed
        raise site_of(node).refusal(
            f"the backward pass draws random numbers ({node.target}), as under torch.utils.checkpoint",
            "Switch the model's own checkpointing off",
        )
    ids = [tensor for tensor in results if tensor is not None]
    sizes = cost.sizes or [0]
    workspace = cost.workspace + (STATE_BYTES if may_draw(node) else 0)
    layer = site_of(node).layer
    first = Node(
        node.name,
        cost.seconds,
        sizes[0],
        workspace=workspace,
        backward=backward,
        recomputable=not once,
        extra={"op": str(node.target), **_names(layer, node.name)},
    )
    others = zip(ids[1:], sizes[1:], strict=True)
    return [
        first,
        *(
            Node(tensor, 0, size, backward=backward, produced_by=node.name, extra=_names(layer, tensor))
            for tensor, size in others
        ),
    ]


def _names(layer: str, tensor: str) -> dict[str, str]:
    return {"layer": layer, "name": f"{layer}/{tensor}" if layer else tensor}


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
