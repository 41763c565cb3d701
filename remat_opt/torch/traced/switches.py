"""PyTorch's global settings that decide which operations a trace holds."""

from collections.abc import Hashable

import torch


def switches(device: torch.device) -> Hashable:
    backends, cuda = torch.backends, torch.backends.cuda
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", device.type)
    ]
    attention = (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        backends.mha.get_fastpath_enabled(),
        *torch._C._get_sdp_priority_order(),
    )
    return (
        *autocast,
        torch.is_autocast_cache_enabled(),
        attention,
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
        (backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.deterministic),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
    )
