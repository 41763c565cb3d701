"""Fit a computation in a RAM budget at the least cost, and prove how good the plan is.

>>> import remat_opt as ro
>>> ro.build_model(ro.examples.chain(4), 4).solve("highs").cost
11
"""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use: Pyomo and Numba take a second to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
