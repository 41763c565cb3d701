"""Finding the process's optimizers, of which PyTorch keeps no list."""

import functools
import gc
import weakref
from typing import Any

from torch.optim import Optimizer


@functools.cache
def every_optimizer() -> "weakref.WeakSet[Any]":
    """Those that exist are found by the garbage collector, and later ones as they are made or unpickled."""
    kinds, usual = [Optimizer], Optimizer._patch_step_function
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(kinds)
    found = weakref.WeakSet(x for x in gc.get_objects() if type(x) in wanted and "state" in vars(x))

    def announce(optimizer: Any) -> None:
        found.add(optimizer)
        usual(optimizer)

    Optimizer._patch_step_function = announce
    return found
