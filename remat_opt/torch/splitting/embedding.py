"""An embedding whose weight a head may share, so that the two have one gradient between them."""

from typing import Any

import torch

from remat_opt.torch.splitting.policy import Policy, is_head_shaped
from remat_opt.torch.splitting.products import is_dense, may_put_off


def embed(
    policy: Policy, indices: Any, weight: Any, padding_idx: int | None = None, **options: Any
) -> torch.Tensor | None:
    """Leaves in the policy a tensor that a split head uses for the weight. None for an unusual call."""
    is_usual = options.get("max_norm") is None and not (options["scale_grad_by_freq"] or options["sparse"])
    if not (is_usual and type(indices) is torch.Tensor and not indices.is_nested and may_put_off()):
        return None
    if not (is_dense(weight) and weight.requires_grad and is_head_shaped(weight.shape)):
        return None
    if not -len(weight) <= (padding_idx or 0) < len(weight):
        return None
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    _, earlier = policy.tied.get(id(weight), (weight, weight))
    rows, stand_in = _TiedEmbedding.apply(earlier, indices, padding)
    policy.tied[id(weight)] = weight, stand_in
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
