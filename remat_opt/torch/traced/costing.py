"""The cost of each traced operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from remat_opt.torch.costs import Cost, Kernel, cost_table, estimate, measure
from remat_opt.torch.measuring import Meter
from remat_opt.torch.tensors import Layout, storage_bytes, tensors_in

_FUSED_SHARE = 0.3  # of its time alone: fused, an operation neither allocates nor goes to memory
_ALSO_FUSED = (
    "_to_copy",
    "clone",
    "cat",
    "sum",
    "mean",
    "softmax",
    "_norm",
    "slice_backward",
    "embedding",
    "nll_loss",
)


def is_fusible(node: fx.Node) -> bool:
    """Whether Inductor writes the kernel itself, and can merge it with its neighbours."""
    name = node.target.overloadpacket.__name__
    is_simple = torch.Tag.pointwise in node.target.tags or any(part in name for part in _ALSO_FUSED)
    return node.target.namespace == "aten" and (is_simple or name.endswith("u_backward"))


def fused_cost(node: fx.Node, cost: Cost) -> Cost:
    return cost._replace(seconds=_FUSED_SHARE * cost.seconds) if is_fusible(node) else cost


def estimated_costs(nodes: Sequence[fx.Node]) -> list[Cost]:
    return [estimate(_kernel(node), node.meta.get("val")) for node in nodes]


def measured_costs(nodes: Sequence[fx.Node], device: torch.device) -> list[Cost]:
    """Run each distinct operation, unless the cache has it."""
    table, costs = cost_table(device), []
    with Meter(device) as meter:
        for node in nodes:
            kernel = _kernel(node)
            signature = repr(kernel)
            if not table.family(signature):
                cost = measure(kernel, meter)
                expected = [storage_bytes(x) for x in tensors_in(node.meta.get("val"))]
                if len(cost.sizes) != len(expected):
                    workspace = max(0, cost.workspace + sum(cost.sizes) - sum(expected))
                    cost = Cost(cost.seconds, workspace, expected)
                table.add(signature, (), cost)
            costs.append(table.family(signature)[()])
    table.save()
    return costs


def _kernel(node: fx.Node) -> Kernel:
    def describe(source: fx.Node) -> Any:
        x = source.meta.get("val")  # None for a generator, which costs the same as the default one
        return Layout.of(x)._replace(offset=0) if isinstance(x, torch.Tensor) else x

    return Kernel(node.target, *fx.node.map_arg((node.args, node.kwargs), describe))
