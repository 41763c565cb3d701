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


def configured(choice: Choice, offloads: object = False) -> Configured:
    """The default, and the search, page if the user `offloads`: has given a storage or channels."""
    if choice is None:
        choice = "adaptive-offload" if offloads else "adaptive"
    if offloads and choice == "search":
        return SearchAlone(paging=True)
    if isinstance(choice, Configured):
        return choice
    if not isinstance(choice, str) or choice not in METHODS:
        raise OptionError(unknown("method", choice, METHODS))
    return METHODS[choice]


def method_for(choice: Choice, offloads: object = False) -> Method:
    """What a session can run."""
    chosen = configured(choice, offloads)
    return Milp(chosen) if isinstance(chosen, Formulation) else chosen
