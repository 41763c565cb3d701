"""Methods by name."""

from dataclasses import dataclass
from typing import ClassVar

from remat_opt.baselines import ChenGreedy, ChenSqrt, Griewank, GroupMerge, Knapsack, simple
from remat_opt.baselines.base import Baseline
from remat_opt.errors import OptionError, unknown
from remat_opt.formulations import Adaptive, AdaptiveOffload, Checkmate, Formulation, Offload, Rounding


@dataclass(frozen=True)
class SearchAlone:
    """Annealing over schedules, with no solver and no bound."""

    name: ClassVar[str] = "search"


Method = Formulation | Baseline | SearchAlone

_ALL: tuple[Method, ...] = (
    Adaptive(),
    Checkmate(),
    Rounding(),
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


def method_named(choice: str | Method | None, storage: object = None) -> Method:
    """The default depends on whether there is a storage to page to."""
    if choice is None:
        choice = "adaptive" if storage is None else "adaptive-offload"
    if isinstance(choice, Method):
        return choice
    if not isinstance(choice, str) or choice not in METHODS:
        raise OptionError(unknown("method", choice, METHODS))
    return METHODS[choice]


def takes_storage(method: Method) -> bool:
    return isinstance(method, Offload | AdaptiveOffload) or (isinstance(method, Formulation) and method.pages)
