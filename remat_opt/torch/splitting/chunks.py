"""A region in chunks as one call of the step, and as one node of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.modes import other_dispatch_modes
from remat_opt.torch.splitting.loop import Loop
from remat_opt.torch.splitting.recipe import RECIPES, Region
from remat_opt.torch.splitting.terms import Given


def _split_rows(
    operands: list[torch.Tensor], recipe: str, floats: list[float], rows: int, wanted: list[int]
) -> list[torch.Tensor]:
    """The results, and the gradients of the last for the operands at the `wanted` positions."""
    loop = Loop(RECIPES[recipe], operands, floats, wanted, is_early=True)
    incoming = {len(RECIPES[recipe].is_summed) - 1: operands[0].new_ones(())} if wanted else {}
    return [*loop.run(rows, incoming, is_read=True), *loop.sums.values()]


# The tape measures and reruns an operator whole. There are three names so that a plan tells what was split.
OPERATORS = {
    name: torch.library.custom_op(f"remat_opt::{name}", _split_rows, mutates_args=())
    for name in ("split_cross_entropy", "split_chain", "split_rows")
}


def in_chunks(region: Region, operands: list[torch.Tensor], rows: int, weights: Sequence[Given]) -> Any:
    """The gradients of a final sum are made with it. For any other result, the backward pass runs again."""
    key, early = region.recipe.key, [i for i, x in enumerate(operands) if x.requires_grad and region.is_early]
    # It runs before its node is made, since the tape takes a saved tensor to belong to the latest node.
    with torch.no_grad():
        made = OPERATORS[region.name](operands, key, region.floats, rows, early)
    options = made, region.trained, weights, region.floats, (key, rows, region.is_early)
    return _Chunked.apply(*operands, options) if any(region.trained) else made


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        # The options let the tape measure this node before it has run.
        *operands, (made, trained, weights, ctx.floats, ctx.remat_opt_options) = arguments
        results, early = made[: len(trained)], made[len(trained) :]
        ctx.early, ctx.weights = len(early), weights if sum(trained) > bool(early) else ()
        ctx.save_for_backward(*early, *(operands if sum(trained) > bool(early) else ()))
        ctx.mark_non_differentiable(
            *(x for x, has_grad in zip(results, trained, strict=True) if not has_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        (key, rows, _), saved = ctx.remat_opt_options, ctx.saved_tensors
        recipe, early, operands = RECIPES[key], saved[: ctx.early], saved[ctx.early :]
        incoming = {i: x for i, x in enumerate(gradients) if x is not None}
        wanted = [i for i, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted]
        if not incoming:
            return (None,) * len(ctx.needs_input_grad)
        _check_backward(has_operands=bool(operands))
        if early and [*incoming] == [len(gradients) - 1] and not torch.is_grad_enabled():
            found = {i: x * gradients[-1] for i, x in zip(wanted, early, strict=True)}
        elif any(x.has_changed() for x in ctx.weights):
            raise TraceError(
                "The weights of a split layer have changed since its forward pass, and its backward pass "
                "computes from them again. Change them afterwards, or pass split=False."
            )
        elif torch.is_grad_enabled():  # a second derivative keeps every row's values anyway

            def results(aliases: Sequence[torch.Tensor]) -> list[torch.Tensor]:
                with torch.autocast(operands[0].device.type, enabled=False):
                    whole = recipe.plain.forward(*aliases, *ctx.floats, True)
                return [whole[i].sum() if recipe.is_summed[i] else whole[i] for i in incoming]

            return *whole_gradients(results, operands, [*incoming.values()]), None
        else:
            loop = Loop(recipe, operands, ctx.floats, wanted, is_early=False)
            loop.run(rows, incoming, is_read=False)
            found = loop.sums
        reached = {j for i in incoming for j in recipe.reached[i]}
        return tuple([found.get(i) if i in reached else None for i in range(len(ctx.needs_input_grad))])


def _check_backward(*, has_operands: bool) -> None:
    if torch.is_grad_enabled() and not has_operands:
        raise TraceError(
            "A split loss has no second derivative. For create_graph=True, pass split=False and a budget "
            "that holds the logits."
        )
    for mode in other_dispatch_modes():
        raise TraceError(
            f"The step was split, so {type(mode).__name__} would not see the operators that it expects in "
            "the backward pass. Leave that mode off, or pass split=False."
        )


def whole_gradients(
    compute: Callable[[Sequence[torch.Tensor]], Any], operands: Sequence[torch.Tensor], incoming: Any
) -> list[torch.Tensor | None]:
    """Of aliases, since an operand may also be what another is made from, and that path is autograd's."""
    with torch.enable_grad():
        aliases = [x.view_as(x) for x in operands]
        results = compute(aliases)
    trained, options = [x for x in aliases if x.requires_grad], {"create_graph": torch.is_grad_enabled()}
    found = iter(torch.autograd.grad(results, trained, incoming, allow_unused=True, **options))
    return [next(found) if x.requires_grad else None for x in aliases]
