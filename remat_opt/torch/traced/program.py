"""A trace's plan as calls over numbered slots, with the instructions of its forward and its backward pass."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat_opt.core.result import Result
from remat_opt.core.schedule import Step
from remat_opt.torch.runtime.slots import COMPUTE, PAGE_IN, PAGE_OUT, Argument, Call, Instruction, Several
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.capture import Joint, may_draw
from remat_opt.torch.traced.lowering import END, TURN, Lowered
from remat_opt.torch.traced.sizes import Values
from remat_opt.torch.traced.views import Views

_ACTIONS = {"page_out": PAGE_OUT, "page_in": PAGE_IN}


@dataclass(frozen=True)
class Segment(Argument):
    """Consecutive steps, compiled together. It builds its kernel's one list: the symbols, flags and inputs."""

    kernel: Callable[[list[Any]], list[torch.Tensor]]
    symbols: list[int]
    flags: list[frozenset[int]]  # each is true if none of these results got a gradient
    inputs: list[fx.Node]
    freed: list[str]  # of the tensors that were resident before
    outputs: list[str]

    def build(self, run: Any) -> list[Any]:
        return run.arguments_of(self)


@dataclass(frozen=True)
class _Value(Argument):
    node: fx.Node

    def build(self, run: Any) -> Any:
        return run.value(self.node)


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
        self.numbers = {str(node.id): number for number, node in enumerate(lowered.graph.nodes)}
        self.calls: list[Call | None] = [None] * len(self.numbers)  # by slot
        for name, node in lowered.operations.items():
            call = self._call(node.target, node.args, lowered.results[name], name)
            call.kwargs = {key: _argument(x) for key, x in node.kwargs.items()}
            for number in call.numbers:
                self.calls[number] = call
        self.forward, self.backward = map(self.instructions, self.passes)
        runs = Counter(step.node for step in steps if step.action == "compute")
        self.replayed = [
            name for name, node in lowered.operations.items() if runs[name] > 1 and may_draw(node)
        ]
        constant_tensors = [node for node, x in joint.constants.items() if isinstance(x, torch.Tensor)]
        self.views = Views(joint.module.graph.nodes, {*lowered.owned, *joint.inputs, *constant_tensors})
        later = {step.node for step in self.passes[1] if step.action == "compute"}
        self.read_later = {u for u, v in lowered.graph.edges if v in later or v == END}
        self.inputs_read_later = self._inputs_read_by([lowered.operations[str(name)] for name in later])

    def _call(self, func: Any, args: Sequence[Any], results: Sequence[str | None], name: str) -> Call:
        call = Call()
        call.func, call.args = func, [*map(_argument, args)]
        call.positions = [position for position, x in enumerate(results) if x is not None] or [0]
        call.numbers = [self.numbers[x] for x in results if x is not None] or [self.numbers[name]]
        return call

    def instructions(self, steps: Sequence[Step | Segment]) -> list[Instruction]:
        found = []
        for step in steps:
            if isinstance(step, Segment):  # a slot of its own, which never gets a value, leads to its call
                name = f"<segment {len(self.calls)}>"
                self.numbers[name] = len(self.calls)
                self.calls.append(call := self._call(step.kernel, [step], [*step.outputs, name], name))
                found.append(Instruction(COMPUTE, call.numbers))
            elif step.action == "free":
                found.append(Instruction(COMPUTE, (), [self.numbers[str(step.node)]]))
            elif step.action == "compute":
                found.append(Instruction(COMPUTE, self.calls[self.numbers[str(step.node)]].numbers))  # type: ignore[union-attr]
            else:
                found.append(Instruction(_ACTIONS[step.action], [self.numbers[str(step.node)]]))
        return found

    def _inputs_read_by(self, operations: list[fx.Node]) -> list[fx.Node]:
        pending, seen = [source for node in operations for source in node.all_input_nodes], set()
        while pending:
            node = pending.pop()
            if node not in seen and node not in self.lowered.owned:
                seen.add(node)
                pending += node.all_input_nodes
        return [node for node in self.joint.inputs if node in seen]


def _argument(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return Several(list, [*map(_argument, x)])
    return _Value(x) if isinstance(x, fx.Node) else x
