"""Recognising a linear layer's call, and whether it runs where it can be put off."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from remat_opt.torch.private.autograd import is_transformed, top_hooks
from remat_opt.torch.private.modes import Modes, dispatch_mode_count
from remat_opt.torch.splitting.steps import Step


class Product(NamedTuple):
    """A call of `linear`, or of `addmm`, whose weight is the other way round."""

    function: str
    rows: torch.Tensor
    weights: list[torch.Tensor]  # and the bias, if there is one
    inputs: int
    results: int
    dtype: torch.dtype

    @classmethod
    def of(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Product | None":
        """None for any other call, and for one that PyTorch may refuse."""
        if func is torch.nn.functional.linear and args:
            given = (*args, kwargs.get("weight"), kwargs.get("bias"))
            function, (rows, *weights) = "linear", (x for x in given if x is not None)
        elif func is torch.addmm and len(args) == 3 and not kwargs:
            function, rows, weights = "addmm", args[1], [args[2], args[0]]
        else:
            return None
        if not (isinstance(rows, torch.Tensor) and weights and all(map(is_dense, weights))):
            return None
        if weights[0].dim() != 2 or rows.is_nested or any(x.device != rows.device for x in weights):
            return None
        results, inputs = weights[0].shape[:: 1 if function == "linear" else -1]
        has_rows = rows.dim() == 2 or (rows.dim() > 2 and function == "linear")
        if not has_rows or rows.shape[-1] != inputs or any(x.shape != (results,) for x in weights[1:]):
            return None
        lowered = autocast_of(rows.device)
        kinds = {lowered if lowered and x.dtype != torch.float64 else x.dtype for x in (rows, *weights)}
        return cls(function, rows, weights, inputs, results, *kinds) if len(kinds) == 1 else None

    def step(self, source: int) -> Step:
        return Step(self.function, [source], self.dtype, self.results, len(self.weights))


def autocast_of(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def is_dense(x: Any) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return is_plain and x.is_floating_point() and not (x.is_nested or x.is_meta)


def has_other_hooks() -> bool:
    """As inside the model's own checkpointing."""
    hooks = top_hooks()
    return hooks is not None and not str(getattr(hooks[1], "__module__", "")).startswith("remat_opt.")


def other_dispatch_modes() -> list[Any]:
    """A split runs other operators than eager's, so a mode that changes some would give other results."""
    modes = Modes.of_the_caller().dispatch if dispatch_mode_count() else ()
    return [x for x in modes if not type(x).__module__.startswith("torch.")]


def may_put_off() -> bool:
    """Whether a call would do the same if it ran later."""
    return not (is_transformed() or has_other_hooks() or other_dispatch_modes())
