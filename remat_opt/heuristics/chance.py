"""Random numbers for kernels."""

import numpy as np
from numpy.typing import NDArray

from remat_opt._support.jit import inner

State = NDArray[np.uint64]  # of one item


@inner
def uniform(state: State) -> float:
    """From [0, 1), by SplitMix64: the same in every process, and private to one search."""
    bits = np.uint64(state[0]) + np.uint64(0x9E3779B97F4A7C15)
    state[0] = bits
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(bits >> np.uint64(11)) * 2.0**-53)
