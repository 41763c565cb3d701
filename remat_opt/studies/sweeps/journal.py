"""The file to which each finished cell is appended at once, so that a killed sweep resumes."""

import json
import os
from pathlib import Path
from typing import Any

from remat_opt._support.checked import digest, source_digest
from remat_opt._support.files import PathLike, require_writable, write_text
from remat_opt.errors import FileError
from remat_opt.studies.sweeps.cell import Outcome

_FORMAT, _VERSION = "remat-opt-journal", 1
_LONGEST_HEADER = 1000


class Journal:
    """JSON lines, which are only ever added to. With no path, it keeps nothing.

    `finished` holds the plans whose rows are as they were written, by this very source of the package.
    """

    def __init__(self, path: PathLike | None) -> None:
        self._path = None if path is None else Path(path)
        self.finished: dict[str, Outcome] = {}
        if self._path is None:
            return
        require_writable(self._path)
        if not self._path.exists() or not self._path.stat().st_size:
            write_text(self._path, json.dumps({"format": _FORMAT, "version": _VERSION}))
        with self._path.open("rb") as file:
            _require_header(self._path, _parsed(file.readline(_LONGEST_HEADER)))
            for row in map(_parsed, file):
                is_current = "plan" in row and row.get("source") == source_digest()
                if is_current and row.pop("checksum", None) == _checksum(row):
                    self.finished[row.pop("key")] = row

    def add(self, key: str, outcome: Outcome) -> None:
        if self._path is None:
            return
        row = {"key": key, **outcome}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                # The line break comes first, so that a line cut short spoils no later one.
                file.write("\n" + json.dumps({"checksum": _checksum(row), **row}))
                file.flush()
                os.fsync(file.fileno())
        except OSError as cause:
            raise FileError(
                f"Cannot write {self._path}: {cause.strerror}. Make room and run it again."
            ) from cause


def _checksum(row: dict[str, Any]) -> str:
    return digest(json.dumps(row))


def _parsed(line: bytes) -> dict[str, Any]:
    """Empty for a line that is damaged, as when a kill cuts it short."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def _require_header(path: Path, header: dict[str, Any]) -> None:
    if header.get("format") != _FORMAT:
        raise FileError(
            f"{path} is not a sweep's journal, or its first line is damaged. Name a new file, or an earlier "
            "journal."
        )
    if header.get("version") != _VERSION:
        raise FileError(
            f"The journal {path} has version {header.get('version')!r}, and this release reads {_VERSION}. "
            "Upgrade remat-opt, or name a new file."
        )
