"""Refusing, before any work, an output that would destroy an input."""

import os
from collections.abc import Iterable
from pathlib import Path

from remat_opt._support.files import PathLike, require_writable
from remat_opt.errors import OptionError


def require_new_files(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Like `require_writable`, for outputs that must overwrite neither an input nor each other."""
    written, read = list(filter(None, outputs)), list(filter(None, inputs))
    if any(map(os.path.exists, written)):  # listing a model's files takes reading it
        from remat_opt.io.formats import files_named_in

        read += [file for path in read for file in files_named_in(path)]
    used = [("an input", path) for path in read]
    for path in written:
        if Path(path).suffix.lower() == ".onnx":
            raise OptionError(
                f"No command writes ONNX, as {path} would suggest. Give the output another name."
            )
        for role, other in used:
            if _is_same_file(path, other):
                raise OptionError(f"The output {path} is also {role}. Give it a name of its own.")
        require_writable(path)
        used.append(("another output", path))


def _is_same_file(first: PathLike, second: PathLike) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:  # one does not exist yet
        return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))
    except ValueError:  # a damaged model gave a name that no file can have
        return False
