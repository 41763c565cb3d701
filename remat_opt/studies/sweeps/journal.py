"""The file to which each finished cell is appended at once, so that a killed sweep resumes."""

import json
import os
from pathlib import Path

from remat_opt._support.files import PathLike, require_writable, write_text
from remat_opt.errors import FileError
from remat_opt.studies.sweeps.cell import Outcome

_HEADER = b'{"format": "remat-opt-journal", "version": 1}'


class Journal:
    """JSON lines. With no path, it keeps nothing."""

    def __init__(self, path: PathLike | None) -> None:
        self._path = None if path is None else Path(path)
        self.finished: dict[str, Outcome] = {}
        if self._path is None:
            return
        require_writable(self._path)
        if not self._path.exists() or not self._path.stat().st_size:
            write_text(self._path, _HEADER.decode())
        header, *lines = self._path.read_bytes().splitlines()
        if header != _HEADER:
            raise FileError(f"{path} is not a sweep's journal. Name a new file, or an earlier journal.")
        for line in lines:
            try:
                entry = json.loads(line)
                self.finished[entry["key"]] = {"plan": entry["plan"]}
            except (ValueError, KeyError, TypeError):
                continue  # a cell that failed, or a line that a kill cut short: both are run again

    def add(self, key: str, outcome: Outcome) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("a", encoding="utf-8") as file:
                # The line break comes first, so that a line cut short spoils no later one.
                file.write("\n" + json.dumps({"key": key, **outcome}))
                file.flush()
                os.fsync(file.fileno())
        except OSError as cause:
            raise FileError(
                f"Cannot write {self._path}: {cause.strerror}. Make room and run it again."
            ) from cause
