"""The cost of each node of the backward pass: known, measured aside now, or seen when the node first runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat_opt.torch.costs import Cost
from remat_opt.torch.planning.directions import Stop
from remat_opt.torch.private.modes import pop_dispatch_mode, push_dispatch_mode
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.runtime.table import AMPLE, Table
from remat_opt.torch.tape import gradients
from remat_opt.torch.tape.autograd_graph import Node
from remat_opt.torch.tape.catalog import Catalog
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.gradients import NodeCall, NodeCost, Observer
from remat_opt.torch.tape.saved import Saved
from remat_opt.torch.tensors import Layout

_INDICES = (torch.int32, torch.int64)
_MEASURING_ROOM = 3  # times the tensors of the node


class NodePricer:
    def __init__(
        self, catalog: Catalog, follower: Follower | None, capacity: float, *, may_run: bool
    ) -> None:
        self._catalog, self._follower, self._capacity, self._may_run = catalog, follower, capacity, may_run

    def price(self, node: Node, call: NodeCall, saved: Sequence[Saved]) -> tuple[NodeCost, bool]:
        """With whether it is a guess until the node is seen running."""
        catalog, table = self._catalog, self._catalog.table
        if call in catalog.nodes:
            return catalog.nodes[call], False
        cost = gradients.estimate(call) if table is None else None
        if table is not None:
            signature = call.signature
            may_run = self._may_run and gradients.has_no_effects(node) and all(call.saved)
            family = catalog.family(signature)
            cost = signature.scaled(family, exact=catalog.is_exact) if may_run else signature.nearest(family)
            if cost is None and may_run and (cost := self._measure(node, call, saved)) is not None:
                catalog.note(signature, cost, is_pytorchs=True)
        if cost is None:
            return gradients.resolve(call, gradients.estimate(call), catalog.device), True
        catalog.nodes[call] = gradients.resolve(call, cost, catalog.device)
        return catalog.nodes[call], False

    def _measure(self, node: Node, call: NodeCall, saved: Sequence[Saved]) -> Cost | None:
        follower = self._follower
        if follower is None:  # the node holds its own tensors
            return gradients.measure(node, call, self._catalog.meter())
        # A kernel that meets a made-up index may end a CUDA context, so those are rebuilt first.
        kinds = _INDICES + (torch.bool,) * call.name.startswith(("Index", "MaskedS"))
        values = {x: follower.restored(x) for x in saved if x.layout is not None and x.layout.dtype in kinds}
        follower.table.reduce_to(self._capacity - _MEASURING_ROOM * sum(call.sizes), may_page=False)
        values |= {x: self._real_or_made_up(x) for x in saved if x not in values}
        follower.stand_in = lambda x: values[x] if x in values else self._real_or_made_up(x)
        try:
            return gradients.measure(node, call, self._catalog.meter())
        finally:
            follower.stand_in = None

    def _real_or_made_up(self, saved: Saved) -> torch.Tensor:
        if saved.slot is None:  # FSDP has freed some weights by now
            is_freed = is_plain(saved.tensor) and not saved.tensor.untyped_storage().nbytes()
            return Layout.of(saved.tensor).made_up() if is_freed else saved.tensor
        assert saved.layout is not None
        assert self._follower is not None
        is_here = saved.slot.held is not None or saved.layout.dtype in _INDICES
        return self._follower.restored(saved) if is_here else saved.layout.made_up()


def observer_for(catalog: Catalog, forward_peak: int) -> Callable[[Stop, Table], Callable[[Any, Any], float]]:
    """For `Follower.watch_unknown`. What ends an observation returns by how much the node went over."""

    def begin(stop: Stop, table: Table) -> Callable[[Any, Any], float]:
        signature = stop.unknown.signature
        seen = signature.nearest(catalog.family(signature))
        # A node that nobody has seen run may need anything, as one with a large buffer of its own does.
        is_ample = AMPLE * (forward_peak + sum(stop.unknown.sizes)) < table.room()
        need = (0 if is_ample else math.inf) if seen is None else seen.workspace + sum(seen.sizes)
        table.reduce_to(table.room() - need if need < math.inf else -need, may_page=False)
        room, observer = table.capacity - table.gradients - table.used(), Observer(stop.unknown, table.device)
        push_dispatch_mode(observer)  # the engine removes it if the node fails

        def end(made: Any, incoming: Any) -> float:
            pop_dispatch_mode()
            cost = observer.finish(made, incoming)
            if seen is None:
                catalog.note(signature, cost, is_pytorchs=False)
            return cost.workspace + sum(cost.sizes) - room

        return end

    return begin
