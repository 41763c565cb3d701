"""A linear head, its steps and its cross entropy, with their gradients, one chunk of rows at a time."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Step = tuple[str, Any]  # on each logit: ("to", a dtype's name), ("mul", x), ("div", x) or ("tanh", None)

_PARTS = 8  # of the classes, for a weight's gradient in low precision


class Recipe(NamedTuple):
    steps: Sequence[Step]
    ignore_index: int
    smoothing: float
    wanted: Sequence[bool]  # the gradients of the input, the weight and the bias


def losses_and_gradients(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    class_weights: torch.Tensor | None,
    recipe: Recipe,
    rows: int,
    row_scales: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Each row's loss, and the gradients of their sum, weighted by `row_scales`. One not wanted is empty.

    Sums are kept in at least single precision. Rows whose label is ignored are computed only to fill the
    first chunk, so that a peak measured on one batch holds for any labels.
    """
    wide = torch.promote_types(weight.dtype, torch.float32)
    is_half = weight.dtype == torch.float16
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    losses = hidden.new_zeros(len(hidden), dtype=wide)
    of_hidden, of_weight, of_bias = (
        hidden.new_zeros(shape if wanted else 0, dtype=wide)
        for shape, wanted in zip(shapes, recipe.wanted, strict=True)
    )
    is_ignored = labels == recipe.ignore_index
    labels, counted, rows = (
        labels.masked_fill(is_ignored, 0),
        int((~is_ignored).sum()),
        min(rows, len(labels)),
    )
    order = is_ignored.argsort(stable=True)[: max(counted, rows)]
    # One buffer serves every chunk: on a CPU, the page faults of a new one can cost as much as the product.
    buffer = hidden.new_empty(rows, len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in order.split(rows) if rows else ():
            inputs, tanhs, logits = hidden[chunk], list[torch.Tensor](), buffer[: len(chunk)]
            scores = _forward_steps(_product(inputs, weight, bias, logits), recipe.steps, tanhs)
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32), copy=_is_kept(scores, tanhs))
            losses[chunk] = _turn_into_gradient(scores, labels[chunk], class_weights, recipe, is_half).to(
                wide
            )
            if any(recipe.wanted):
                scores = scores if row_scales is None else scores.mul_(row_scales[chunk, None])
                scores = _backward_steps(scores, recipe.steps, tanhs)
                scores = scores if scores.dtype == logits.dtype else logits.copy_(scores)
                scores[counted:] = 0
            if recipe.wanted[0]:
                of_hidden[chunk] = (scores @ weight).to(wide)
            if recipe.wanted[1]:
                _add_product(of_weight, scores.T, inputs)
            if recipe.wanted[2]:
                of_bias.add_(scores.sum(0, dtype=wide))
            del scores, tanhs  # before the next chunk's are made
    return [losses.masked_fill_(is_ignored, 0), of_hidden, of_weight, of_bias]


def _product(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> torch.Tensor:
    if bias is None:
        return torch.mm(inputs, weight.T, out=out)
    return torch.addmm(bias, inputs, weight.T, out=out)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:  # whole, the product and its cast would take more than the total itself
        for part, factor in zip(total.chunk(_PARTS), left.chunk(_PARTS), strict=True):
            part.add_(factor @ right)


def _is_kept(scores: torch.Tensor, tanhs: list[torch.Tensor]) -> bool:
    """The gradient needs a tanh's result, so nothing may write over it."""
    return bool(tanhs) and scores is tanhs[-1]


def _forward_steps(scores: torch.Tensor, steps: Sequence[Step], tanhs: list[torch.Tensor]) -> torch.Tensor:
    for name, value in steps:
        if name == "to":
            scores = scores.to(getattr(torch, value))
            continue
        step = getattr(scores, name if _is_kept(scores, tanhs) else f"{name}_")
        if name == "tanh":
            tanhs.append(scores := step())
        else:
            scores = step(value)
    return scores


def _backward_steps(gradient: torch.Tensor, steps: Sequence[Step], tanhs: list[torch.Tensor]) -> torch.Tensor:
    for name, value in reversed(steps):
        if name == "tanh":
            gradient.mul_(tanhs.pop().square_().neg_().add_(1))
        elif name != "to":
            getattr(gradient, f"{name}_")(value)
    return gradient


def _turn_into_gradient(
    scores: torch.Tensor,
    labels: torch.Tensor,
    class_weights: torch.Tensor | None,
    recipe: Recipe,
    as_eager: bool,
) -> torch.Tensor:
    """Return the losses of the logits, and leave their gradient in their place.

    A row's loss is -sum of a[c] log p[c], so its gradient is p sum(a) - a. Here a is the label's class
    weight, less the smoothing, which is spread over all classes.
    """
    classes, labels = scores.shape[1], labels[:, None]
    weights = scores.new_ones(classes) if class_weights is None else class_weights.to(scores.dtype)
    of_label = weights.expand_as(scores).gather(1, labels) * (1 - recipe.smoothing)
    # In float16 a sure label's gradient rests on the last bits of the sum, so it is summed as eager sums it.
    scores = (
        torch.log_softmax(scores, 1, out=scores) if as_eager else scores.sub_(scores.amax(1, keepdim=True))
    )
    weighted, total = scores.gather(1, labels) * of_label, of_label
    spread = weights * (recipe.smoothing / classes)
    if recipe.smoothing:
        weighted, total = weighted + (scores @ spread)[:, None], total + spread.sum()
    sums = scores.exp_().sum(1, keepdim=True)  # p is the scores over these
    sums = sums.fill_(1) if as_eager else sums
    if any(recipe.wanted):
        scores.mul_(total / sums).scatter_add_(1, labels, -of_label)
        if recipe.smoothing:
            scores.sub_(spread)
    return (total * sums.log() - weighted).flatten()


# As one operator, the tape measures it whole and never looks inside.
@torch.library.custom_op("remat_opt::split_cross_entropy", mutates_args=())
def split_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    class_weights: torch.Tensor | None,
    recipe: str,
    rows: int,
) -> list[torch.Tensor]:
    return losses_and_gradients(
        hidden, weight, bias, labels, class_weights, Recipe(*json.loads(recipe)), rows
    )
