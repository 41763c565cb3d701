"""A plan as the steps of a forward and of a backward pass."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat_opt.core.result import Result
from remat_opt.core.schedule import Step
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.capture import Joint, may_draw
from remat_opt.torch.traced.lowering import END, TURN, Lowered
from remat_opt.torch.traced.sizes import Values
from remat_opt.torch.traced.views import Views


@dataclass(frozen=True)
class Segment:
    """Consecutive steps, compiled together. The kernel takes one list: the symbols, flags and inputs."""

    kernel: Callable[[list[Any]], list[torch.Tensor]]
    symbols: list[int]
    flags: list[frozenset[int]]  # each is true if none of these results got a gradient
    inputs: list[fx.Node]
    freed: list[str]  # of the tensors that were resident before
    outputs: list[str]


class Program:
    """A plan, cut in two where the backward pass starts."""

    def __init__(
        self,
        joint: Joint,
        lowered: Lowered,
        plan: Result,
        values: Values,
        device: torch.device,
        settings: Settings,
    ) -> None:
        self.joint, self.lowered, self.plan, self.values = joint, lowered, plan, values
        self.device, self.page_directory = device, settings.page_directory
        self.runs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_strict = False  # the budget is for more than one plain step
        self.is_fused = False
        steps = list(plan.schedule or ())
        self.pages = plan.storage is not None or any(step.action == "page_out" for step in steps)
        gradients = {name for names in lowered.gradients.values() for name in names}
        # What a second backward pass finds of the first, unless there is room reserved for it.
        self.leftover = (
            0 if settings.accumulate_gradients else sum(lowered.graph.node(x).cost_ram for x in gradients)
        )
        turn = steps.index(Step("compute", TURN))
        # The two markers hold nothing, and paging what the caller holds would change nothing.
        idle = lowered.held | {TURN, END}
        self.passes = [
            [
                s
                for s in part
                if s.node not in idle or (s.action == "compute" and s.node in lowered.operations)
            ]
            for part in (steps[:turn], steps[turn + 1 :])
        ]
        self.forward: list[Step | Segment] = list(self.passes[0])
        self.backward: list[Step | Segment] = list(self.passes[1])
        runs = Counter(step.node for step in steps if step.action == "compute")
        self.replayed = {
            name for name, node in lowered.operations.items() if runs[name] > 1 and may_draw(node)
        }
        constant_tensors = [node for node, x in joint.constants.items() if isinstance(x, torch.Tensor)]
        self.views = Views(joint.module.graph.nodes, {*lowered.owned, *joint.inputs, *constant_tensors})
        later = {step.node for step in self.passes[1] if step.action == "compute"}
        self.read_later = {u for u, v in lowered.graph.edges if v in later or v == END}
        self.inputs_read_later = self._inputs_read_by([lowered.operations[str(name)] for name in later])

    def _inputs_read_by(self, operations: list[fx.Node]) -> list[fx.Node]:
        pending, seen = [source for node in operations for source in node.all_input_nodes], set()
        while pending:
            node = pending.pop()
            if node not in seen and node not in self.lowered.owned:
                seen.add(node)
                pending += node.all_input_nodes
        return [node for node in self.joint.inputs if node in seen]
