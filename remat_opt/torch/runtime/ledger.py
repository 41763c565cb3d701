"""The tensors that a budget covers and no step made, such as those of a loss outside the model."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.tensors import PAGE


class _Entry(weakref.ref):
    __slots__ = ("device", "key", "size")

    key: int
    size: int
    device: torch.device


class _Hidden:
    """Stands for what autograd has saved inside a call. The call's node holds it."""


class Ledger:
    """`live` has the bytes on each device, and `most` the most so far. A storage leaves it as it is freed."""

    def __init__(self) -> None:
        self.live: defaultdict[torch.device, int] = defaultdict(int)
        self.most: defaultdict[torch.device, int] = defaultdict(int)
        self._entries: dict[int, _Entry] = {}  # by the id of the storage
        self._hidden: set[int] = set()
        self._older: Mapping[int, Any] | None = None  # the storages from before the budget

    def add(self, storages: Iterable[torch.UntypedStorage]) -> int:
        """Returns the bytes that were new."""
        new = {id(x): x for x in storages if id(x) not in self._entries and PAGE not in vars(x)}.values()
        return sum(self._enter(x, block_bytes(x.nbytes(), x.device), x.device) for x in new)

    def count_from_now(self) -> None:
        """Some tensors come from no call that a mode sees, as from a file. From now on they are adopted."""
        if self._older is None:
            tensors = (
                x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and is_plain(x)
            )
            self._older = weakref.WeakValueDictionary(
                {id(y): y for x in tensors for y in [x.untyped_storage()]}
            )

    @property
    def is_for_a_block(self) -> bool:
        return self._older is not None

    def adopt(self, storages: Iterable[torch.UntypedStorage]) -> int:
        older = self._older
        return 0 if older is None else self.add(x for x in storages if id(x) not in older)

    def add_hidden(self, node: Any, size: int, device: torch.device) -> None:
        token = node.metadata["remat_opt"] = _Hidden()
        self._hidden.add(id(token))
        self._enter(token, size, device)

    def release_hidden(self) -> None:
        """A backward pass frees them, though their nodes live on."""
        for key in list(self._hidden):
            if (entry := self._entries.get(key)) is not None:
                self._freed(entry)

    def remove(self, storage: torch.UntypedStorage) -> None:
        """It has become paged state, which its pool counts."""
        if (entry := self._entries.get(id(storage))) is not None:
            self._freed(entry)

    def clear(self) -> None:
        for table in (self.live, self._entries, self._hidden):
            table.clear()

    def overlap(self, counted: Mapping[int, int]) -> int:
        """Its part of the bytes that are counted elsewhere, which go by the id of their storage."""
        entries = self._entries
        both = counted.keys() & entries.keys()
        return sum(min(counted[key], entry.size) for key in both if (entry := entries.get(key)) is not None)

    def _enter(self, owner: Any, size: int, device: torch.device) -> int:
        entry = self._entries[id(owner)] = _Entry(owner, self._freed)
        entry.key, entry.size, entry.device = id(owner), size, device
        self.live[device] += size
        self.most[device] = max(self.most[device], self.live[device])
        return size

    def _freed(self, entry: _Entry) -> None:
        if self._entries.pop(entry.key, None) is not None:
            self._hidden.discard(entry.key)
            self.live[entry.device] -= entry.size
