"""What DDP and FSDP hold through a step, beyond the parameters and their gradients. Neither tells."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

REPLICATE = "_replicate_for_data_parallel"  # the only method that `nn.DataParallel` calls on a model


def is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_local_tensor") or hasattr(parameter, "_fsdp_flattened")


def share_sharding(model: torch.nn.Module, wrapper: torch.nn.Module) -> None:
    """FSDP finds its state by the module's identity."""
    if torch.distributed.is_available():
        from torch.distributed._composable_state import _get_module_state, _insert_module_state

        if (state := _get_module_state(model)) not in (None, model):
            _insert_module_state(wrapper, state)


def bucket_bytes(roots: Iterable[torch.nn.Module], trained: int, gradients: int) -> int:
    """DDP's buckets are one more copy of the gradients, unless those are views of them."""
    for module in (*roots, DistributedDataParallel._get_active_ddp_module()):
        if isinstance(module, DistributedDataParallel):
            return trained - gradients * module.gradient_as_bucket_view
    return 0


def is_data_parallel(roots: Iterable[torch.nn.Module], parameters: Iterable[torch.Tensor]) -> bool:
    modules = (DistributedDataParallel._get_active_ddp_module(), *(y for x in roots for y in x.modules()))
    return any(isinstance(x, DistributedDataParallel) for x in modules) or any(map(is_sharded, parameters))


def unreduced_sizes(roots: Iterable[torch.nn.Module]) -> list[int]:
    """FSDP keeps whole gradients from a step that does not reduce them until the next that does."""
    return [
        x._orig_size.numel() * x.sharded_param.dtype.itemsize
        for root in roots
        for module in root.modules()
        for group in _groups(module)
        for x in group.fsdp_params
        if x.sharded_param.requires_grad and (not group.reduce_grads or _has_whole_gradient(x))
    ]


def _groups(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _has_whole_gradient(parameter: Any) -> bool:
    whole = getattr(parameter, "_unsharded_param", None)
    return parameter.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None)
