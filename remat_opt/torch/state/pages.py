"""One storage that can leave the device, and the two ways in which it does."""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from remat_opt.errors import FileError
from remat_opt.frontends.transfers import READS, WRITES
from remat_opt.torch.devices import block_bytes
from remat_opt.torch.private.storages import exchange_memory, storage_at
from remat_opt.torch.private.tensors import is_marked, is_plain, is_sole_holder, mark, strongly
from remat_opt.torch.runtime.paging import StreamCopy
from remat_opt.torch.seals import Seal
from remat_opt.torch.state.homes import Home, Homes, is_from_a_file, let_system_reclaim
from remat_opt.torch.tensors import PAGE, bytes_of, page_of

LEAST_BYTES = 2**14  # a smaller tensor is not worth a mapping


def is_pageable(tensor: torch.Tensor, device: torch.device) -> bool:
    """Not where something may hold its address: a NumPy array, or another process."""
    if tensor.device != device or torch.nn.parameter.is_lazy(tensor) or not is_plain(tensor):
        return False
    storage = tensor.untyped_storage()
    if storage.nbytes() < LEAST_BYTES or page_of(tensor) is not None:
        return storage.nbytes() >= LEAST_BYTES
    if storage.resizable():
        return not (tensor.is_cpu and storage.is_shared())
    if is_marked(tensor) or mark(tensor):  # the memory is PyTorch's own
        storage.data_ptr()
        return is_sole_holder(tensor)
    return tensor.is_cpu and is_from_a_file(storage.data_ptr())


class Page:
    """The storage holds it, and it holds the home, so a home lasts as long as anything can point at it.

    It comes in by `fetch` and `arrive`, and goes out by `write` and `leave`. The first of each only begins.
    """

    is_copied = False  # so a transfer takes room while it runs, and a page can be used while it is away

    def __init__(
        self, storage: torch.UntypedStorage, homes: Homes, on_loss: Callable[["Page"], None]
    ) -> None:
        self.bytes, self.size = storage.nbytes(), block_bytes(storage.nbytes(), storage.device)
        self.homes, self.on_loss = homes, on_loss
        self.pool: Any = None
        self.key: Hashable = None  # the same from step to step; None for what may be a temporary
        self.home: Home | None = None
        self.is_changed = True  # since it was last at home, as far as its calls show
        self.stays_home: float = 0  # for so many more steps, since someone has its address
        self._storage, self._could_resize = weakref.ref(storage, self._lose), storage.resizable()
        vars(storage)[PAGE] = self

    @property
    def storage(self) -> Any:
        return strongly(self._storage())

    def _lose(self, _: object) -> None:
        if self.home is not None:
            self.homes.take_back(self.home)
        self.home = None
        self.on_loss(self)

    def may_move(self) -> bool:
        """Not if it has been resized, shared or given to NumPy, out of our sight."""
        storage = self.storage
        if storage is None or storage.nbytes() != self.bytes:
            return False
        is_shared = storage.device.type == "cpu" and storage.is_shared()
        return self.home is not None or (storage.resizable() == self._could_resize and not is_shared)

    def fetch(self) -> None:
        raise NotImplementedError

    def arrive(self, *, is_written: bool) -> None:
        raise NotImplementedError

    def write(self) -> bool:
        """Returns whether any bytes move."""
        raise NotImplementedError

    def leave(self) -> None:
        raise NotImplementedError

    def _at_home(self) -> torch.UntypedStorage:
        assert self.home is not None
        return storage_at(self.home.address, self.homes.device, self.bytes)

    def release(self) -> None:
        """Make it an ordinary tensor again, unless someone has its address."""
        if (storage := self.storage) is None or self.stays_home == math.inf:
            return
        if self.home is not None and storage.data_ptr() == self.home.address:
            exchange_memory(storage, bytes_of(storage).clone().untyped_storage())
        del vars(storage)[PAGE]
        self._lose(None)


class MappedPage(Page):
    """On the CPU it is computed on where it lies. Once it has a file, its address never changes."""

    _is_fetched = False

    def fetch(self) -> None:
        if self.home is not None and not self._is_fetched:
            self._is_fetched = True
            self.home.read_ahead()

    def arrive(self, *, is_written: bool) -> None:
        if is_written and not self.is_changed and self.home is not None and not self.home.make_writable():
            raise FileError(
                f"Cannot write to a page in {self.homes.folder}. Make room there, or check that disk."
            )
        self.is_changed |= is_written

    def write(self) -> bool:
        if self.home is None and (storage := self.storage) is not None:
            address = storage.data_ptr()
            self.home = self.homes.in_file(self.bytes, address)
            if not self._could_resize:  # the mapping of a checkpoint outlives this part of it
                let_system_reclaim(address, self.bytes)
            exchange_memory(storage, self._at_home())
        was_changed, self.is_changed = self.is_changed, False
        return was_changed

    def leave(self) -> None:
        self._is_fetched = False
        if self.home is not None:
            self.home.leave_memory()


class CopiedPage(Page):
    """On an accelerator it is copied beside compute. While it is away, kernels read it over the bus.

    A seal on the device's copy shows writes that no call has announced.
    """

    is_copied = True
    copy: Callable[..., Any] = StreamCopy
    _coming: torch.UntypedStorage | None = None
    _moving: Any = None
    _seal: Seal | None = None
    _is_away = False

    def _lose(self, _: object) -> None:
        self._wait()
        self._coming = self._seal = None
        super()._lose(_)

    def _wait(self) -> None:
        if self._moving is not None:
            self._moving.wait()
            self._moving = None

    def fetch(self) -> None:
        if self._is_away and self._coming is None and self.home is not None and not self.stays_home:
            self._coming = torch.UntypedStorage(self.bytes, device=self.homes.device)
            self._moving = self.copy(READS, self._coming, self.home.as_tensor(), writes=False)

    def arrive(self, *, is_written: bool) -> None:
        self.fetch()
        self._wait()
        if self._coming is not None:
            exchange_memory(self.storage, self._coming)
            self._coming, self._is_away = None, False
            self._seal = None if is_written else Seal(bytes_of(self.storage))
        self.is_changed |= is_written and not self._is_away

    def write(self) -> bool:
        if self._is_away or (storage := self.storage) is None:
            return False
        if not (self.is_changed or self._seal is None or self._seal.is_broken(bytes_of(storage))):
            return False
        self._wait()
        self.home = self.home or self.homes.for_accelerator(self.bytes)
        source = storage_at(storage.data_ptr(), storage.device, self.bytes)  # the owner waits as it is freed
        self._moving = self.copy(WRITES, source, self.home.as_tensor(), writes=True)
        self.is_changed, self._seal = False, Seal(bytes_of(storage))
        return True

    def leave(self) -> None:
        self.write()
        self._wait()
        self._coming = self._seal = None
        if not self._is_away and (storage := self.storage) is not None:
            exchange_memory(storage, self._at_home())
            self._is_away = True
        if self.home is not None:
            self.home.leave_memory()
