"""The operations that deferred logits can undergo without being computed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from remat_opt.torch.splitting.functions import SplitLoss
from remat_opt.torch.splitting.head import Logits
from remat_opt.torch.splitting.kernel import Recipe

_SCALINGS = dict.fromkeys(("mul", "__mul__", "__rmul__", "multiply"), "mul")
_SCALINGS |= dict.fromkeys(("div", "__truediv__", "divide", "true_divide"), "div")
_CASTS = ("to", "float", "double", "half", "bfloat16", "type", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")


def after_step(
    logits: Logits, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Logits | None:
    """The result of `func(logits, *args, **kwargs)`, if that treats each row alone and leaves it whole."""
    name, hidden = func.__name__, logits.hidden
    is_last = logits.axis == hidden.dim() - 1
    if name == "__getitem__":  # the caller may change an index before it is used again
        indices = args[0] if isinstance(args[0], tuple) else (args[0],)
        if not (is_last and _leaves_last_axis(indices, hidden.dim())):
            return None
        args = (tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in indices),)
    elif name in ("add", "__add__") and len(args) == 1 and not kwargs and _is_offset(args[0], logits):
        offset = args[0].flatten().clone()
        return replace(logits, parent=logits, redo=lambda value: value + offset, offset=offset)
    elif any(isinstance(x, torch.Tensor) for x in (*args, *kwargs.values())):
        return None

    def redo(value: torch.Tensor) -> Any:
        return func(value, *args, **kwargs)

    def changed(**changes: Any) -> Logits:
        return replace(logits, parent=logits, redo=redo, **changes)

    if name in _SCALINGS and len(args) == 1 and not kwargs and type(args[0]) in (int, float):
        return changed(steps=(*logits.steps, (_SCALINGS[name], args[0])))
    if name == "tanh" and not args and not kwargs:
        return changed(steps=(*logits.steps, ("tanh", None)))
    if name in _CASTS:
        cast = (
            redo(torch.empty(0, dtype=logits.dtype, device=hidden.device))
            if "memory_format" not in kwargs
            else None
        )
        if isinstance(cast, torch.Tensor) and cast.is_floating_point() and cast.device == hidden.device:
            return changed(
                dtype=cast.dtype, steps=(*logits.steps, ("to", str(cast.dtype).removeprefix("torch.")))
            )
    elif name == "__getitem__":
        return changed(hidden=(picked := redo(hidden)), axis=picked.dim() - 1)
    elif name in _RESHAPES and is_last:
        like = redo(torch.empty(logits.shape, dtype=logits.dtype, device="meta"))
        if like.dtype == logits.dtype and like.shape[-1:] == logits.shape[-1:]:
            return changed(hidden=hidden.reshape(*like.shape[:-1], hidden.shape[-1]), axis=like.dim() - 1)
    elif name in ("transpose", "permute", "movedim"):
        marked = [1 + (axis == logits.axis) for axis in range(hidden.dim())]
        return changed(hidden=redo(hidden), axis=redo(torch.empty(marked, device="meta")).shape.index(2))
    return None


def _is_offset(tensor: Any, logits: Logits) -> bool:
    """Whether adding it is the same as adding it to the head's bias."""
    shape = logits.shape
    return (
        type(tensor) is torch.Tensor
        and logits.axis == len(shape) - 1
        and not logits.steps
        and logits.offset is None
        and (tensor.dtype, tensor.device, tensor.layout)
        == (logits.dtype, logits.hidden.device, torch.strided)
        and not tensor.requires_grad
        and tensor.dim() <= len(shape)
        and tensor.shape[-1:] == shape[-1:] == (tensor.numel(),)
    )


def _leaves_last_axis(indices: Sequence[Any], rank: int) -> bool:
    if not all(x is None or x is Ellipsis or type(x) in (int, slice, torch.Tensor) for x in indices):
        return False
    used = sum(
        x.dim() if isinstance(x, torch.Tensor) and x.dtype in (torch.bool, torch.uint8) else x is not None
        for x in indices
    )
    if used < rank and not any(x is Ellipsis for x in indices):
        return True
    return isinstance(indices[-1], slice) and indices[-1] == slice(None)


def cross_entropy(
    logits: Logits,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor | None:
    """PyTorch's, in chunks. None for a call that is left to PyTorch, be it to compute or to refuse."""
    head, shape, device = logits.head, logits.shape, logits.hidden.device
    is_usual = size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    has_labels = (
        target.dtype == torch.int64 and target.shape == (shape[0], *shape[2:]) and target.device == device
    )
    has_weights = weight is None or (weight.shape == shape[1:2] and not weight.requires_grad)
    if not (is_usual and has_labels and has_weights and logits.axis == 1 and 0 <= label_smoothing <= 1):
        return None
    head.require_unchanged()
    head.is_in_a_loss = True
    hidden, bias, labels = logits.hidden.movedim(1, -1).flatten(0, -2), head.operands[2], target.flatten()
    if logits.offset is not None:
        bias = logits.offset if bias is None else bias + logits.offset
    wanted = [
        x is not None and x.requires_grad and torch.is_grad_enabled() for x in (hidden, head.tied, bias)
    ]
    recipe = Recipe(logits.steps, int(ignore_index), float(label_smoothing), wanted)
    # In float16 small gradients vanish unless they are scaled, and the scale comes with the backward pass.
    is_summed = reduction != "none" and head.dtype != torch.float16
    loss = SplitLoss.apply(hidden, head.tied, bias, labels, weight, head.dtype, recipe, head.rows, is_summed)
    loss = loss if is_summed or reduction == "none" else loss.sum()
    if reduction == "mean":
        counted = labels != ignore_index
        total = counted.sum() if weight is None else (weight[labels * counted] * counted).sum()
        # With no label counted, PyTorch gives NaN for the loss and zero for its gradients.
        loss = torch.where(counted.any(), loss / torch.where(counted.any(), total, 1), torch.nan)
    is_widened = torch.is_autocast_enabled(device.type) and logits.dtype != torch.float64
    return loss.to(torch.float32 if is_widened else logits.dtype).reshape(
        target.shape if reduction == "none" else ()
    )
