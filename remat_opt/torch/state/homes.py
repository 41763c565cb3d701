"""Memory outside the budget, where the device can reach it: a mapped file, or pinned host memory."""

import ctypes
import errno
import mmap
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from remat_opt._support.files import PathLike
from remat_opt._support.units import format_bytes
from remat_opt.errors import FileError
from remat_opt.frontends.page_files import cannot_page
from remat_opt.torch.devices import free_bytes

_PAGEOUT, _POPULATE_WRITE = 21, 23  # Linux's advice, for which Python has no names
_READS_PAGEABLE_MEMORY = 88  # among a CUDA device's attributes
_HOST_SHARE_LEFT = 0.1  # of the host's memory, which is never pinned
_CPU = torch.device("cpu")


@cache
def _libc() -> Any:
    library, (pointer, size, number) = ctypes.CDLL(None, use_errno=True), _C_TYPES
    library.mmap.restype, library.mmap.argtypes = pointer, [pointer, size, number, number, number, size]
    library.munmap.argtypes, library.madvise.argtypes = [pointer, size], [pointer, size, number]
    return library


_C_TYPES = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Home:
    """A shared mapping of a file, or of nothing. Python's own `mmap` would hold a descriptor for each."""

    def __init__(self, size: int, descriptor: int = -1) -> None:
        flags = mmap.MAP_SHARED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
        self.size, self.is_pinned = size, False
        self.address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc().munmap, self.address, size).atexit = False

    def as_tensor(self) -> torch.Tensor:
        array: Any = (ctypes.c_ubyte * self.size).from_address(self.address)
        array.owner = self
        return torch.frombuffer(array, dtype=torch.uint8)

    def read_ahead(self) -> None:
        _libc().madvise(self.address, self.size, mmap.MADV_WILLNEED)

    def make_writable(self) -> bool:
        """False if a write would kill the process, as on a full disk that copies on write."""
        return (
            not _libc().madvise(self.address, self.size, _POPULATE_WRITE)
            or ctypes.get_errno() != errno.EFAULT
        )

    def leave_memory(self) -> None:
        """Its bytes stay in the file. The system writes back only those that have changed."""
        if not self.is_pinned:
            _libc().madvise(self.address, self.size, mmap.MADV_DONTNEED)


class Homes:
    """Those of one device. Each file has no name, so nobody else can open it and it goes with its mapping."""

    def __init__(self, device: torch.device, directory: PathLike | None) -> None:
        self.device, self.folder = device, directory or _folder_on_disk()
        self._unused: defaultdict[int, list[Home]] = defaultdict(list)  # pinning is slower than a transfer

    def in_file(self, size: int, contents: int | None = None) -> Home:
        """`contents` is the address of its first bytes."""
        try:
            with tempfile.TemporaryFile(prefix="remat-opt-", dir=self.folder) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # so that a full disk shows now
                if contents is not None:
                    file.write((ctypes.c_ubyte * size).from_address(contents))
                    file.flush()
                return Home(size, file.fileno())
        except OSError as cause:
            raise FileError(cannot_page(self.folder, cause)) from None

    def for_accelerator(self, size: int) -> Home:
        if self._unused[size]:
            return self._unused[size].pop()
        if size <= _host_room():
            home = Home(size)
            if not int(torch.cuda.cudart().cudaHostRegister(home.address, size, 0)):
                home.is_pinned = True
                return home
        if not _reads_files(self.device):
            raise FileError(_host_is_full(size))
        return self.in_file(size)

    def take_back(self, home: Home) -> None:
        """A pinned one is kept for the next tensor of its size, such as the next step's gradient."""
        if home.is_pinned:
            self._unused[home.size].append(home)

    def require_room(self, size: int) -> None:
        """For what is about to be made, at a moment when an error would leave the weights half updated."""
        if self.device.type != "cpu":
            size -= _host_room() + sum(x.size for homes in self._unused.values() for x in homes)
            if size > 0 and not _reads_files(self.device):
                raise FileError(_host_is_full(size))
        if size > 0 and size > shutil.disk_usage(self.folder).free:
            cause = OSError(errno.ENOSPC, f"the optimizer's state needs {format_bytes(size)} more")
            raise FileError(cannot_page(self.folder, cause))

    def __del__(self) -> None:
        for home in (x for homes in self._unused.values() for x in homes):
            torch.cuda.synchronize(self.device)
            torch.cuda.cudart().cudaHostUnregister(home.address)


def _host_room() -> int:
    return free_bytes(_CPU) - int(_HOST_SHARE_LEFT * psutil.virtual_memory().total)


def _host_is_full(size: int) -> str:
    return (
        f"The host has no room to pin another {format_bytes(size)} of paged state, and this GPU's driver "
        "cannot read mapped files. Free some of the host's memory, raise the budget, or use NVIDIA's open "
        "kernel modules, which can. The weights are whole, and can be saved."
    )


@cache
def _reads_files(device: torch.device) -> bool:
    answer = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(
        ctypes.byref(answer), _READS_PAGEABLE_MEMORY, device.index
    )
    return bool(answer.value)


def _folder_on_disk() -> str:
    """Many systems keep their temporary folder in RAM, where a page would save nothing."""
    kinds = {Path(x.mountpoint): x.fstype for x in psutil.disk_partitions(all=True)}
    for folder in (Path(x).resolve() for x in (tempfile.gettempdir(), "/var/tmp")):
        kind = next((kinds[x] for x in (folder, *folder.parents) if x in kinds), None)
        if kind not in ("tmpfs", "ramfs") and os.access(folder, os.W_OK):
            return str(folder)
    return tempfile.gettempdir()


def is_from_a_file(address: int) -> bool:
    """Whether it lies in a private mapping of one, as the weights of a loaded checkpoint often do."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, _, _, inode, *_ = line.split()
        if address < int(span.partition(b"-")[2], 16):
            return rights.endswith(b"p") and inode != b"0"
    return False


def let_system_reclaim(address: int, size: int) -> None:
    """Take part of a mapped checkpoint out of the resident set, with no change to what its owner reads."""
    if is_from_a_file(address):
        _libc().madvise(address - address % mmap.PAGESIZE, size + address % mmap.PAGESIZE, _PAGEOUT)


def mapped_bytes() -> int:
    """Of all files, in this process's resident set."""
    return int(psutil.Process().memory_info().shared)
