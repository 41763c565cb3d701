"""Noticing a change to a storage that no recorded operation made."""

import ctypes

import torch

from remat_opt.torch.optimizers import steps_so_far, was_stepped
from remat_opt.torch.tensors import bytes_of

_SAMPLE_BYTES = 256
_NOTHING = torch.empty(0, device="cpu")
_WATCHABLE = ("cpu", "cuda")

# A storage is made copy-on-write, with no second owner. Whoever asks for a writable pointer, as NumPy, Triton
# and C++ extensions do, clears that mark and copies nothing.
is_marked = torch._C._is_cow_tensor


def mark(tensor: torch.Tensor) -> bool:
    """False where the storage cannot be marked."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def can_mark(device: torch.device) -> bool:
    return device.type in _WATCHABLE


def unmark(storage: torch.UntypedStorage) -> None:
    storage.data_ptr()


def checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """It stays on the device, so that only a comparison waits for it."""
    data = bytes_of(storage)
    whole = len(data) // 8 * 8
    return data[:whole].view(torch.int64).sum() + data[whole:].sum()


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose `_version` follows that of `tensor`."""
    counter = tensor.detach()
    counter.data = _NOTHING if tensor.is_cpu else tensor.new_empty(0)
    return counter


def _sample(storage: torch.UntypedStorage, offset: int) -> bytes:
    return ctypes.string_at(
        storage.data_ptr() + offset, max(0, min(storage.nbytes() - offset, _SAMPLE_BYTES))
    )


class Seal:
    """On a storage that others can reach: its version, optimizers' steps and, on the CPU, its first bytes.

    The bytes catch a write through `.data` or NumPy, which leaves the version as it was. With no tensor
    to ask, the whole storage is summed.
    """

    __slots__ = ("_offset", "_sample", "_steps", "_sum", "_version", "tensor")

    def __init__(self, storage: torch.UntypedStorage, tensor: torch.Tensor | None) -> None:
        self.tensor = None if tensor is None or tensor.is_inference() else tensor
        self._version = 0 if self.tensor is None else self.tensor._version
        self._steps = steps_so_far()
        self._sum = checksum(storage) if tensor is None else None
        self._offset = 0 if tensor is None else tensor.storage_offset() * tensor.element_size()
        self._sample = _sample(storage, self._offset) if tensor is not None and tensor.is_cpu else None

    def let_go(self) -> None:
        """Stop holding the tensor's place in the autograd graph, which may hold this seal."""
        if self.tensor is not None and not self.tensor.is_leaf:
            self.tensor = version_counter(self.tensor)

    def is_broken(self, storage: torch.UntypedStorage) -> bool:
        return (
            (self.tensor is not None and self.tensor._version != self._version)
            or was_stepped(storage, self._steps)
            or (self._sample is not None and _sample(storage, self._offset) != self._sample)
            or (self._sum is not None and not torch.equal(checksum(storage), self._sum))
        )
