"""What goes to a solver, and what comes back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from remat_opt._support.clock import Clock
from remat_opt.errors import SolverError


class LicenceError(SolverError):
    """The model is too large for the solver's licence, or the licence is missing."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call. It ends after `seconds`, or when `clock` does."""

    clock: Clock
    gap: float
    seconds: float = math.inf
    threads: int | None = None
    seed: int | None = None
    nodes: int | None = None
    warm_start: bool = False  # every variable holds a value to start from
    duals: bool = False  # wanted, of a model with no integers
    roughly: bool = (
        False  # for such a model, a nearly feasible solution will do; the bound must still be true
    )
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    finished: bool = False  # it proved the gap, or that the model has no solution
    has_solution: bool = False  # and loaded it into the variables
    bound: float = -math.inf  # on the objective; infinite for a model with no solution
    duals: Mapping[Any, float] | None = None  # by row, and by variable its reduced cost
    note: str = ""  # for the user
    verdict: str = ""  # what the solver says where it has neither solved the model nor met a limit


NO_SOLUTION_EXISTS = Outcome(
    finished=True, bound=math.inf, verdict="finds the model infeasible. Check its rows, or raise the budget"
)
UNBOUNDED = Outcome(finished=True, verdict="finds the model unbounded. Give the objective's variables bounds")
INFEASIBLE_OR_UNBOUNDED = Outcome(
    finished=True,
    verdict="finds the model infeasible or unbounded. To learn which, give the objective's variables bounds",
)


def failed(status: object) -> str:
    """The verdict for any other ending."""
    return f"failed ({status}). Scale the model's numbers towards 1, or try another solver"
