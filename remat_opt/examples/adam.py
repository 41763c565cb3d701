"""Turning a forward and backward pass into a whole training step."""

from collections.abc import Mapping
from dataclasses import replace

from remat_opt.core.graph import Graph, Node
from remat_opt.core.graph.roofline import estimate_seconds


def with_adam(graph: Graph, weight_bytes: Mapping[str, int]) -> Graph:
    """Each layer's weights and Adam's two moments become stored tensors, and leave `fixed_ram`.

    As in a plain training loop, the updates follow the backward pass, in the order of the layers. An
    operation that makes a weight's gradient runs once, since such a loop adds that to what it has.
    """
    once = {f"{layer}_grad" for layer in weight_bytes}
    nodes = [replace(node, recomputable=False) if node.id in once else node for node in graph.nodes]
    edges = list(graph.edges)
    for layer, size in weight_bytes.items():
        weight, moments, gradient, update = (
            f"{layer}_{x}" for x in ("weight", "moments", "weight_grad", "adam")
        )
        seconds = estimate_seconds(0, 7 * size)  # it reads four such tensors, and writes three
        nodes += [
            Node(weight, 0, size, stored=True),
            Node(moments, 0, 2 * size, stored=True),
            Node(gradient, 0, size, produced_by=f"{layer}_grad", backward=True),
            Node(update, seconds, size, updates=weight, backward=True),
            Node(f"{update}_moments", 0, 2 * size, produced_by=update, updates=moments, backward=True),
        ]
        edges += [(weight, layer), (gradient, update)]
        if graph.node(f"{layer}_grad").cost_ram:  # the weights are needed for the gradient of its inputs
            edges.append((weight, f"{layer}_grad"))
    fixed_ram = graph.fixed_ram - 2 * sum(weight_bytes.values())
    return Graph(nodes, edges, name=graph.name, fixed_ram=fixed_ram, seconds_per_cost=graph.seconds_per_cost)
