"""The kernels' machine code on disk, in the folder that Numba would use.

Numba's own cache notices no change in a callee or a constant from another file, and runs damaged code.
"""

import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, registry

from remat_opt._support.checked import digest, keep_newest, read_entry, write_entry
from remat_opt._support.jit import CALLEES, KERNEL_OPTIONS

_MOST_FILES = 64  # in one folder: room for several processors and environments that share it


def key_of(function: Callable[..., Any], signature: Sequence[Any]) -> str:
    """All that decides the machine code. It is taken from the code as loaded, whatever is on disk by now."""
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    processor = registry.cpu_target.target_context.codegen().magic_tuple()
    setup = repr((versions, processor, KERNEL_OPTIONS, numba.config.BOUNDSCHECK))
    return digest(setup, *_ingredients((function, *signature), (), set()))


def load(function: Callable[..., Any], key: str) -> bytes | None:
    path = _path(function, key)
    if path is None or (code := read_entry(path, key)) is None:
        return None
    with suppress(OSError):
        os.utime(path)  # so that the files in use are the newest
    return code


def save(function: Callable[..., Any], key: str, code: bytes) -> None:
    if (path := _path(function, key)) is not None:
        write_entry(path, key, code)
        keep_newest(path.parent, "*.nb[ci]", _MOST_FILES)


def _path(function: Callable[..., Any], key: str) -> Path | None:
    try:
        folder = caching.FunctionCache(function).cache_path
    except (RuntimeError, OSError):  # no folder can be written
        return None
    return Path(folder, f"{function.__name__}-{key[:32]}.nbc")


def _ingredients(value: Any, names: Sequence[str], seen: set[Any]) -> Iterator[str | bytes]:
    """A value and all that Numba can reach from it. `names` are those in the code that refers to it."""
    parts: Sequence[Any] = ()
    if isinstance(value, FunctionType):
        yield f"{value.__module__}.{value.__qualname__} {CALLEES.get(value)}"
        # The kernel is met first. Any other function is its callee, or else one that Numba implements.
        if not seen or (value in CALLEES and value not in seen):
            seen.add(value)
            names = _names_in(value.__code__)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = value.__code__, value.__defaults__, *cells, *map(value.__globals__.get, names)
    elif isinstance(value, CodeType):
        yield value.co_code
        parts = value.co_consts, value.co_names, value.co_varnames
    elif isinstance(value, ModuleType):
        yield value.__name__
        if (value, names) not in seen:
            seen.add((value, names))
            parts = [vars(value).get(name) for name in names]
    elif isinstance(value, numba.types.BaseNamedTuple):
        parts = value.instance_class, *value.types
    elif isinstance(value, type):
        yield f"{value.__module__}.{value.__qualname__} {getattr(value, '_fields', '')}"
    elif isinstance(value, tuple):
        parts = type(value), len(value), *value
    elif isinstance(value, np.ndarray):
        yield pickle.dumps(value)
    elif isinstance(value, Number | str | bytes | np.generic | np.dtype | numba.types.Type):
        yield repr(value)
    else:  # a library's function, or a global that shares its name with an attribute
        yield getattr(value, "__name__", type(value).__name__)
    for part in parts:
        yield from _ingredients(part, names, seen)


def _names_in(code: CodeType) -> tuple[str, ...]:
    inside = (name for item in code.co_consts if isinstance(item, CodeType) for name in _names_in(item))
    return (*code.co_names, *inside)
