"""Having the C library give freed memory back to the system.

glibc keeps blocks of up to 32 MiB in a heap, and tensors of many sizes fragment it: a process can then take
over twice the memory that it uses. A block with a mapping of its own goes back when it is freed, and in
return each of its pages faults when it is first touched.
"""

import ctypes
import os
import platform
from functools import cache

LEAST_REAL_BUDGET = 256 * 2**20  # a smaller one is lost beside the libraries
FRAGMENTATION = 3  # a heap can take so many times what is in use
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the numbers of `mallopt`'s settings
_LEAST_MAPPED, _MOST_KEPT = 2**17, 2**25
_BLOCKS = 2048  # a block is mapped if it is larger than this part of the budget

_threshold = _MOST_KEPT


def return_freed_memory(budget: int | None) -> None:
    """With no budget, the heap keeps what it would by itself. Elsewhere than on glibc this does nothing."""
    global _threshold
    wanted = _MOST_KEPT if budget is None else min(_MOST_KEPT, max(_LEAST_MAPPED, budget // _BLOCKS))
    if wanted != _threshold:
        _threshold = wanted
        if (library := _glibc()) is not None and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
            library.mallopt(_MMAP_THRESHOLD, wanted)
            library.mallopt(_TRIM_THRESHOLD, 2 * wanted)
            trim()


def trim() -> None:
    """Give back the pages that are free now, wherever they lie in the heap."""
    if (library := _glibc()) is not None:
        library.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
