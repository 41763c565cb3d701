"""A trace's plan as calls over numbered slots, and the instructions of its two passes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from remat_opt.core.result import Result
from remat_opt.core.schedule import Step
from remat_opt.torch.runtime import slots
from remat_opt.torch.runtime.slots import Argument, Call, Instruction, Several, built
from remat_opt.torch.traced.joint import may_draw
from remat_opt.torch.traced.lowering import END, TURN, Lowered

_ACTIONS = {"compute": slots.COMPUTE, "page_out": slots.PAGE_OUT, "page_in": slots.PAGE_IN}


class _Value(Argument):
    """A node's value in a scope, which has a `tensor` for each name and a `size` for each formula.

    A view is built anew for each use, so that none keeps its storage alive. A chain of them takes one call
    once its layout is learnt, from real tensors, whose strides may differ from the traced ones.
    """

    def __init__(self, node: fx.Node, program: "Program") -> None:
        self._node, self.name = node, program.lowered.owned.get(node, node.name)
        self._is_stored = self.name in program.numbers
        self._layout: tuple[Any, Any] = None, None  # the root's, and its own
        is_view = not self._is_stored and "size" not in node.meta and node.meta.get("val") is not None
        self._view = program.call_of(node.target, node.args, node.kwargs) if is_view else None
        sources = [program.argument(x) for x in node.all_input_nodes] if is_view else []
        self.roots: list[_Value] = [self] if self._is_stored else [y for x in sources for y in x.roots]
        self.like = node.meta.get("val")

    def build(self, scope: Any) -> Any:
        if self._is_stored:
            return scope.tensor(self.name)
        if self._view is None:
            return scope.size(self._node.meta.get("size"))
        if not scope.repeats_layouts or len(self.roots) != 1:
            return evaluate(self._view, scope)
        base = self.roots[0].build(scope)
        if self._layout[0] == (key := (base.stride(), base.storage_offset())):
            return base.as_strided(*self._layout[1])
        view = evaluate(self._view, scope)
        if isinstance(view, torch.Tensor) and _content(view) == _content(base):
            self._layout = key, (view.shape, view.stride(), view.storage_offset())
        return view


def _content(x: torch.Tensor) -> tuple[object, ...]:
    return id(x.untyped_storage()), x.dtype, x.is_conj(), x.is_neg()


def evaluate(call: Call, scope: Any) -> Any:
    return call.func(*built(call.args, scope), **{k: built([x], scope)[0] for k, x in call.kwargs.items()})


class Program:
    """A plan, cut in two where the backward pass starts. Inputs and constants have slots too."""

    def __init__(self, lowered: Lowered, plan: Result) -> None:
        self.lowered, self.joint, self.plan, self.is_fused = lowered, lowered.joint, plan, False
        steps, operations = list(plan.schedule or ()), lowered.operations
        self.pages = plan.storage is not None or any(step.action == "page_out" for step in steps)
        given = (*self.joint.inputs, *self.joint.constants)
        names = [*(x.id for x in lowered.graph.nodes), *(x.name for x in given)]
        self.numbers = {str(name): number for number, name in enumerate(names)}
        self.calls: dict[int, Call] = {}  # by slot
        self._values: dict[fx.Node, _Value] = {}
        for name, node in operations.items():
            self.add(name, self.call_of(node.target, node.args, node.kwargs), lowered.results[name])
        # The two markers hold nothing, and paging what the caller holds would change nothing.
        idle, turn = lowered.held | {TURN, END}, steps.index(Step("compute", TURN))
        self.passes = [
            [x for x in part if x.node not in idle or (x.action == "compute" and x.node in operations)]
            for part in (steps[:turn], steps[turn:])
        ]
        self.forward, self.backward = ([*map(self.instruction, x)] for x in self.passes)
        runs = Counter(str(name) for action, name in steps if action == "compute")
        self.replayed = [name for name, node in operations.items() if runs[name] > 1 and may_draw(node)]
        later = (operations[str(name)] for action, name in self.passes[1] if action == "compute")
        sources = [*(x for node in later for x in node.all_input_nodes), *self.joint.gradients.values()]
        self.read_later = {x.name for x in self.roots(sources)}

    def argument(self, x: Any) -> Any:
        if isinstance(x, fx.Node):
            return self._values.get(x) or self._values.setdefault(x, _Value(x, self))
        return Several(list, [*map(self.argument, x)]) if isinstance(x, list | tuple) else x

    def roots(self, nodes: Iterable[fx.Node]) -> list[Any]:
        """The values that own their storage."""
        return [root for node in nodes for root in self.argument(node).roots]

    def call_of(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = Call()
        call.func, call.args = func, [*map(self.argument, args)]
        call.kwargs = {key: self.argument(x) for key, x in kwargs.items()}
        return call

    def add(self, name: str, call: Call, results: Sequence[str | None]) -> None:
        """The slot `name` leads to the call, even if it gets no value."""
        own = self.numbers.setdefault(name, len(self.numbers))
        call.positions = [position for position, x in enumerate(results) if x is not None] or [0]
        call.numbers = [self.numbers[x] for x in results if x is not None] or [own]
        for number in call.numbers:
            self.calls.setdefault(number, call)

    def instruction(self, step: Step) -> Instruction:
        number = self.numbers[str(step.node)]
        if step.action == "free":
            return Instruction(slots.COMPUTE, (), [number])
        numbers = self.calls[number].numbers if step.action == "compute" else [number]
        return Instruction(_ACTIONS[step.action], numbers)
