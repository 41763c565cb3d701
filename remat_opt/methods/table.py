"""Methods by name."""

from remat_opt.baselines import ChenGreedy, ChenSqrt, Griewank, GroupMerge, Knapsack, simple
from remat_opt.engine.method import Method
from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import (
    Adaptive,
    AdaptiveOffload,
    AdaptiveRounding,
    Checkmate,
    Formulation,
    Offload,
    Rounding,
)
from remat_opt.methods.milp import Milp
from remat_opt.methods.search import SearchAlone

Configured = Formulation | Method  # a dataclass of options
Choice = str | Configured | None  # as a user names one

_ALL: tuple[Configured, ...] = (
    Adaptive(),
    Checkmate(),
    Rounding(),
    AdaptiveRounding(),
    AdaptiveOffload(),
    Offload(),
    SearchAlone(),
    simple.KeepAll(),
    simple.KeepArticulation(),
    simple.KeepLast(),
    ChenSqrt(),
    ChenSqrt(linear=True),
    ChenGreedy(),
    ChenGreedy(linear=True),
    Griewank(),
    GroupMerge(),
    Knapsack(),
    simple.Greedy(),
    simple.ListOrder(),
)
METHODS = {method.name: method for method in _ALL}


def configured(choice: Choice, storage: object = None) -> Configured:
    """The default depends on whether there is a storage to page to."""
    if choice is None:
        choice = "adaptive" if storage is None else "adaptive-offload"
    if isinstance(choice, Configured):
        return choice
    if not isinstance(choice, str) or choice not in METHODS:
        raise OptionError(unknown("method", choice, METHODS))
    return METHODS[choice]


def method_for(choice: Choice, storage: object = None) -> Method:
    """What a session can run."""
    chosen = configured(choice, storage)
    return Milp(chosen) if isinstance(chosen, Formulation) else chosen
