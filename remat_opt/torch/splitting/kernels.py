"""The functions in terms that are no operators of PyTorch's."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from remat_opt.torch.splitting.terms import Shape

_PARTS = 8  # of a weight's gradient in low precision


def exact(dtype: torch.dtype) -> torch.dtype:
    """What a sum is made in."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def as_matrix(tensor: torch.Tensor, own: Shape, shape: Shape, axis: int | None) -> torch.Tensor:
    spread = tensor.view(own) if own == shape else tensor.view(own).expand(shape)
    return spread.reshape(-1, 1) if axis is None else spread.movedim(axis, -1).reshape(-1, shape[axis])


def row_numbers(matrix: torch.Tensor, shape: Shape) -> torch.Tensor:
    return torch.arange(len(matrix), device=matrix.device).view(shape)


def chosen_rows(matrix: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    return matrix.index_select(0, numbers.flatten())


def picked(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    columns = columns.long().expand(len(rows), 1)
    return rows.gather(1, torch.where(columns < 0, columns + rows.shape[1], columns))


def label_loss(rows: torch.Tensor, labels: torch.Tensor, weight: Any, ignored: int) -> torch.Tensor:
    return functional.nll_loss(rows, labels[:, 0], weight, ignore_index=ignored, reduction="none")[:, None]


def log_softmax_at(rows: torch.Tensor, columns: torch.Tensor, is_spare: bool) -> torch.Tensor:
    """Some columns of `log_softmax`, in a third of the memory. Rows that are `spare` are overwritten."""
    return _LogSoftmaxAt.apply(rows.to(exact(rows.dtype), copy=not is_spare), columns).to(rows.dtype)


def label_loss_of_scores(rows: Any, labels: Any, weight: Any, ignored: int, is_spare: bool) -> torch.Tensor:
    is_ignored = labels == ignored
    losses = -log_softmax_at(rows, labels := labels.long().masked_fill(is_ignored, 0), is_spare)
    return (losses if weight is None else losses * weight[labels]).masked_fill(is_ignored, 0)


class _LogSoftmaxAt(torch.autograd.Function):
    """The scores become their probabilities, and those their gradient."""

    @staticmethod
    def forward(ctx: Any, scores: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        below_top = scores.gather(1, columns) - scores.amax(1, keepdim=True)
        probabilities = torch.softmax(scores, 1, out=scores.detach())
        ctx.save_for_backward(probabilities, columns)
        return below_top + probabilities.amax(1, keepdim=True).log()  # the top one cannot underflow

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None]:
        probabilities, columns = ctx.saved_tensors
        return probabilities.mul_(-incoming.sum(1, keepdim=True)).scatter_add_(1, columns, incoming), None


def counted(labels: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    """What the mean of a loss on labels is divided by."""
    kept = labels != ignored
    return kept.sum() if weight is None else (weight[labels * kept] * kept).sum(dtype=exact(weight.dtype))


class Weight(NamedTuple):
    """A product's weight, in the product's dtype, with the sum of its gradient over the chunks."""

    value: torch.Tensor
    total: torch.Tensor | None


def product(
    rows: Any, weight: Any, bias: Any, is_turned: bool, dtype: torch.dtype, is_read: bool = True
) -> Any:
    """`linear`, with a weight that `is_turned` the other way. A result that is not read is left unwritten."""
    if type(weight) is not Weight:
        return functional.linear(rows.to(dtype), (weight.T if is_turned else weight).to(dtype), bias)
    value, total = (x if x is None or not is_turned else x.T for x in list[Any](weight))
    return _Product.apply(
        rows.to(dtype), value.detach().requires_grad_(total is not None), bias, total, is_read
    )


class _Product(torch.autograd.Function):
    """Adds its weight's gradient to the total at once. Autograd would make a new one for each chunk."""

    @staticmethod
    def forward(ctx: Any, rows: Any, weight: Any, bias: Any, total: Any, is_read: bool) -> Any:
        ctx.total = total
        ctx.save_for_backward(None if total is None else rows, weight)
        return functional.linear(rows, weight, bias) if is_read else rows.new_empty(len(rows), len(weight))

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), (needs_rows, _, needs_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        if ctx.total is not None:
            _add_product(ctx.total, incoming.T, rows)
        of_bias = incoming.sum(0) if needs_bias else None
        return incoming @ weight if needs_rows else None, None, of_bias, None, None


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and total.is_contiguous():
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # whole, the product and its cast would take more than the total itself
        for part, factor in zip(total.chunk(_PARTS), left.chunk(_PARTS), strict=True):
            part.add_(factor @ right)
