"""What a constraint is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from remat_opt.core.graph import Graph
from remat_opt.core.limits import Limits
from remat_opt.core.selection import Selector
from remat_opt.errors import OptionError


class Constraint(ABC):
    """A rule that every plan must keep, beside the budget. Make a subclass a frozen dataclass."""

    @abstractmethod
    def judge(self, graph: Graph, replay: Any) -> str | None:
        """How the schedule of a `Replay` breaks the rule, or None if it keeps it. This is what decides."""

    def write(self, graph: Graph, model: Any) -> None:
        """Add rows, which every schedule that keeps the rule satisfies, to a formulation's `Counts`."""
        raise NotImplementedError

    def _limits(self, selector: Selector) -> Limits | None:
        """The rule in the form that heuristics follow, if it has one."""
        return None

    @property
    def _has_own_judge(self) -> bool:
        """Whether `judge` may say more than `_limits`, which the simulator checks all at once."""
        return True

    def _to_record(self) -> dict[str, Any]:
        """Its entry in a plan file."""
        return {"type": "own", "name": type(self).__name__}


def as_constraints(given: Constraint | Iterable[Constraint] | None) -> tuple[Constraint, ...]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | dict)
    listed = () if given is None else tuple(given) if is_many else (given,)  # type: ignore[arg-type]
    for item in listed:
        if not isinstance(item, Constraint):
            raise OptionError(
                f"{item!r:.100} is not a constraint. Give a list such as [MaxReruns(20)], from "
                "remat_opt.constraints, where read_constraints also reads a file."
            )
    return listed  # type: ignore[return-value]
