"""Where paged storages go: from an accelerator to host memory, and otherwise to files."""

import os
import shutil
import tempfile
import weakref
from itertools import count
from pathlib import Path

import torch

from remat_opt._support.files import PathLike
from remat_opt.errors import FileError
from remat_opt.torch.tensors import bytes_of


class _Folder:
    """It goes with its last page."""

    def __init__(self, directory: PathLike | None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="remat-opt-", dir=directory))
        self.names = count()
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a data loader's forked worker must leave it
        shutil.rmtree(folder, ignore_errors=True)


class Page:
    """A copy of a storage, which lasts as long as this object."""

    def __init__(self, data: torch.Tensor, folder: _Folder | None) -> None:
        self._device, self._size, self._folder = data.device, len(data), folder
        self._copy: torch.Tensor | Path = data.cpu()
        if folder is not None:
            path = folder.path / str(next(folder.names))
            path.write_bytes(memoryview(self._copy.numpy()))
            self._copy = path

    def read(self) -> torch.UntypedStorage:
        data = self._copy
        if isinstance(data, Path):
            path, data = data, torch.empty(self._size, dtype=torch.uint8, device="cpu")
            try:
                with path.open("rb") as file:
                    is_whole = file.readinto(memoryview(data.numpy())) == self._size
            except OSError:
                is_whole = False
            if not is_whole:
                raise FileError(
                    f"The page {path} is missing or cut short. Give a page_directory that nothing cleans."
                )
        return data.to(self._device).untyped_storage()


class Pager:
    """Writes the pages of one step."""

    def __init__(self, directory: PathLike | None) -> None:
        self._directory = directory
        self._folder: weakref.ref[_Folder] | None = None

    def write(self, storage: torch.UntypedStorage) -> Page:
        if storage.device.type != "cpu" and self._directory is None:
            return Page(bytes_of(storage), None)
        try:
            folder = (self._folder() if self._folder else None) or _Folder(self._directory)
            self._folder = weakref.ref(folder)
            return Page(bytes_of(storage), folder)
        except OSError as cause:
            reason = cause.strerror
        raise FileError(f"Cannot page to a file: {reason}. Give another page_directory.")
