"""A run as one autograd function."""

from collections.abc import Sequence
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.autograd import keeps_graph
from remat_opt.torch.private.tensors import is_plain, version_of
from remat_opt.torch.seals import Seal
from remat_opt.torch.traced.origins import USE_THE_TAPE
from remat_opt.torch.traced.overruns import warn_of_overrun
from remat_opt.torch.traced.run import Run


def apply(run: Run, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """What Dynamo's graph would return."""
    joint = run.program.joint
    returned = list(_Planned.apply(run, *joint.sizes.as_traced(tensors)))
    for position, number in joint.outline.numbers.items():
        returned.insert(position, run.size(number))
    return returned


class Unchanged:
    """Tensors that a backward pass will read, as they are now."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._seen = [(x, version_of(x), Seal(x) if is_plain(x) else None) for x in tensors]

    @property
    def have_moved(self) -> bool:
        return any(
            version_of(x) != version or (seal and seal.is_broken(x)) for x, version, seal in self._seen
        )

    def require_unmoved(self) -> None:
        if self.have_moved:
            raise RuntimeError(
                "A parameter, argument or result was modified by an inplace operation before backward."
            )


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        program, results = run.program, run.forward(inputs)
        shared = [run.given[node] for node in program.inputs_read_later]
        shared += [x for name in program.lowered.held if (x := run.slots[name].held) is not None]
        ctx.run, ctx.versions = run, Unchanged(shared)
        ctx.set_materialize_grads(False)
        differentiable = program.joint.outline.differentiable
        ctx.mark_non_differentiable(
            *(x for x, wanted in zip(results, differentiable, strict=True) if not wanted)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TraceError(
                "A traced step has no gradients of gradients, which create_graph=True asks for. Leave it "
                f"out, or {USE_THE_TAPE}."
            )
        run: Run | None = ctx.run
        if run is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True the first time."
            )
        ctx.versions.require_unmoved()
        joint = run.program.joint
        if any(
            tangent is not None and position not in joint.tangents for position, tangent in enumerate(arrived)
        ):
            raise TraceError(
                "A gradient arrived for a result other than the loss, which the plan does not cover. Wrap "
                "the model with loss_only=False."
            )
        run.begin_backward()
        absent = frozenset(position for position in joint.tangents if arrived[position] is None)
        reached = set().union(*(inputs for i, inputs in joint.outline.reached.items() if i not in absent))
        if run.set_aside and run.program.is_strict:
            cause = "The gradients of an earlier backward pass"
            warn_of_overrun(run.program.plan, run.program.leftover, cause, "Pass accumulate_gradients=True")
        run.expect(absent)
        retained = run.retain() if keeps_graph() else None
        pages = (
            {name for name, slot in run.slots.items() if slot.page is not None}
            if retained is not None
            else set()
        )
        if retained is not None and run.program.is_strict and not run.program.pages:
            warn_of_overrun(run.program.plan, run.bytes, "retain_graph=True", "Raise the budget")
        try:
            for position, node in joint.tangents.items():
                like, tangent = node.meta["val"], arrived[position]
                if tangent is None:
                    tangent = torch.zeros([*map(run.size, like.shape)], dtype=like.dtype, device=like.device)
                run.slots[node.name].held = tangent.contiguous()
            run.follow(run.program.backward)
            gradients = {
                position: run.value(node) for position, node in joint.gradients.items() if position in reached
            }
        finally:
            if retained is None:
                run.finish()
                ctx.run = ctx.versions = None
            else:
                run.rewind(retained, pages)
        return None, *(gradients.get(position) for position in range(len(joint.inputs)))
