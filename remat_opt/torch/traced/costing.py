"""The cost of each traced operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from remat_opt.torch.costs import Cost, CostTable, Kernel, cost_table, estimate, measure
from remat_opt.torch.measuring import Meter
from remat_opt.torch.private.tracing import is_fake
from remat_opt.torch.settings import Settings
from remat_opt.torch.tensors import Layout, storage_bytes, tensors_in
from remat_opt.torch.traced.call import Call

_FUSED_SHARE = 0.3  # of its time alone: fused, an operation neither allocates nor goes to memory
_MOVES = ("_to_copy", "clone", "cat", "slice_backward", "embedding")
_REDUCTIONS = ("sum", "mean", "softmax", "_norm", "nll_loss")


def is_fusible(node: fx.Node) -> bool:
    """Whether Inductor writes the kernel itself, and can merge it with its neighbours."""
    name = node.target.overloadpacket.__name__
    is_simple = torch.Tag.pointwise in node.target.tags or any(part in name for part in _MOVES + _REDUCTIONS)
    return node.target.namespace == "aten" and (is_simple or name.endswith("u_backward"))


def costs_of(nodes: Sequence[fx.Node], call: Call, settings: Settings) -> dict[fx.Node, Cost]:
    has_values = not any(x.is_meta or is_fake(x) for x in call.tensors)
    if settings.costs == "measure" or (settings.costs is None and has_values):
        with Meter(call.device) as meter:
            table = cost_table(call.device)
            known: dict[str, Cost] = {}
            costs = {node: _measured(node, known, table, meter) for node in nodes}
        table.save()
    else:
        costs = {node: estimate(_kernel(node), node.meta.get("val")) for node in nodes}
    fused = filter(is_fusible, nodes) if settings.compile else ()
    return costs | {node: costs[node]._replace(seconds=_FUSED_SHARE * costs[node].seconds) for node in fused}


def _measured(node: fx.Node, known: dict[str, Cost], table: CostTable, meter: Meter) -> Cost:
    """`known` holds this trace's costs of the operators that the table does not take."""
    signature = repr(kernel := _kernel(node))
    cost = known.get(signature) or table.family(signature).get(())
    if cost is None:
        cost, expected = measure(kernel, meter), [*map(storage_bytes, tensors_in(node.meta.get("val")))]
        if len(cost.sizes) != len(expected):
            cost = Cost(cost.seconds, max(0, cost.workspace + sum(cost.sizes) - sum(expected)), expected)
        if node.target.namespace in ("aten", "prims"):
            table.add(signature, (), cost)
        else:
            known[signature] = cost
    return cost


def _kernel(node: fx.Node) -> Kernel:
    def describe(source: fx.Node) -> Any:
        x = source.meta.get("val")
        return Layout.of(x)._replace(offset=0) if isinstance(x, torch.Tensor) else x

    return Kernel(node.target, *fx.node.map_arg((node.args, node.kwargs), describe))
