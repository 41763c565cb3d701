"""A linear head, its steps and its cross entropy, with their gradients, one chunk of rows at a time."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Step = tuple[str, Any]  # on each logit: ("to", a dtype's name), ("mul", x), ("div", x) or ("tanh", None)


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

    Sums are kept in at least single precision. Rows whose label is ignored are not computed at all.
    """
    wide = torch.promote_types(weight.dtype, torch.float32)
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    losses = hidden.new_zeros(len(hidden), dtype=wide)
    of_hidden, of_weight, of_bias = (
        hidden.new_zeros(shape if wanted else 0, dtype=wide)
        for shape, wanted in zip(shapes, recipe.wanted, strict=True)
    )
    counted = (labels != recipe.ignore_index).nonzero().flatten()
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in counted.split(rows) if len(counted) else ():
            inputs, tanhs = hidden[chunk], list[torch.Tensor]()
            scores = _forward_steps(torch.nn.functional.linear(inputs, weight, bias), recipe.steps, tanhs)
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).log_softmax(1)
            losses[chunk] = _turn_into_gradient(scores, labels[chunk], class_weights, recipe).to(wide)
            if any(recipe.wanted):
                scores = scores if row_scales is None else scores.mul_(row_scales[chunk, None])
                scores = _backward_steps(scores, recipe.steps, tanhs).to(weight.dtype)
            if recipe.wanted[0]:
                of_hidden[chunk] = (scores @ weight).to(wide)
            if recipe.wanted[1] and weight.dtype == wide:
                of_weight.addmm_(scores.T, inputs)
            elif recipe.wanted[1]:
                of_weight.add_(scores.T @ inputs)
            if recipe.wanted[2]:
                of_bias.add_(scores.sum(0, dtype=wide))
            del scores, tanhs  # before the next chunk's are made
    return [losses, of_hidden, of_weight, of_bias]


def _forward_steps(scores: torch.Tensor, steps: Sequence[Step], tanhs: list[torch.Tensor]) -> torch.Tensor:
    for name, value in steps:
        if name == "to":
            scores = scores.to(getattr(torch, value))
        elif name == "tanh":
            tanhs.append(scores := scores.tanh())
        else:  # in place, unless it is a tanh's result, which the gradient needs
            scores = getattr(scores, name if tanhs and scores is tanhs[-1] else f"{name}_")(value)
    return scores


def _backward_steps(gradient: torch.Tensor, steps: Sequence[Step], tanhs: list[torch.Tensor]) -> torch.Tensor:
    for name, value in reversed(steps):
        if name == "tanh":
            gradient.mul_(tanhs.pop().square_().neg_().add_(1))
        elif name != "to":
            getattr(gradient, f"{name}_")(value)
    return gradient


def _turn_into_gradient(
    scores: torch.Tensor, labels: torch.Tensor, class_weights: torch.Tensor | None, recipe: Recipe
) -> torch.Tensor:
    """Return the losses of log-probabilities, and leave in their place the gradient by the logits.

    A row's loss is -sum of a[c] log p[c], so its gradient is p sum(a) - a. Here a is the label's class
    weight, less the smoothing, which is spread over all classes.
    """
    classes, labels = scores.shape[1], labels[:, None]
    weights = scores.new_ones(classes) if class_weights is None else class_weights.to(scores.dtype)
    of_label = weights.expand_as(scores).gather(1, labels) * (1 - recipe.smoothing)
    losses, total = -(scores.gather(1, labels) * of_label).flatten(), of_label
    spread = weights * (recipe.smoothing / classes)
    if recipe.smoothing:
        losses, total = losses - scores @ spread, total + spread.sum()
    if any(recipe.wanted):
        scores.exp_().mul_(total).scatter_add_(1, labels, -of_label)
        if recipe.smoothing:
            scores.sub_(spread)
    return losses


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
