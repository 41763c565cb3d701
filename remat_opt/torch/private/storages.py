"""Pointing a storage at other memory, so that every view of it follows. Setting `.data` moves only one."""

import ctypes
from typing import Any

import torch

storage_at = (
    torch._C._construct_storage_from_data_pointer
)  # of an address, a device and a size; it owns nothing

# In a `StorageImpl`, after its table of methods and its counts: the address, its deleter and its context.
_POINTER_OFFSET, _POINTER_WORDS = 16, 3


def exchange_memory(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """They are of one size and device. Before PyTorch 2.12 there is no method for it."""
    addresses = [x.data_ptr() for x in (one, other)]  # which also ends any copy-on-write
    if hasattr(one, "_swap_data_ptr_"):
        one._swap_data_ptr_(other)
        return
    first: Any
    second: Any
    first, second = (
        (ctypes.c_uint64 * _POINTER_WORDS).from_address(x._cdata + _POINTER_OFFSET) for x in (one, other)
    )
    if [first[0], second[0]] != addresses:
        raise RuntimeError("This build of PyTorch cannot page weights. Install version 2.12 or later.")
    first[:], second[:] = second[:], first[:]
