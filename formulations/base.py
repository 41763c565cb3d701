"""What a formulation is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import pyomo.core as pyo

from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.simulator import Replay

_Class = TypeVar("_Class")


class Round(NamedTuple):
    """How the next call to the solver is to be run and read."""

    proves: bool = True  # its bound, or its infeasibility, holds for the formulation's `bound_class`
    time_share: float = 1.0  # of the time that remains


BUILT_IN: set[type] = set()


def built_in(cls: type[_Class]) -> type[_Class]:
    """Mark a formulation whose model is known to be what its `bound_class` says. Subclasses are not."""
    BUILT_IN.add(cls)
    return cls


class Formulation(ABC):
    """A frozen dataclass of options that writes a model onto a Pyomo block, and reads its solution.

    It never calls a solver, and keeps its state on the block. `block.context` is a `Context`. The model
    minimises the total cost divided by `block.scale.cost`.
    """

    name: ClassVar[str] = "custom"
    # The schedules that the model covers: "staged", "given-order", or None if it bounds nothing.
    bound_class: ClassVar[str | None] = None
    # A relaxation is rewritten as it is solved, gets help from heuristics, and takes no added rows.
    is_relaxation: ClassVar[bool] = False
    # False where decoding does more than read the solution, and so could break a row added to the block.
    takes_constraints: ClassVar[bool] = True
    _takes_assistance: ClassVar[bool] = True  # from heuristics, if it is a relaxation

    @property
    def pages(self) -> bool:
        """Whether its schedules may page."""
        return False

    @property
    def recomputes(self) -> bool:
        """Whether its schedules may rerun operations."""
        return True

    def check(self, problem: Problem) -> None:
        """Refuse, before anything is built, a problem that the formulation cannot take."""
        if self.pages:
            problem.require_transfer_costs()

    @abstractmethod
    def build(self, block: pyo.Block, problem: Problem) -> None:
        """Write the variables, the constraints and the objective."""

    @abstractmethod
    def decode(self, block: pyo.Block, problem: Problem) -> Schedule:
        """The schedule that the variables' values stand for. It will be replayed, and may overflow."""

    def encode(self, block: pyo.Block, problem: Problem, schedule: Schedule) -> bool:
        """Set the variables to a valid schedule, as a warm start. False if the model cannot express it."""
        return False

    def refine(self, block: pyo.Block, problem: Problem, replay: Replay | None) -> bool:
        """Change the block, given the replay of its last solution, if any. False if nothing changed."""
        return False

    def restart(self, block: pyo.Block) -> None:  # noqa: B027
        """Undo what a solve did to the block for its own use."""

    def next_round(self, block: pyo.Block) -> Round:
        """Make the block ready for the next call to the solver, and say how that is to be read."""
        return Round()

    def report(self, block: pyo.Block) -> Mapping[str, Any]:
        """Plain data to add to the result's `stats`."""
        return {}

    # For the built-in full models.

    @property
    def _borrows(self) -> bool:
        """Whether it starts from the plan and the bound of the adaptive form."""
        return False

    _runs_when_settled: ClassVar[bool] = False  # for its `report`

    @property
    def _for_any_size(self) -> str:
        """The method to suggest where this one finds nothing."""
        return "adaptive-offload" if self.pages else "adaptive"

    def _first_extent(self, operations: int) -> Any:
        """How much of the model to write at first, where nobody will look at it. None for all."""
        return None

    def _write_lazy_rows(self, block: pyo.Block) -> bool:
        """Write what has been left out, if the solved values break it. Returns whether they did."""
        return False
