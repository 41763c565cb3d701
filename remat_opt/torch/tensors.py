"""Tensors apart from their values."""

from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from remat_opt.torch.devices import block_bytes


class Layout(NamedTuple):
    """How a tensor views its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device)

    @property
    def extent(self) -> int:
        """The elements from its first to its last."""
        spans = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else 1 + sum(spans)

    def view(self, storage: torch.UntypedStorage) -> torch.Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=self.device)
        return blank.set_(storage, self.offset, self.shape, self.strides)

    def made_up(self, integers: int = 0) -> torch.Tensor:
        """Values to measure an operation on."""
        value = 0.5 if self.dtype.is_floating_point or self.dtype.is_complex else integers
        flat = torch.full((self.extent,), value, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.shape, self.strides)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storage_bytes(tensor: torch.Tensor) -> int:
    """What the allocator may hand out for its storage."""
    return block_bytes(tensor.untyped_storage().nbytes(), tensor.device)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage and a layout say all that there is to say of it."""
    return not torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL


def _keys(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr()
    return bits


_UNUSUAL = _keys(
    "Python",
    "Conjugate",
    "Negative",
    "ZeroTensor",
    "Sparse",
    "SparseCsr",
    "Quantized",
    "NestedTensor",
    "MkldnnCPU",
    "Functionalize",
    "FuncTorchBatched",
    "FuncTorchGradWrapper",
) | (_keys("Meta") & ~_keys("CPU"))
