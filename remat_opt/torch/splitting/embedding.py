"""An embedding whose weight a head may share, so that the two have one gradient between them."""

from typing import Any

import torch

from remat_opt.torch.splitting.regions import may_put_off


def is_usual(indices: Any, weight: Any, padding_idx: int | None = None, **options: Any) -> bool:
    if options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
        return False
    if type(indices) is not torch.Tensor or indices.is_nested or type(weight) is not torch.nn.Parameter:
        return False
    is_trained = torch.is_grad_enabled() and weight.requires_grad and weight.dim() == 2
    return is_trained and -len(weight) <= (padding_idx or 0) < len(weight) and may_put_off()


def embed(
    tied: dict[int, Any], indices: torch.Tensor, weight: torch.Tensor, padding_idx: int | None
) -> torch.Tensor:
    """Leaves in `tied`, under the weight's id, the weight and what a split head uses in its place."""
    _, earlier = tied.get(id(weight), (weight, weight))
    rows, stand_in = _TiedEmbedding.apply(
        earlier, indices, -1 if padding_idx is None else padding_idx % len(weight)
    )
    tied[id(weight)] = weight, stand_in
    return rows


class _TiedEmbedding(torch.autograd.Function):
    """The head's gradient arrives at its second result, and the embedding's is added to that in place."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, indices: torch.Tensor, padding: int) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        # A node that saves nothing is predicted to allocate nothing, as is so here. The copy is small.
        ctx.indices, ctx.padding, ctx.rows = indices.clone(), padding, len(weight)
        return torch.embedding(weight, indices), weight.detach()

    @staticmethod
    def backward(ctx: Any, of_rows: torch.Tensor | None, of_weight: torch.Tensor | None) -> tuple[Any, ...]:
        if of_rows is not None and of_weight is None:
            dense = torch.ops.aten.embedding_dense_backward
            of_weight = dense(of_rows, ctx.indices, ctx.rows, ctx.padding, False)
        elif of_rows is not None and of_weight is not None:
            indices, rows = ctx.indices.flatten(), of_rows.reshape(-1, of_rows.shape[-1])
            rows = rows if ctx.padding < 0 else rows.masked_fill((indices == ctx.padding)[:, None], 0)
            of_weight.index_add_(0, indices, rows)
        return of_weight, None, None
