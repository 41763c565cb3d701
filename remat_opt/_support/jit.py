"""How every Numba kernel is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_INNER = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, so threads run side by side."""
    return _compile(function, nogil=True)


def inner(function: Function) -> Function:
    """Compile a function that only kernels call, and that allocates nothing.

    Without `_nrt=False` Numba counts references to every array of a tuple on each call.
    """
    return _compile(function, **_INNER)


def vectorised(function: Function) -> Function:
    """Like `inner`, and free to reorder sums. Use it only where they are exact."""
    return _compile(function, **_INNER, fastmath=True)


def inlined(function: Function) -> Function:
    """Paste a function into the kernels that call it, which lets it return a view of an array."""
    return _compile(function, inline="always")


def _compile(function: Function, **options: object) -> Function:
    try:
        return numba.njit(function, cache=True, error_model="numpy", **options)
    except RuntimeError:  # nowhere to keep a cache: a read-only install and home
        return numba.njit(function, error_model="numpy", **options)
