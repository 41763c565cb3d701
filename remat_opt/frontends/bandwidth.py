"""A `Storage` from timed transfers."""

from collections.abc import Callable
from statistics import median

from remat_opt.core.storage import Storage

_SMALL, _LARGE = 2**12, 2**22
_ROUNDS = 5


def fitted_storage(seconds_for: Callable[[int], tuple[float, float]], size: int = _LARGE) -> Storage:
    """`seconds_for` times the write and the read of a page of so many bytes. A large one has `size`."""
    seconds_for(size)  # the first starts threads and fills pools
    small, large = (
        [median(times) for times in zip(*(seconds_for(each) for _ in range(_ROUNDS)), strict=True)]
        for each in (_SMALL, size)
    )
    # Noise must not leave a large page with no time of its own.
    write, read = (min(short, long / 2) for short, long in zip(small, large, strict=True))
    return Storage(
        write_latency=write,
        write_bandwidth=size / (large[0] - write),
        read_latency=read,
        read_bandwidth=size / (large[1] - read),
    )
