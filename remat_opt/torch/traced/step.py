"""One training step on stand-ins: the function that is traced."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.origins import Origins
from remat_opt.torch.traced.returned import Returned


class Observer:
    """Sees the model's code run. This one notes nothing."""

    def __init__(self) -> None:
        self.derived: set[tuple[int, str]] = set()  # attributes that each call sets before it reads them

    def observing(self, args: Sequence[Any], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass
class Outline:
    """What a step's tensors stand for. Positions are among the inputs or the results."""

    returned: Returned
    differentiable: list[bool]  # by result
    reached: dict[int, set[int]]  # for each result that takes a gradient, the inputs that it goes to
    wanted: list[int]


def run_step(
    call: Call, inputs: Sequence[torch.Tensor], origins: Origins, observer: Observer, *, loss_only: bool
) -> tuple[list[Any], Outline]:
    """Returns the results, the inputs as the model left them, the arriving gradients and the inputs' own."""
    entry = call.sites.entry
    sources = [
        x.detach().requires_grad_(real.requires_grad) for x, real in zip(inputs, call.tensors, strict=True)
    ]
    # A copy takes the model's in-place changes; those that take none are removed afterwards.
    copies = [x if position < call.parameters else x.clone() for position, x in enumerate(sources)]
    for copy, real in zip(copies[: call.state], call.tensors, strict=False):
        if type(real) in (torch.Tensor, torch.nn.Parameter):
            vars(copy).update(vars(real))
    args, kwargs = call.arguments(copies)
    with observer.observing(args, kwargs), call.holding(copies):
        returned = call.forward(*args, **kwargs)
        finals = _finals(call, copies, observer)
        template = Returned(call, returned)
        results, template.tensors = template.tensors, []
        loss = returned.get("loss") if loss_only and isinstance(returned, Mapping) else None
        reached = {
            i: _reached(x, sources, origins)
            for i, x in enumerate(results)
            if x.requires_grad and (x is loss or not torch.is_tensor(loss))
        }
        wanted = [position for position, x in enumerate(sources) if x.requires_grad]
        if not reached or not wanted:
            raise entry.refusal(
                "nothing that the model returns needs a gradient", "Unfreeze it, call it under no_grad"
            )
        outline = Outline(template, [x.requires_grad for x in results], reached, wanted)
        versions = [x._version for x in finals]
        tangents = [torch.empty_like(results[i], memory_format=torch.contiguous_format) for i in reached]
        with torch.autocast(call.device.type, enabled=False):
            gradients = _gradients([results[i] for i in reached], [sources[i] for i in wanted], tangents)
        for position, x in enumerate(_finals(call, copies, observer)):
            if x is not finals[position] or x._version != versions[position]:
                raise call.sites.of_layer(call.name_of(position).rpartition(".")[0]).refusal(
                    f"the backward pass changes {call.name_of(position)}, as a hook or checkpointing may",
                    "Change it in the forward pass alone",
                )
    return [*results, *finals, *tangents, *gradients], outline


def _gradients(roots: list[torch.Tensor], sources: list[torch.Tensor], tangents: list[torch.Tensor]) -> Any:
    """`torch.autograd.grad` would switch off the observer's function mode for the backward pass."""
    keep_graph, create_graph, allow_unused = False, False, True
    return torch.autograd.graph._engine_run_backward(
        tuple(roots),
        tuple(tangents),
        keep_graph,
        create_graph,
        tuple(sources),
        allow_unused,
        accumulate_grad=False,
    )


def _finals(call: Call, copies: list[torch.Tensor], observer: Observer) -> list[torch.Tensor]:
    """A tensor that the model assigns to a buffer will be copied into that buffer."""
    finals = list(copies)
    for slot, value in call.replaced(copies, observer.derived):
        old = copies[slot.position]
        fits = isinstance(value, torch.Tensor) and (value.shape, value.dtype) == (old.shape, old.dtype)
        if not fits or value.requires_grad:
            raise call.sites.of_layer(slot.layer).refusal(
                f"the code replaces {slot.path} by a value of another shape or type, or one with a gradient",
                "Return the value",
            )
        finals[slot.position] = value
    return finals


def _reached(result: torch.Tensor, sources: list[torch.Tensor], origins: Origins) -> set[int]:
    """The inputs that a gradient for `result` goes to."""
    positions = {id(x): position for position, x in enumerate(sources)}
    leaves = [(result, None)] if result.grad_fn is None else []
    pending, seen = [] if leaves else [(result.grad_fn, result.grad_fn)], set()
    while pending:
        node, user = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append((node.variable, user))
        else:
            pending += [(source, node if origins.knows(node) else user) for source, _ in node.next_functions]
    for leaf, user in leaves:
        if not is_fake(leaf):
            raise origins.of_gradient(user).refusal(
                "a tensor needs a gradient, and was not reached as a parameter or an argument",
                "Read it as a registered parameter, pass it as an argument, detach it",
            )
    return {positions[id(leaf)] for leaf, _ in leaves if id(leaf) in positions}
