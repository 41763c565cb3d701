"""One file for the pages of a step. It has no name, so it cannot outlive the process, however that ends."""

import os
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO

from remat_opt._support.files import PathLike
from remat_opt.errors import FileError

_GOES_WHEN_CLOSED = getattr(os, "O_TEMPORARY", 0)  # Windows cannot unlink an open file


class PageFile:
    """If one page cannot be written the step is lost, so they all go at once."""

    def __init__(self, directory: PathLike | None) -> None:
        self.folder = directory or tempfile.gettempdir()
        handles: list[IO[bytes]] = []
        self.remove = weakref.finalize(self, _remove, handles, os.getpid())
        try:
            with tempfile.NamedTemporaryFile(prefix="remat-opt-", dir=self.folder) as named:
                handles += (open(named.name, mode, buffering=0, opener=_opened) for mode in ("r+b", "rb"))  # noqa: SIM115
        except OSError as cause:
            raise FileError(cannot_page(self.folder, cause)) from None
        self.writer, self.reader = handles
        self.writing, self.reading = threading.Lock(), threading.Lock()  # each has one position
        self.size = 0
        self.failure: str | None = None


class Extent:
    """One page's part of the file. `write` and `read` return what went wrong, if anything did."""

    def __init__(self, file: PageFile, size: int) -> None:
        self._file, self._start = file, file.size
        file.size += size

    def write(self, data: memoryview) -> str | None:
        file = self._file
        with file.writing:
            try:
                if file.failure is None:
                    file.writer.seek(self._start)
                    while data:
                        data = data[file.writer.write(data) :]
            except OSError as cause:
                file.failure = cannot_page(file.folder, cause)
                file.remove()
        return file.failure

    def read(self, data: memoryview) -> str | None:
        file = self._file
        with file.reading, suppress(OSError, ValueError):  # the latter where a failure has closed it
            file.reader.seek(self._start)
            while data and (count := file.reader.readinto(data)):  # type: ignore[attr-defined]
                data = data[count:]
        if data and file.failure is None:
            return f"A page cannot be read back from {file.folder}. Check that disk."
        return file.failure


def _opened(path: str, flags: int) -> int:
    return os.open(path, flags | _GOES_WHEN_CLOSED)


def cannot_page(directory: PathLike, cause: OSError) -> str:
    is_absent = isinstance(cause, FileNotFoundError | NotADirectoryError)
    remedy = "Create that folder" if is_absent else "Make room there"
    return (
        f"Cannot page to a file in {directory}: {cause.strerror or cause}. {remedy}, give another "
        "page_directory, or raise the budget."
    )


def _remove(handles: list[IO[bytes]], owner: int) -> None:
    """A data loader's forked worker has the file open too. It must neither empty it nor keep it full."""
    if handles and os.getpid() == owner:
        with suppress(OSError):
            handles[0].truncate(0)
    for handle in handles:
        handle.close()
