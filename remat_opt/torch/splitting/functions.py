"""The autograd nodes of a split loss, and of an embedding whose weight the head shares."""

import json
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.splitting.kernel import Recipe, losses_and_gradients, split_cross_entropy

Gradients = tuple[torch.Tensor | None, ...]


class SplitLoss(torch.autograd.Function):
    """The rows' losses, or their sum. The sum's gradients are made with it, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        class_weights: torch.Tensor | None,
        dtype: torch.dtype,
        recipe: Recipe,
        rows: int,
        summed: bool,
    ) -> torch.Tensor:
        """`dtype` is the product's, which autocast may have lowered."""
        ctx.recipe, ctx.rows, ctx.summed, ctx.dtype = recipe, rows, summed, dtype
        # This lets the tape measure the node. Watching it run would miss what kernels allocate inside.
        ctx.remat_opt_options = json.dumps(recipe), rows, summed, str(dtype)
        now = recipe if summed else recipe._replace(wanted=(False, False, False))
        operands = _cast(dtype, hidden, weight, bias)
        losses, *gradients = split_cross_entropy(*operands, labels, class_weights, json.dumps(now), rows)
        ctx.save_for_backward(*(gradients if summed else (hidden, weight, bias, labels, class_weights)))
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> Gradients:
        if torch.is_grad_enabled():
            raise TraceError(
                "A split loss has no second derivative. For create_graph=True, pass split=False and a budget "
                "that holds the logits."
            )
        if ctx.summed:
            gradients = [gradient * incoming for gradient in ctx.saved_tensors]
        else:
            hidden, weight, bias, labels, class_weights = ctx.saved_tensors
            operands = _cast(ctx.dtype, hidden, weight, bias)
            _, *gradients = losses_and_gradients(
                *operands, labels, class_weights, ctx.recipe, ctx.rows, incoming
            )
        wanted = zip(gradients, ctx.recipe.wanted, strict=True)
        return *(gradient if is_wanted else None for gradient, is_wanted in wanted), *[None] * 6


def _cast(
    dtype: torch.dtype, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    return hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


class TiedEmbedding(torch.autograd.Function):
    """Also returns the weight, for the head to use. The head's gradient then arrives here, and the rows of
    the embedding's are added to it in place.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: torch.Tensor, indices: torch.Tensor, padding: int
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        # A node that saves nothing is predicted to allocate nothing, as is so here. The copy is small.
        ctx.indices, ctx.padding, ctx.rows = indices.clone(), padding, len(weight)
        return torch.embedding(weight, indices), weight.detach()

    @staticmethod
    def backward(ctx: Any, of_rows: torch.Tensor | None, of_weight: torch.Tensor | None) -> Gradients:
        if of_rows is not None and of_weight is None:
            dense = torch.ops.aten.embedding_dense_backward
            of_weight = dense(of_rows, ctx.indices, ctx.rows, ctx.padding, False)
        elif of_rows is not None and of_weight is not None:
            indices, rows = ctx.indices.flatten(), of_rows.reshape(-1, of_rows.shape[-1])
            rows = rows if ctx.padding < 0 else rows.masked_fill((indices == ctx.padding)[:, None], 0)
            of_weight.index_add_(0, indices, rows)
        return of_weight, None, None
