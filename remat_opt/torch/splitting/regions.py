"""Computing a value that is read: with its region's other narrow ones in chunks, or else all of it whole."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from remat_opt.torch.private.autograd import is_in_custom_forward, is_transformed, top_hooks
from remat_opt.torch.private.modes import Modes, other_dispatch_modes, without_function_modes
from remat_opt.torch.private.tensors import changes_of, whole_of
from remat_opt.torch.runtime.slots import GONE
from remat_opt.torch.splitting.chunks import in_chunks
from remat_opt.torch.splitting.recipe import SHARED, Region
from remat_opt.torch.splitting.terms import Symbol, evaluate
from remat_opt.torch.splitting.values import Value, ancestors, replay, require_unchanged


def read(value: Value, reader: str) -> None:
    values, policy = value.region(), value.call.policy
    # Views of one narrow value are taken from it afterwards, so that they share its memory.
    ends = {x: x.base if x.base and x.base.is_narrow else x for x in values if x.is_narrow}
    ends = {x: end for x, end in ends.items() if end.base is None or x.is_alone()}
    ends = {x: end for x, end in ends.items() if value in ends and end.symbol.rows == ends[value].symbol.rows}
    with _as_noted(policy.hooks):
        if known := ends and _in_chunks(value, [*dict.fromkeys(ends.values())], values):
            values = [*ends]
        else:
            values = [x for x in values if x is value or not x.is_stale()]
            policy.note_whole(
                reader, max(x.nbytes for x in ancestors(values)), value.call.is_sure and not ends
            )
        for x, tensor in zip(values, replay(values, known), strict=True):
            x.tensor, x.version = tensor, changes_of(tensor)
    for x in values:
        if not x.is_bypassed and become(x, x.tensor):
            x.tensor = None  # it is now the deferred one, which would make a cycle


def become(value: Value, other: torch.Tensor) -> bool:
    """The model's own object takes the other's place, unless something is known to point at it."""
    tensor, value.handle = value.handle(), GONE
    with without_function_modes(), suppress(RuntimeError):
        torch.utils.swap_tensors(tensor, other)
        return True
    value.hand_out(tensor)
    return False


def _in_chunks(value: Value, ends: list[Value], values: list[Value]) -> dict[Value, torch.Tensor]:
    """Empty if the policy leaves it whole."""
    # A sum's gradients can be made with it, and the latest sum is most likely the loss.
    ends.sort(key=lambda x: (x.symbol.summed is not None and x.symbol.term.requires_grad, x.call.number))
    call, policy, givens = value.call, value.call.policy, {x for end in ends for x in end.call.givens}
    with without_function_modes():
        region = Region([x.symbol for x in ends], call.device, fuses=policy.fuses)
    if not policy.splits(region, {x.symbol.term for x in values}, any(x.call.is_sure for x in ends)):
        return {}
    require_unchanged(givens)
    with (
        torch.inference_mode(call.is_inference and not any(region.trained)),
        torch.enable_grad(),
        torch.autocast(call.device.type, enabled=False),
        policy.in_layer(call.layer),
    ):
        operands = evaluate(region.operands, {key: tied for key, (_, tied) in policy.tied.items()})
        # Eager may not have saved a constant, so the model is free to change it before the backward pass.
        pairs = zip(operands, region.operands, region.roles, strict=True)
        operands = [x.clone() if role == SHARED and not term.requires_grad else x for x, term, role in pairs]
        weights = [x for x in givens if isinstance(whole_of(x.tensor), torch.nn.Parameter)]
        results = in_chunks(region, operands, policy.chunk_rows(region, operands), weights)
        found = {end: _shaped(x, end.symbol) for end, x in zip(ends, results, strict=True)}
    users = [*ends, *(x for x in values if x not in ends and x.base not in ends)]
    for x in ancestors(y for each in users for y in each.call.sources):
        x.is_bypassed, x.is_inner = True, x.is_inner or region.is_inner
    return found


def _shaped(result: torch.Tensor, symbol: Symbol) -> torch.Tensor:
    shape, axis = symbol.shape, symbol.axis
    if axis is None:
        return result.view(shape).to(symbol.dtype)
    return result.view(*shape[:axis], *shape[axis + 1 :], shape[axis]).movedim(-1, axis).contiguous()


@contextmanager
def _as_noted(hooks: Any) -> Iterator[None]:
    """The caller's modes and the catcher have seen these calls already, or began after them."""
    ours, others = Modes.without_callers(), other_dispatch_modes()
    recorders = [x for x in ours.function if not type(x).__module__.startswith(__package__)]
    # Nor must a checkpoint that reads a value take them for its own.
    own = torch.autograd.graph.saved_tensors_hooks(*hooks or (torch.detach, lambda x: x))
    modes = Modes(recorders, [x for x in ours.dispatch if x not in others])
    with modes.in_force(), own if _has_other_hooks() else nullcontext():
        yield


def _has_other_hooks() -> bool:
    hooks = top_hooks()
    return hooks is not None and not str(getattr(hooks[1], "__module__", "")).startswith("remat_opt.")


def may_put_off() -> bool:
    """Whether a call would do the same if it ran later, and in other operators."""
    return not (is_transformed() or is_in_custom_forward() or _has_other_hooks() or other_dispatch_modes())
