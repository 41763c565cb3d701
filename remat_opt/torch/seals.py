"""Noticing any write to a tensor that a rerun will read, whether or not a version counter sees it.

A seal is a checksum of every byte. On an accelerator a comparison would wait for the device, so there the
storage is also marked: while the mark stands nobody can have written. Once it is gone someone has taken a
pointer, perhaps only to read, and the checksum decides. Some CPU kernels fail on a marked tensor.
"""

import ctypes
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from remat_opt.torch.private.tensors import is_marked, mark
from remat_opt.torch.tensors import Layout, bytes_of, note_use, pools

LARGEST_COPY = 2**20  # of a tensor from before the step that is copied just in case
_LARGEST_CRC = 2**15  # summing is quicker beyond it
_ROW_BYTES = 8 * 509  # a prime number of words, so that moving values about changes the columns' sums
_VOLATILE = "remat_opt_is_volatile"


def checksum(tensor: torch.Tensor) -> Any:
    """Of its storage from its first byte to its last. On an accelerator it stays there."""
    if pools:
        note_use([tensor])
    storage, start = tensor.untyped_storage(), 0
    stop = storage.nbytes()
    if tensor.nbytes != stop:
        start = tensor.storage_offset() * tensor.element_size()
        stop = start + Layout.of(tensor).extent * tensor.element_size()
    if stop - start <= _LARGEST_CRC and tensor.is_cpu:
        was_marked = is_marked(tensor)
        found = zlib.crc32(ctypes.string_at(storage.data_ptr() + start, stop - start))
        return found if not was_marked or mark(tensor) else None
    data, first = bytes_of(storage), min(stop, start + -start % 8)
    last = stop - (stop - first) % _ROW_BYTES
    parts = [data[first:last].view(-1, _ROW_BYTES).view(torch.int64).sum(0)] if last > first else []
    parts += [data[a:b].clone() for a, b in ((start, first), (last, stop)) if b > a]
    return tuple(zlib.crc32(x.numpy()) for x in parts) if tensor.is_cpu else parts


def are_equal(one: Any, other: Any) -> bool:
    """Of two checksums."""
    if type(one) is not list:
        return bool(one == other)
    return len(one) == len(other) and all(map(torch.equal, one, other))


class _Mark:
    """One marking of a storage. It goes with the last of its seals, since it would hinder a resize."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage: Callable[[], Any] = weakref.ref(
            storage
        )  # it gives None once a later one has replaced it

    def __del__(self) -> None:
        if (storage := self.storage()) is not None:
            storage.data_ptr()


_marks: weakref.WeakValueDictionary[int, _Mark] = weakref.WeakValueDictionary()


def _mark_of(tensor: torch.Tensor) -> _Mark | None:
    storage = tensor.untyped_storage()
    earlier = _marks.get(id(storage))
    if earlier is not None and earlier.storage() is storage and is_marked(tensor):
        return earlier
    if earlier is not None:
        earlier.storage = type(None)
    new = _marks[id(storage)] = _Mark(storage)
    return new if mark(tensor) else None


def is_waited_for(tensor: torch.Tensor) -> bool:
    """Whether reading it back would make the host wait."""
    return not tensor.is_cpu


class Seal:
    __slots__ = ("_checked", "_checksum", "_is_whole", "_mark")

    def __init__(self, tensor: torch.Tensor) -> None:
        """A slot's seal is on its whole storage, which a vector of bytes stands for."""
        self._is_whole = tensor.dtype is torch.uint8 and tensor.nbytes == tensor.untyped_storage().nbytes()
        self._checksum, self._checked = checksum(tensor), None
        self._mark = _mark_of(tensor) if is_waited_for(tensor) else None

    def is_broken(self, tensor: torch.Tensor, moment: Any = None) -> bool:
        """Within one `moment`, in which none of the user's code runs, it is summed only once."""
        stands = self._mark is not None and self._mark.storage() is not None and is_marked(tensor)
        if stands or (moment is not None and moment is self._checked):
            return False
        sealed = bytes_of(tensor.untyped_storage()) if self._is_whole else tensor
        if are_equal(checksum(sealed), self._checksum):
            self._checked, self._mark = moment, self._mark and _mark_of(tensor)
            return False
        if tensor.nbytes <= LARGEST_COPY:
            vars(tensor.untyped_storage())[_VOLATILE] = True
        return True


def is_better_copied(tensor: torch.Tensor, *, is_weight: bool) -> bool:
    """It has changed unseen before, or another owner has its memory: NumPy, a data loader, a transfer."""
    storage = tensor.untyped_storage()
    return _VOLATILE in storage.__dict__ or not (is_weight or storage.resizable())


def marked(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [x for x in tensors if is_marked(x)]


def unmarked(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Takes off the marks, and returns the tensors that had one."""
    found = marked(tensors)
    for tensor in found:
        tensor.untyped_storage().data_ptr()
    return found


def mark_again(tensors: Iterable[torch.Tensor]) -> bool:
    """After a kernel that is known only to read them. Returns whether any had lost its mark."""
    return sum(mark(x) for x in tensors if not is_marked(x)) > 0
