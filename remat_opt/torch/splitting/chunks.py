"""A region in chunks as one call of the step, and as one node of autograd's graph."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.splitting.loop import Loop, Recipe
from remat_opt.torch.splitting.products import other_dispatch_modes
from remat_opt.torch.splitting.region import Seals
from remat_opt.torch.splitting.steps import evaluate

Operands = Mapping[int, Sequence[torch.Tensor]]  # by step


def _forward(operands: list[torch.Tensor], recipe: str, rows: int, wanted: list[int]) -> list[torch.Tensor]:
    """The result, and the gradients of its sum for the operands at the `wanted` positions."""
    loop = Loop(Recipe.parse(recipe, rows), operands, wanted)
    return [loop.run(), *loop.sums.values()]


# The tape measures and reruns an operator whole. There are two names so that a plan tells what was split.
_split_loss = torch.library.custom_op("remat_opt::split_cross_entropy", _forward, mutates_args=())
_split_chain = torch.library.custom_op("remat_opt::split_chain", _forward, mutates_args=())


def in_chunks(
    recipe: Recipe, operands: list[torch.Tensor], parameters: list[torch.Tensor], *, is_summed: bool
) -> torch.Tensor:
    """The gradients of a sum are made with it. Any other result is computed again in the backward pass."""
    text, is_early = (
        json.dumps(list(recipe.steps.items()), default=str),
        is_summed and torch.is_grad_enabled(),
    )
    early = [i for i, x in enumerate(operands) if x.requires_grad and is_early]
    # It runs before its node is made, since the tape takes a saved tensor to belong to the latest node.
    with torch.no_grad():
        result, *gradients = (_split_loss if recipe.is_loss else _split_chain)(
            operands, text, recipe.rows, early
        )
        result = result.sum() if is_summed else result
    seals = Seals(() if is_summed else parameters)
    return _Chunked.apply(*operands, (result, gradients, recipe, seals, (text, recipe.rows, is_summed)))


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        # The options let the tape measure this node before it has run.
        *operands, (result, gradients, ctx.recipe, ctx.seals, ctx.remat_opt_options) = arguments
        ctx.is_early = bool(gradients)
        ctx.save_for_backward(*(gradients or operands))
        return result

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, saved = ctx.recipe, ctx.saved_tensors
        wanted = [i for i, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted]
        _check_backward(recipe, ctx.seals)
        if torch.is_grad_enabled():  # a second derivative keeps every row's values anyway
            return *whole_gradients(lambda x: _whole(recipe, x), recipe.by_step(saved), incoming), None
        if ctx.is_early:
            found = {i: gradient * incoming for i, gradient in zip(wanted, saved, strict=True)}
        else:
            found = Loop(recipe, saved, wanted, incoming).gradients()
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))


def _check_backward(recipe: Recipe, seals: Seals) -> None:
    if recipe.is_loss and torch.is_grad_enabled():
        raise TraceError(
            "A split loss has no second derivative. For create_graph=True, pass split=False and a budget "
            "that holds the logits."
        )
    if seals.are_broken():
        raise TraceError(
            "The weights of a split layer have changed since its forward pass, and its backward pass "
            "computes from them again. Change them afterwards, or pass split=False."
        )
    for mode in other_dispatch_modes():
        raise TraceError(
            f"The step was split, so {type(mode).__name__} would not see the operators that it expects in "
            "the backward pass. Leave that mode off, or pass split=False."
        )


def _whole(recipe: Recipe, operands: Operands) -> torch.Tensor:
    def run(index: int, sources: list[Any]) -> Any:
        return recipe.steps[index].apply(sources, operands[index]) if sources else operands[index][0]

    with torch.autocast(operands[0][0].device.type, enabled=False):
        return evaluate(recipe.steps, [recipe.end], run)[recipe.end]


def whole_gradients(
    compute: Callable[[Operands], torch.Tensor], operands: Operands, incoming: torch.Tensor
) -> list[torch.Tensor | None]:
    """Of aliases, since an operand may also be what another is made from, and that path is autograd's."""
    with torch.enable_grad():
        by_step = {index: [x.view_as(x) for x in own] for index, own in operands.items()}
        result, aliases = compute(by_step), [x for own in by_step.values() for x in own]
    trained = [x for x in aliases if x.requires_grad]
    found = iter(torch.autograd.grad(result, trained, incoming, create_graph=torch.is_grad_enabled()))
    return [next(found) if x.requires_grad else None for x in aliases]
