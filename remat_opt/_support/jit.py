"""Kernels: plain Python that Numba compiles, and that is interpreted until compiling it pays.

Loading Numba takes longer than a small solve, and compiling far longer. So a kernel is interpreted while the
process has done little such work, and while another process compiles it. Its results are the same either way.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import numpy as np

if TYPE_CHECKING:
    from remat_opt._support.compiling import Build

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

NUMBA_BYTES = 120 * 2**20
_LOADING_SECONDS = 0.4  # about what Numba and a cached kernel take to load
_LONG_ARRAY = 250_000  # one call on this many items takes as long
KERNEL_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without `_nrt=False` Numba counts references to every array of a tuple on each call.
_INNER = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": True}

# The functions that kernels call, each with its options for Numba.
CALLEES: dict[Callable[..., Any], dict[str, Any]] = {}


class _Process:
    def __init__(self) -> None:
        self.interpreted_seconds = 0.0
        self.saves_memory = False
        self.builds: dict[Hashable, Build] = {}
        self.lock = threading.Lock()

    def after_fork(self) -> None:
        """The threads that waited for compilers have stayed with the parent."""
        self.builds = {key: build for key, build in self.builds.items() if build.is_done}
        self.lock = threading.Lock()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


class kernel(Generic[Arguments, Returned]):
    """Decorates a function that Python calls. Compiled, it releases the GIL, so threads run side by side.

    It takes numbers, arrays and named tuples of them, and allocates nothing.
    """

    def __init__(self, function: Callable[Arguments, Returned]) -> None:
        self.function = function

    def __call__(self, *arguments: Arguments.args, **_: Arguments.kwargs) -> Returned:
        is_worth_it = is_loaded() or _process.interpreted_seconds > _LOADING_SECONDS
        if (is_worth_it or _longest(arguments) > _LONG_ARRAY) and (compiled := self.compiled(*arguments)):
            return compiled(*arguments)
        return self.interpret(*arguments)

    def interpret(self, *arguments: Any) -> Returned:
        started = time.monotonic()
        with np.errstate(all="ignore"):
            returned = self.function(*map(_viewed, arguments))  # type: ignore[call-arg]
        _process.interpreted_seconds += time.monotonic() - started
        return returned

    def compiled(self, *arguments: Any) -> Callable[..., Returned] | None:
        """The machine code for arguments of these types, or None while it is being compiled."""
        if is_saving_memory():
            return None
        from remat_opt._support.compiling import Build

        key = self.function, _kind(arguments)
        with _process.lock:
            if key not in _process.builds:
                _process.builds[key] = Build(self.function, arguments)
            return _process.builds[key].code()


def inner(function: Function) -> Function:
    """Decorates a function that only kernels call."""
    CALLEES[function] = _INNER
    return function


def vectorised(function: Function) -> Function:
    """Like `inner`, and free to reorder sums. Use it only where they are exact."""
    CALLEES[function] = {**_INNER, "fastmath": True}
    return function


def inlined(function: Function) -> Function:
    """Paste a function into the kernels that call it, which lets it return a view of an array."""
    CALLEES[function] = {"inline": "always", "_nrt": True, "error_model": "numpy"}
    return function


@contextmanager
def saving_memory(is_on: bool) -> Iterator[None]:
    """Numba is then not loaded in the block, by any thread. It would stay, with about `NUMBA_BYTES`."""
    before, _process.saves_memory = _process.saves_memory, is_on
    try:
        yield
    finally:
        _process.saves_memory = before


def is_saving_memory() -> bool:
    return _process.saves_memory and not is_loaded()


def is_loaded() -> bool:
    """Whether this process has already paid for loading Numba."""
    return bool(_process.builds)


def stop_compiling() -> None:
    """End the compilers' processes. A kernel that is wanted again starts over."""
    for key, build in list(_process.builds.items()):
        if not build.is_done:
            _process.builds.pop(key, None)
            build.cancel()


def _viewed(value: Any) -> Any:
    """With memoryviews for arrays: Python indexes them three times as fast, and gets plain numbers."""
    if isinstance(value, tuple):
        return type(value)(*map(_viewed, value))
    return value.data if isinstance(value, np.ndarray) else value


def _longest(value: Any) -> int:
    if isinstance(value, tuple):
        return max(map(_longest, value))
    return value.size if isinstance(value, np.ndarray) else 0


def _kind(value: Any) -> Any:
    """All that Numba's type of a value depends on."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable, flags.aligned
    return (type(value), *map(_kind, value)) if isinstance(value, tuple) else type(value)
