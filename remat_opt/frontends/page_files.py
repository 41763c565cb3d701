"""One file for the pages of a step, in a folder that goes with the last of them."""

import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from remat_opt._support.files import PathLike
from remat_opt.errors import FileError


class PageFile:
    """If one page cannot be written the step is lost, so they all go at once."""

    def __init__(self, directory: PathLike | None) -> None:
        handles: list[IO[bytes]] = []
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="remat-opt-", dir=directory)).absolute()
            self.remove = weakref.finalize(self, _remove, self.folder, handles, os.getpid())
            handles += (open(self.folder / "pages", mode, buffering=0) for mode in ("wb", "rb"))  # noqa: SIM115
        except OSError as cause:
            raise FileError(_cannot_write(directory or "the temporary folder", cause)) from None
        self.writer, self.reader = handles
        self.writing, self.reading = threading.Lock(), threading.Lock()  # each has one position
        self.size = self.written = 0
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
                # A write past the end of a file that was cut short would fill earlier pages with zeros.
                if file.failure is None and file.writer.seek(0, os.SEEK_END) < file.written:
                    file.failure = _cut_short(file.folder)
                if file.failure is None:
                    file.written = max(file.written, file.writer.seek(self._start) + len(data))
                    while data:
                        data = data[file.writer.write(data) :]
            except OSError as cause:
                file.failure = _cannot_write(file.folder.parent, cause)
                file.remove()
        return file.failure

    def read(self, data: memoryview) -> str | None:
        file = self._file
        with file.reading, suppress(OSError, ValueError):  # the latter where a failure has closed it
            file.reader.seek(self._start)
            while data and (count := file.reader.readinto(data)):  # type: ignore[attr-defined]
                data = data[count:]
        return file.failure or (_cut_short(file.folder) if data else None)


def _cut_short(folder: Path) -> str:
    return f"A page in {folder} is missing or cut short. Give a page_directory that nothing cleans."


def _cannot_write(directory: PathLike, cause: OSError) -> str:
    is_absent = isinstance(cause, FileNotFoundError | NotADirectoryError)
    remedy = "Create that folder" if is_absent else "Make room there"
    return (
        f"Cannot page to a file in {directory}: {cause.strerror or cause}. {remedy}, give another "
        "page_directory, or raise the budget."
    )


def _remove(folder: Path, handles: list[IO[bytes]], owner: int) -> None:
    for handle in handles:
        handle.close()
    if os.getpid() == owner:  # a data loader's forked worker must leave it
        shutil.rmtree(folder, ignore_errors=True)
