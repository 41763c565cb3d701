"""Writing files whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from remat_opt._support.signals import cleaning_up_on_signals
from remat_opt.errors import FileError

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike) -> None:
    """Fail now, rather than after a long solve, if `path` cannot be written."""
    with _scratch_beside(path):
        pass


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    with cleaning_up_on_signals(), _scratch_beside(path) as (scratch, target):
        yield scratch
        if target.exists():
            shutil.copymode(target, scratch)
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


@contextmanager
def _scratch_beside(path: PathLike) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    if target.exists() and not os.access(target, os.W_OK):
        raise FileError(f"Cannot write {path}: it is read-only. Choose another path.")
    # Writers pick their format by suffix, so the scratch file keeps it.
    scratch = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        scratch.touch(exist_ok=False)
        try:
            yield scratch, target
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as cause:
        raise FileError(f"Cannot write {path}: {cause.strerror}. Choose another path.") from cause
