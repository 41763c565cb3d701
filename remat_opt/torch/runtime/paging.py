"""Where paged storages go: from an accelerator to host memory, and otherwise to files."""

import ctypes
import os
import random
import time
import weakref
from contextlib import suppress
from functools import cache, partial
from typing import Any, Protocol

import torch

from remat_opt._support.files import PathLike
from remat_opt.core.storage import Storage
from remat_opt.frontends.bandwidth import fitted_storage
from remat_opt.frontends.page_files import Extent, PageFile
from remat_opt.frontends.transfers import READS, WRITES, Transfer
from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.tensors import bytes_of

_TIMED_PAGES = 4  # in a row, as a step writes them
_LINK_PAGE = 2**26  # a link is timed on pages this large, since a smaller one's time is mostly latency
_LEAST_QUEUED = 2**16  # a smaller page is written sooner than it is handed to a thread


class _Moving(Protocol):
    """A transfer, which keeps its storage alive until it is waited for."""

    @property
    def has_ended(self) -> bool: ...

    def wait(self) -> None: ...


class StreamCopy:
    """A copy between a CUDA storage and pinned memory. Waiting holds up the stream, and not the host."""

    def __init__(
        self, queue: str, storage: torch.UntypedStorage, host: torch.Tensor, *, writes: bool
    ) -> None:
        self._storage: torch.UntypedStorage | None = None
        self._owner, side = torch.cuda.current_stream(storage.device), _stream(storage.device, queue)
        # Kernels that are still queued may be making the value, or using this memory for another tensor.
        side.wait_stream(self._owner)
        try:
            with torch.cuda.stream(side), unrecorded():
                target, source = (host, bytes_of(storage)) if writes else (bytes_of(storage), host)
                target.copy_(source, non_blocking=True)
        finally:
            self.event = side.record_event()
            self._storage = storage

    @property
    def has_ended(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        """The allocator reuses a block in its stream's order, so that stream waits before the block goes."""
        if self._storage is not None:
            for stream in {self._owner, torch.cuda.current_stream(self._storage.device)}:
                stream.wait_event(self.event)
            self._storage = None

    def __del__(self) -> None:
        with suppress(RuntimeError):  # a forked process has no CUDA
            self.wait()


@cache
def _stream(device: torch.device, queue: str) -> Any:
    return torch.cuda.Stream(device)


class Arrival:
    """A page on its way back. `storage` is allocated, and holds the value only after `wait`."""

    def __init__(
        self, storage: torch.UntypedStorage, moving: _Moving | None, host: torch.UntypedStorage | None = None
    ) -> None:
        self.storage, self._moving, self._host = storage, moving, host

    def wait(self) -> torch.UntypedStorage:
        if self._moving is not None:
            self._moving.wait()
        if self._host is not None:
            with unrecorded():
                bytes_of(self.storage).copy_(bytes_of(self._host))
        self._moving = self._host = None
        return self.storage


class Page:
    """A copy of a storage, which lasts as long as this object. The storage must not change before `wait`."""

    def __init__(
        self, storage: torch.UntypedStorage, file: Extent | None, queues: tuple[str, str] | None
    ) -> None:
        self._device, self._size = storage.device, storage.nbytes()
        self._queues = queues or (None, None)
        self._writing: _Moving | None = None
        self._copy: Extent | torch.Tensor
        if file is not None:
            self._copy = file
            if self._size < _LEAST_QUEUED:
                self._queues = (None, None)
            self._writing = Transfer(self._queues[0], partial(file.write, _memory(_on_host(storage))))
        elif queues and self._device.type == "cuda" and (pinned := _pinned(self._size)) is not None:
            self._copy, self._writing = pinned, StreamCopy(queues[0], storage, pinned, writes=True)
        else:
            self._copy, self._queues = bytes_of(_on_host(storage)), (None, None)
        if not queues:
            self.wait()

    @property
    def is_written(self) -> bool:
        return self._writing is None or self._writing.has_ended

    def wait(self) -> None:
        """For the write, after which the page no longer keeps the storage alive."""
        if self._writing is not None:
            self._writing.wait()

    def fetch(self) -> Arrival:
        self.wait()
        storage, reads = torch.UntypedStorage(self._size, device=self._device), self._queues[1]
        if isinstance(self._copy, Extent):
            host = None if self._device.type == "cpu" else torch.UntypedStorage(self._size, device="cpu")
            reading = Transfer(reads, partial(self._copy.read, _memory(storage if host is None else host)))
            return Arrival(storage, reading, host)
        if reads is None:
            return Arrival(storage, None, self._copy.untyped_storage())
        assert isinstance(self._writing, StreamCopy)
        _stream(self._device, reads).wait_event(self._writing.event)
        return Arrival(storage, StreamCopy(reads, storage, self._copy, writes=False))


def _memory(storage: torch.UntypedStorage) -> memoryview:
    """A view that keeps the storage alive. One through NumPy would stop it from ever being resized."""
    array: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    array.owner = storage
    return memoryview(array)


def _on_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    with unrecorded():
        return storage if storage.device.type == "cpu" else bytes_of(storage).cpu().untyped_storage()


def _pinned(size: int) -> torch.Tensor | None:
    """None where the system will lock no more memory."""
    with suppress(RuntimeError), unrecorded():
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return None


class Pager:
    """Writes the pages of one step. With `channels` its transfers run beside compute, in that many queues."""

    def __init__(self, directory: PathLike | None, channels: int | None = None) -> None:
        self._directory = directory
        self._queues = (WRITES, WRITES if channels == 1 else READS) if channels else None
        self._file: weakref.ref[PageFile] | None = None

    def write(self, storage: torch.UntypedStorage) -> Page:
        if storage.device.type != "cpu" and self._directory is None:
            return Page(storage, None, self._queues)
        file = (self._file() if self._file else None) or PageFile(self._directory)
        self._file = weakref.ref(file)
        return Page(storage, Extent(file, storage.nbytes()), self._queues)


def measured_storage(directory: PathLike | None, channels: int | None, device: torch.device) -> Storage:
    """How fast a `Pager` moves pages of this device. It is timed once in a process."""
    device = torch.device("cpu") if device.type == "meta" else device
    return _measured(None if directory is None else os.path.abspath(directory), channels and 2, device)


@cache
def _measured(directory: str | None, channels: int | None, device: torch.device) -> Storage:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def seconds_for(size: int) -> tuple[float, float]:
        noise = random.Random(0).randbytes(size)  # some file systems would compress zeros
        storage = torch.frombuffer(bytearray(noise), dtype=torch.uint8).to(device).untyped_storage()
        pager, start = Pager(directory, channels), now()
        pages = [pager.write(storage) for _ in range(_TIMED_PAGES)]
        for page in pages:
            page.wait()
        del storage
        middle = now()
        for page in pages:
            page.fetch().wait()
        return (middle - start) / _TIMED_PAGES, (now() - middle) / _TIMED_PAGES

    return fitted_storage(seconds_for) if device.type == "cpu" else fitted_storage(seconds_for, _LINK_PAGE)
