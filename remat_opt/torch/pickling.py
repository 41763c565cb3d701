"""Keeping Pyomo out of the way of PyTorch's pickles, on which Inductor's cache rests."""

import sys


def put_pyomo_last() -> None:
    """Pickle finds `torch.contiguous_format` by asking each loaded module for it, in their order.

    Pyomo's stand-ins for its optional packages answer by importing them, and raise if one is missing.
    """
    for name in [name for name in sys.modules if name.startswith("pyomo.common.dependencies.")]:
        sys.modules[name] = sys.modules.pop(name)
