"""A tensor's version, its base, who holds its storage, and the copy-on-write mark."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.utils import _pytree

# Under saved-tensor hooks autograd leaves its check of versions to the hooks.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
# A view keeps its base alive, so the base is what a weak reference can follow.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
# A tensor with no storage, which stands for a value that has not been computed.
make_wrapper = torch.Tensor._make_wrapper_subclass
is_alias_of = torch._C._is_alias_of
trees = _pytree  # it rebuilds the containers that libraries have registered with PyTorch

# A storage is marked by making it copy-on-write with no second owner. Whoever then takes a writable pointer,
# be it a kernel, NumPy or an extension, clears the mark and copies nothing. Nothing public sees them all.
lazy_clone = torch._lazy_clone
is_marked = torch._C._is_cow_tensor

_use_count = torch._C._storage_Use_Count
_NOTHING = torch.empty(0, device="cpu")


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if (base := tensor._base) is None else base


def changes_of(tensor: torch.Tensor) -> int:
    """Its version, or zero for one from inference mode, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def mark(tensor: torch.Tensor) -> bool:
    """False where the memory is not PyTorch's own, as for a NumPy array or a mapped file."""
    try:
        lazy_clone(tensor.data)
    except RuntimeError:
        return False
    return True


def is_sole_holder(tensor: torch.Tensor) -> bool:
    """Whether letting go of it would free its storage."""
    storage = tensor.untyped_storage()
    return bool(_use_count(storage._cdata) <= 2)  # the tensor, and the Python object just made


def strongly(referent: Any) -> Any:
    """Before torch 2.10, an object from a weak reference does not own its C++ half until it is told to."""
    if referent is not None and hasattr(referent, "_fix_weakref"):
        referent._fix_weakref()
    return referent


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose version follows that of `tensor`."""
    # Inside a dispatch mode, `detach` would otherwise give a version of its own.
    shares_versions = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with torch._C._DisableTorchDispatch(), shares_versions:
        counter = tensor.detach()
        counter.data = _NOTHING if tensor.is_cpu else tensor.new_empty(0)
    return counter


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage and a layout say all there is to say of it. Public tests need a dozen calls."""
    return not torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Of a distributed tensor. The public `to_local` would add a node to autograd's graph."""
    return getattr(tensor, "_local_tensor", tensor)


def stored_entries(sparse: torch.Tensor) -> int:
    """The public `values` refuses a tensor that is not coalesced."""
    return int(sparse._nnz())


def _keys(names: str) -> int:
    bits = 0
    for name in names.split():
        bits |= torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr()
    return bits


_UNUSUAL = _keys(
    "Python Conjugate Negative ZeroTensor Sparse SparseCsr Quantized NestedTensor MkldnnCPU Functionalize "
    "FuncTorchBatched FuncTorchGradWrapper"
) | (_keys("Meta") & ~_keys("CPU"))
