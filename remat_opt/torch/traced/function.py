"""A run as one autograd function."""

from collections.abc import Sequence
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.optimizers import steps_so_far, was_stepped
from remat_opt.torch.traced.overruns import warn_of_overrun
from remat_opt.torch.traced.run import Run
from remat_opt.torch.traced.sites import USE_THE_TAPE


def apply(run: Run, tensors: Sequence[torch.Tensor]) -> Any:
    """What the model would return."""
    joint = run.program.joint
    return joint.outline.returned.filled(_Planned.apply(run, *joint.sizes.as_traced(tensors)))


class Versions:
    """Tensors that a backward pass will read, as they were after the forward pass."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._versions, self._steps = [(x, x._version) for x in tensors], steps_so_far()

    @property
    def have_moved(self) -> bool:
        return any(
            x._version != version or was_stepped(x.untyped_storage(), self._steps)
            for x, version in self._versions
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
        shared += [run.resident[name] for name in program.lowered.held if name in run.resident]
        ctx.run, ctx.versions = run, Versions(shared)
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
        run.absent = frozenset(position for position in joint.tangents if arrived[position] is None)
        reached = set().union(*(inputs for i, inputs in joint.outline.reached.items() if i not in run.absent))
        if run.set_aside and run.program.is_strict:
            cause = "The gradients of an earlier backward pass"
            warn_of_overrun(run.program.plan, run.program.leftover, cause, "Pass accumulate_gradients=True")
        run.resume()
        retained = run.retain() if torch._C._autograd._get_current_graph_task_keep_graph() else None
        if retained is not None and run.program.is_strict and not run.program.pages:
            warn_of_overrun(run.program.plan, run.bytes, "retain_graph=True", "Raise the budget")
        try:
            for position, node in joint.tangents.items():
                like, tangent = node.meta["val"], arrived[position]
                if tangent is None:
                    tangent = torch.zeros([*map(run.size, like.shape)], dtype=like.dtype, device=like.device)
                run.resident[node.name] = tangent.contiguous()
            run.follow(run.program.backward)
            gradients = {
                position: run.value(node) for position, node in joint.gradients.items() if position in reached
            }
        finally:
            if retained is None:
                run.finish()
                ctx.run = ctx.versions = None
            else:
                run.arriving.clear()
                run.resident = retained
        return None, *(gradients.get(position) for position in range(len(joint.inputs)))
