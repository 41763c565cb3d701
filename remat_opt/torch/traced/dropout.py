"""Dropout on the CPU, as eager PyTorch rounds it, with the mask as a tensor of its own.

Drawing the mask is slow and keeping it is cheap, while applying it again is quick. The fused
operation would tie the two together, and in bfloat16 it rounds differently.
"""

from typing import Any

import torch

aten = torch.ops.aten


@torch.library.custom_op("remat_opt::dropout_mask", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _mask(shape: list[int], strides: list[int], kept: float) -> torch.Tensor:
    """Laid out as eager's is, since that decides which element gets which draw."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(kept)


@_mask.register_fake
def _fake_mask(shape: list[int], strides: list[int], kept: float) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu")


def _dropout(x: torch.Tensor, rate: float, train: bool | None) -> Any:
    if x.device.type != "cpu" or train is False or not 0 < rate < 1:
        return NotImplemented
    mask = _mask(list(x.shape), list(torch.empty_like(x).stride()), 1 - rate)
    return _apply(x, mask, 1 - rate), mask


def _backward(gradient: torch.Tensor, mask: torch.Tensor, scale: float) -> Any:
    is_ours = gradient.device.type == "cpu" and scale > 1
    return _apply(gradient, mask, 1 / scale) if is_ours else NotImplemented


def _apply(x: torch.Tensor, mask: torch.Tensor, kept: float) -> torch.Tensor:
    # As bytes, a mask converts several times faster.
    return x * (mask.view(torch.uint8) * (torch.ones((), dtype=x.dtype) / kept))


DECOMPOSITIONS = {aten.native_dropout.default: _dropout, aten.native_dropout_backward.default: _backward}
