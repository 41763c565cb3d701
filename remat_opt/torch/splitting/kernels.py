"""The two steps of a chunk for which PyTorch's own gradients would take too much memory."""

from collections.abc import Sequence
from typing import Any

import torch

from remat_opt.torch.splitting.steps import Step

_PARTS = 8  # of a weight's gradient in low precision


class SummingProduct(torch.autograd.Function):
    """Adds the gradients of its weight and its bias to sums that all chunks share."""

    @staticmethod
    def of(
        step: Step, rows: torch.Tensor, weights: Sequence[Any], sums: Sequence[Any], *, is_read: bool
    ) -> Any:
        """If only its gradients are wanted, its result is left unwritten."""
        trained = (
            x.detach().requires_grad_(total is not None) for x, total in zip(weights, sums, strict=True)
        )
        return SummingProduct.apply(step, sums, is_read, rows.to(step.dtype), *trained)

    @staticmethod
    def forward(ctx: Any, step: Step, sums: Sequence[Any], is_read: bool, rows: Any, *weights: Any) -> Any:
        ctx.sums, ctx.is_turned = sums, step.function == "addmm"
        ctx.save_for_backward(None if sums[0] is None else rows, weights[0])
        return step.apply([rows], weights) if is_read else rows.new_empty(len(rows), step.width)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), (of_weight, *of_bias) = ctx.saved_tensors, ctx.sums
        if of_weight is not None:
            _add_product(of_weight, *((rows.T, incoming) if ctx.is_turned else (incoming.T, rows)))
        if of_bias and of_bias[0] is not None:
            of_bias[0].add_(incoming.sum(0, dtype=of_bias[0].dtype))
        of_rows = incoming @ (weight.T if ctx.is_turned else weight) if ctx.needs_input_grad[3] else None
        return None, None, None, of_rows, *[None] * len(ctx.sums)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:  # whole, the product and its cast would take more than the total itself
        for part, factor in zip(total.chunk(_PARTS), left.chunk(_PARTS), strict=True):
            part.add_(factor @ right)


class RowLosses(torch.autograd.Function):
    """Cross entropy that overwrites its scores with their probabilities, and those with their gradient.

    A row's loss is -sum of a[c] log p[c], so its gradient is p sum(a) - a. Here a is the label's class
    weight, less the smoothing, which is spread over all classes. Labels and losses are columns.
    """

    @staticmethod
    def forward(ctx: Any, scores: Any, labels: Any, weights: Any, ignored: int, smoothing: float) -> Any:
        scores, is_ignored, top = scores.detach(), labels == ignored, scores.amax(1, keepdim=True)
        labels = labels.masked_fill(is_ignored, 0)
        weights = scores.new_ones(1) if weights is None else weights
        total = of_label = weights.expand_as(scores).gather(1, labels) * (1 - smoothing)
        losses, spread = (top - scores.gather(1, labels)) * of_label, None
        if smoothing:
            spread = weights.expand(scores.shape[1]) * (smoothing / scores.shape[1])
            losses, total = losses + top * spread.sum() - scores @ spread[:, None], total + spread.sum()
        # log p[c] is its score less the top one, plus the log of the top probability, which cannot underflow.
        probabilities = torch.softmax(scores, 1, out=scores)
        losses -= total * probabilities.amax(1, keepdim=True).log()
        ctx.save_for_backward(probabilities, labels, is_ignored, of_label, total, spread)
        return losses.masked_fill_(is_ignored, 0)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        probabilities, labels, is_ignored, of_label, total, spread = ctx.saved_tensors
        scales = incoming.masked_fill(is_ignored, 0)
        gradient = probabilities.mul_(total * scales).scatter_add_(1, labels, -of_label * scales)
        if spread is not None:
            gradient.addcmul_(scales, spread, value=-1)
        return gradient, None, None, None, None
