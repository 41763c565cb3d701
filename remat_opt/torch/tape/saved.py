"""What autograd holds in place of a saved tensor."""

from collections.abc import Callable
from typing import Any

import torch

from remat_opt.torch.private.modes import unseen_by_dynamo
from remat_opt.torch.private.tensors import version_of, whole_of
from remat_opt.torch.runtime.slots import Slot
from remat_opt.torch.tensors import Layout, note_use, pools


class Saved:
    """A slot and a layout, or the tensor itself. Under hooks, autograd leaves checking versions to us."""

    __slots__ = ("__dict__", "__weakref__", "base", "counter", "follower", "sequence", "tensor", "version")

    tensor: Any  # with a slot, it is set just before its node runs
    slot: Slot | None = None
    layout: Layout | None = None
    counter: torch.Tensor | None  # its version follows the tensor's, once anyone could write to that
    version: int
    base: Callable[[], torch.Tensor | None]  # the model's tensor, weakly
    ordinal = 0  # how many were saved before it
    sequence: int  # autograd's count of nodes, whose last saves it
    follower: Any

    @unseen_by_dynamo
    def unpack(self) -> torch.Tensor:
        counter = self.counter
        if counter is not None and version_of(counter) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{counter.dtype} {list((self.layout or counter).shape)}] is at version "
                f"{version_of(counter)}; expected version {self.version} instead."
            )
        tensor = (
            self.follower.unpack(self) if self.tensor is None or self.follower.is_waiting else self.tensor
        )
        if pools and self.slot is None:
            note_use([tensor])
        return tensor


def bytes_kept(tensor: torch.Tensor) -> int:
    """What saving it keeps alive. Asking for its storage would take longer."""
    whole = whole_of(tensor)
    return whole.numel() * whole.itemsize
