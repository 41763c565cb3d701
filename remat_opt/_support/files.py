"""Writing files whole or not at all."""

import mmap
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from remat_opt._support.signals import cleaning_up_on_signals
from remat_opt.errors import FileError, OptionError

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike) -> None:
    """Fail now, rather than after a long solve, if `path` cannot be written."""
    with _scratch_beside(path):
        pass


def require_new_files(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Like `require_writable`, for outputs that must overwrite neither an input nor each other."""
    used = [("an input", path) for path in filter(None, inputs)]
    for path in filter(None, outputs):
        if Path(path).suffix.lower() == ".onnx":
            raise OptionError(
                f"No command writes ONNX, as {path} would suggest. Give the output another name."
            )
        for role, other in used:
            if _is_same_file(path, other) or _holds_weights_of(path, other):
                raise OptionError(f"The output {path} is also {role}. Give it a name of its own.")
        require_writable(path)
        used.append(("another output", path))


def _holds_weights_of(path: PathLike, model: PathLike) -> bool:
    """An ONNX model names the files of its external data."""
    if not (Path(model).suffix.lower() == ".onnx" and os.path.isfile(path)):
        return False
    with suppress(OSError, ValueError), open(model, "rb") as file:
        relative = Path(os.path.relpath(path, Path(model).parent)).as_posix()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(os.fsencode(relative)) >= 0
    return False


def _is_same_file(first: PathLike, second: PathLike) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:  # one does not exist yet
        return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))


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
