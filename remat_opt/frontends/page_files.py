"""A file for each page, in a folder that goes with the last of them."""

import os
import shutil
import tempfile
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from remat_opt._support.files import PathLike
from remat_opt.errors import FileError
from remat_opt.frontends.transfers import submit


class PageFolder:
    """The pages of one step. If one cannot be written the step is lost, so they all go at once."""

    def __init__(self, directory: PathLike | None) -> None:
        try:
            self.path = Path(tempfile.mkdtemp(prefix="remat-opt-", dir=directory)).absolute()
        except OSError as cause:
            raise FileError(_cannot_write(directory or "the temporary folder", cause)) from None
        self.names = count()
        self.stale: deque[Path] = deque()
        self.failure: str | None = None
        weakref.finalize(self, _remove, self.path, os.getpid())

    def sweep(self, queue: str | None) -> None:
        """Delete the files of pages that have gone. It is slow, and a finalizer cannot safely queue it."""
        if self.stale:
            submit(queue, partial(_delete, [self.stale.popleft() for _ in range(len(self.stale))]))


class PageFile:
    """`write` and `read` return what went wrong, if anything did."""

    def __init__(self, folder: PageFolder) -> None:
        self.folder, self._path = folder, folder.path / str(next(folder.names))
        weakref.finalize(self, folder.stale.append, self._path)

    def write(self, data: memoryview) -> str | None:
        folder = self.folder
        if folder.failure is None:
            try:
                self._path.write_bytes(data)
            except OSError as cause:
                folder.failure = _cannot_write(folder.path.parent, cause)
                shutil.rmtree(folder.path, ignore_errors=True)
        return folder.failure

    def read(self, data: memoryview) -> str | None:
        with suppress(OSError), self._path.open("rb") as file:
            if file.readinto(data) == len(data):
                return None
        return (
            self.folder.failure
            or f"The page {self._path} is missing or cut short. Give a page_directory that nothing cleans."
        )


def _cannot_write(directory: PathLike, cause: OSError) -> str:
    is_absent = isinstance(cause, FileNotFoundError | NotADirectoryError)
    remedy = "Create that folder" if is_absent else "Make room there"
    return (
        f"Cannot page to a file in {directory}: {cause.strerror or cause}. {remedy}, give another "
        "page_directory, or raise the budget."
    )


def _delete(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a data loader's forked worker must leave it
        shutil.rmtree(folder, ignore_errors=True)
