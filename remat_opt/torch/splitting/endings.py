"""The calls that make a region's rows narrow again, and so run it in chunks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.splitting.chunks import in_chunks
from remat_opt.torch.splitting.loop import Recipe
from remat_opt.torch.splitting.policy import SCORE_BYTES
from remat_opt.torch.splitting.products import Product
from remat_opt.torch.splitting.region import Value
from remat_opt.torch.splitting.steps import Step, leading_to


def narrowing_product(_: Any, value: Value, args: Sequence[Any], __: Any) -> torch.Tensor | None:
    region, product = value.region, args[0] if args else None
    if not isinstance(product, Product) or product.results >= product.inputs:
        return None
    if not region.may_be_chain or region.policy.is_over or value.axis != len(value.shape) - 1:
        return None
    if not region.policy.splits_chain(leading_to(region.steps, [value.index]), product):
        return None
    region.rule_out_head()
    result = _run(value, [(product.step(value.index), product.weights)], may_sum=False)
    return result.view(*value.shape[:-1], product.results)


def cross_entropy(func: Any, value: Value, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """PyTorch passes every option by its name. None for a call that it is left to compute, or to refuse."""
    region, shape, labels = value.region, value.shape, args[0]
    weight, ignored, reduction = kwargs["weight"], kwargs["ignore_index"], kwargs["reduction"]
    is_usual = kwargs["size_average"] is None and kwargs["reduce"] is None and value.axis == 1
    has_labels = type(labels) is torch.Tensor and labels.dtype == torch.int64
    has_weights = weight is None or (type(weight) is torch.Tensor and not weight.requires_grad)
    if not (
        region.is_head and is_usual and has_labels and has_weights and labels.shape == shape[:1] + shape[2:]
    ):
        return None
    with unrecorded():  # on no rows, PyTorch itself gives the dtype and refuses bad arguments
        scores = value.rows.new_empty(0, shape[1], dtype=value.step.dtype)
        dtype = func(scores, labels.new_empty(0), **kwargs).dtype
    options, weights = (int(ignored), float(kwargs["label_smoothing"])), [] if weight is None else [weight]
    sources, exact = [value.index, len(region.steps)], torch.promote_types(dtype, torch.float32)
    last = Step("cross_entropy", sources, exact, 1, len(weights), options)
    ending = [(Step("input", [], labels.dtype, 1, 1), [labels.reshape(-1, 1)]), (last, weights)]
    losses = _run(value, ending, may_sum=reduction != "none")
    if reduction == "none":
        return losses.to(dtype).view(labels.shape)
    loss = losses.sum() if losses.dim() else losses
    if reduction == "mean":
        counted = labels != ignored
        total = counted.sum() if weight is None else (weight[labels * counted] * counted).sum(dtype=exact)
        # With no label counted, PyTorch gives NaN for the loss and zero for its gradients.
        loss = torch.where(counted.any(), loss / torch.where(counted.any(), total, 1), torch.nan)
    return loss.to(dtype)


def _run(
    value: Value, ending: Sequence[tuple[Step, Sequence[torch.Tensor]]], *, may_sum: bool
) -> torch.Tensor:
    """The steps that lead to `value`, and then those of the `ending`, each with its operands."""
    region, rows = value.region, value.rows.reshape(-1, value.rows.shape[-1])
    region.require_unchanged()
    region.has_run_in_chunks = True
    every = [*region.steps, *(step for step, _ in ending)]
    by_step = [[rows], *region.operands[1:], *(own for _, own in ending)]
    steps = leading_to(every, [len(every) - 1])
    operands = [x for index in steps for x in by_step[index]]
    parameters = [x for x in operands if isinstance(x, torch.nn.Parameter)]
    if region.is_head:
        operands = [region.tied.get(id(x), (x, x))[1] for x in operands]
    # In float16 small gradients vanish unless they are scaled, and the scale comes with the backward pass.
    is_summed = may_sum and all(x.dtype != torch.float16 for x in steps.values())
    region.policy.held += sum(SCORE_BYTES * x.numel() for x in operands if is_summed and x.requires_grad)
    recipe = Recipe(steps, region.policy.chunk_rows(steps, len(rows)))
    return in_chunks(recipe, operands, parameters, is_summed=is_summed)
