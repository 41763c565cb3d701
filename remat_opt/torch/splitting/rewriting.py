"""Calls that are row-wise, though their operators do not show it. Each is put in other calls."""

from typing import Any

import torch

_OF_ALL = {
    getattr(owner, name): name for name in ("any", "all", "max", "min") for owner in (torch, torch.Tensor)
}


def rewritten(func: Any, tensor: torch.Tensor, others: Any, axis: int | None) -> Any:
    """What `func(tensor, *others)` gives, or None to leave it. `axis` is that of the tensor's columns."""
    if func in _OF_ALL and not others and axis is not None:
        # Taken in two steps, a maximum would share its gradient differently among ties.
        is_exact = not (tensor.requires_grad and torch.is_grad_enabled() and _OF_ALL[func] in ("max", "min"))
        return func(getattr(torch, _OF_ALL[func].replace("m", "am"))(tensor, axis)) if is_exact else None
    if func not in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) or (
        type(others[0]) is tuple and not others[0]
    ):
        return None
    first, *rest = indices = others[0] if type(others[0]) is tuple else others[:1]
    is_mask = isinstance(first, torch.Tensor) and first.dtype == torch.bool and first.dim() > 0
    is_mask = is_mask and first.shape == tensor.shape[: first.dim()]
    if func is torch.Tensor.__getitem__:  # a trace cannot know how many rows a mask picks
        return tensor[*first.nonzero().unbind(1), *rest] if is_mask and first.dim() < tensor.dim() else None
    if not isinstance(others[1], int | float):
        return None
    if is_mask and not rest:
        return tensor.masked_fill_(first[..., *[None] * (tensor.dim() - first.dim())], others[1])
    leading = [x if isinstance(x, slice) or x is Ellipsis else None for x in indices[:-1]]
    if leading in ([Ellipsis], [slice(None)] * (tensor.dim() - 1)) and getattr(indices[-1], "ndim", 1) <= 1:
        columns = torch.zeros(tensor.shape[-1], dtype=torch.bool, device=tensor.device)
        columns[indices[-1]] = True
        return tensor.masked_fill_(columns, others[1])
    return None
