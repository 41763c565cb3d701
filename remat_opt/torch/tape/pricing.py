"""Finding the cost of every call of a step, and measuring those that are new."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

import torch

from remat_opt.torch.measuring import Meter
from remat_opt.torch.planning import showing
from remat_opt.torch.tape import gradients
from remat_opt.torch.tape.autograd_graph import Node
from remat_opt.torch.tape.calls import Call, Calls
from remat_opt.torch.tape.cells import Cell, Saved
from remat_opt.torch.tape.gradients import NodeCall, NodeCost


class Pricer:
    """`make_room` is told the bytes of a call's tensors before it is measured."""

    def __init__(self, calls: Calls, device: torch.device, make_room: Callable[[int], None]) -> None:
        self._calls, self._device, self._make_room = calls, device, make_room
        self._exit = ExitStack()
        self._meter: Meter | None = None
        self.may_run_nodes = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()
        self._calls.is_exact = False
        if self._calls.table is not None:
            self._calls.table.save()

    def settle(self, examples: dict[Call, list[Cell | None]]) -> None:
        """Price the forward pass. `examples` has the given cell, if any, of each tensor argument."""
        for call in self._calls.unmeasured(examples):
            # FSDP has freed some weights by now.
            weights = [x.held if x and x.held and x.held.nbytes() >= x.size else None for x in examples[call]]
            self._calls.measure(call, self._meter_for(call.footprint), weights)

    def price(self, node: Node, call: NodeCall, saved: Sequence[Saved]) -> tuple[NodeCost, bool]:
        """The cost of a node of the backward pass, and whether it is a guess until it is seen running."""
        known, table = self._calls.gradients, self._calls.table
        if call in known:
            return known[call], False
        cost = gradients.estimate(call) if table is None else None
        if table is not None:
            signature = call.signature
            may_run = self.may_run_nodes and gradients.has_no_effects(node) and all(call.saved)
            cost = signature.scaled(table.family(signature.family), exact=may_run and self._calls.is_exact)
            if cost is None and may_run:
                cost = gradients.measure(node, call, saved, self._meter_for(sum(call.sizes)))
                if cost is not None:
                    table.add(signature.family, signature.dimensions, cost)
        if cost is None:
            return gradients.resolve(call, gradients.estimate(call), self._device), True
        known[call] = gradients.resolve(call, cost, self._device)
        return known[call], False

    def _meter_for(self, size: int) -> Meter:
        self._make_room(size)
        if self._meter is None:
            self._exit.enter_context(showing("measuring new operations"))
            self._meter = self._exit.enter_context(Meter(self._device))
        return self._meter
