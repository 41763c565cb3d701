"""A call of a program as one autograd function."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from remat_opt._support.units import format_bytes
from remat_opt.errors import TraceError
from remat_opt.torch.generators import Seeds
from remat_opt.torch.messages import warn
from remat_opt.torch.private.autograd import keeps_graph
from remat_opt.torch.private.tensors import is_plain, version_of
from remat_opt.torch.seals import Seal
from remat_opt.torch.traced.origins import Refusal
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.run import Run
from remat_opt.torch.traced.sizes import Values

_MODIFIED = "A parameter, argument or result was modified by an inplace operation before backward."


class Invocation:
    """A call, from its forward pass to its last backward pass.

    If it `is_strict`, the budget is for more than one plain step. One with `make_room` can give up its
    tensors. That is called before a backward pass, and then names a program to make them again by.
    """

    def __init__(self, program: Program, values: Values, *, is_strict: bool = False) -> None:
        self.program, self._values, self._is_strict = program, values, is_strict
        self.make_room: Callable[[], Program | None] | None = None
        self.run: Run | None = None  # also once it has given up
        self.is_finished = False

    @property
    def bytes(self) -> int:
        return 0 if self.run is None else self.run.bytes

    def apply(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """What Dynamo's graph would return."""
        joint = self.program.joint
        returned = list(_Planned.apply(self, *joint.sizes.as_traced(tensors)))
        for position, number in joint.outline.numbers.items():
            returned.insert(position, joint.sizes.bound_to(self._values)(number))
        return returned

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        program = self.program
        if self.make_room is not None:
            self._seeds = Seeds(program.lowered.device, everything=True)
            self._inputs = self._apart(inputs)
            self._inputs_moved = _watch(self._inputs)
        self.run = run = Run(program, self._values)
        results = run.forward(inputs)
        shared = program.read_later & program.lowered.held.union(node.name for node in program.joint.inputs)
        self._shared_moved = _watch(x for name in shared if (x := run.slots[name].held) is not None)
        return results

    def _apart(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """With a copy of each that a forward pass changes."""
        return [x.clone() if i in self.program.joint.updates else x for i, x in enumerate(inputs)]

    def give_up(self) -> None:
        has_generator = any(isinstance(x, torch.Generator) for x in self.program.joint.constants.values())
        if self.run is not None and not (has_generator or self._inputs_moved()):
            self.run = None

    def backward(self, arrived: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
        if self._shared_moved() or (self.run is None and self._inputs_moved()):
            raise RuntimeError(_MODIFIED)
        if self.make_room is not None and (program := self.make_room()) is not None:
            self.program, self.run = program, Run(program, self._values)
            with self._seeds.replayed():
                self.run.forward(self._apart(self._inputs))
        run, lowered = self.run, self.program.lowered
        assert run is not None
        if run.set_aside and not lowered.settings.accumulate_gradients:
            leftover = sum(lowered.graph.node(x).cost_ram for x in set(lowered.gradients))
            self.warn_of(leftover, "Gradients of an earlier pass", "Pass accumulate_gradients=True")
        if keeps_graph():
            self.warn_of(0 if self.program.pages else run.bytes, "retain_graph=True", "Raise the budget")
            return run.fork().backward(arrived)
        self.run, self.is_finished, self._inputs = None, True, []
        self._shared_moved = self._inputs_moved = bool
        return run.backward(arrived)

    def warn_of(self, extra: int, cause: str, remedy: str) -> None:
        """A trace stands for one step alone, and has not counted these bytes."""
        plan = self.program.plan
        excess = (plan.peak_ram or 0) + extra - (plan.budget or 0)
        if self._is_strict and extra and plan.budget is not None and excess > 0:
            warn(f"{cause} may take a traced step {format_bytes(excess)} over its budget. {remedy}.")


def _watch(tensors: Iterable[torch.Tensor]) -> Callable[[], bool]:
    """Tells whether any of them has been written to since."""
    seen = [(x, version_of(x), Seal(x) if is_plain(x) else None) for x in tensors]
    return lambda: any(version_of(x) != version or (seal and seal.is_broken(x)) for x, version, seal in seen)


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.invocation, results = invocation, invocation.forward(inputs)
        ctx.set_materialize_grads(False)
        differentiable = invocation.program.joint.outline.differentiable
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if not differentiable[i]))
        return results

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        joint = ctx.invocation.program.joint
        if torch.is_grad_enabled():
            raise Refusal("A traced step has no gradients of gradients. Leave create_graph=True out")
        if ctx.invocation.is_finished:
            remedy = "Pass retain_graph=True the first time."
            raise RuntimeError(f"Trying to backward through the graph a second time. {remedy}")
        if any(x is not None and position not in joint.tangents for position, x in enumerate(arrived)):
            raise TraceError(
                "A gradient arrived for a result other than the loss, which the plan does not cover. Wrap "
                "the model with loss_only=False."
            )
        return None, *map(ctx.invocation.backward(arrived).get, range(len(joint.inputs)))
