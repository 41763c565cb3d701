"""The built-in constraints. Each states itself as `Limits`, from which its rows and its verdict follow."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from remat_opt._support.units import Budget, parse_budget, require_number
from remat_opt.constraints.judging import first_fault
from remat_opt.constraints.selection import (
    Matching,
    Pick,
    Picks,
    as_pick,
    as_picks,
    operations_of,
    tensors_of,
)
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import Graph, numbered
from remat_opt.core.limits import Cap, Limits, Phase
from remat_opt.errors import OptionError
from remat_opt.simulator import Replay


class BuiltIn(Constraint):
    def judge(self, graph: Graph, replay: Replay) -> str | None:
        return first_fault(replay._problem.limits_of(self), replay)

    def write(self, graph: Graph, model: Any) -> None:
        model._impose(self._limits(graph))

    @abstractmethod
    def _limits(self, graph: Graph) -> Limits: ...

    def _to_record(self) -> dict[str, Any]:
        if type(self).__module__ != __name__:  # a user's subclass may judge otherwise
            return super()._to_record()
        return {"type": type(self).__name__, **{f.name: _plain(getattr(self, f.name)) for f in fields(self)}}  # type: ignore[arg-type]

    def _settle(self, **values: Any) -> None:
        vars(self).update(values)


@dataclass(frozen=True)
class NeverRecompute(BuiltIn):
    """These operations run once."""

    operations: Picks

    def __post_init__(self) -> None:
        self._settle(operations=as_picks("operations", self.operations))

    def _limits(self, graph: Graph) -> Limits:
        ones = dict.fromkeys(operations_of(graph, as_picks("operations", self.operations)), 1.0)
        return Limits(numbered(graph), caps=(Cap(ones, {}, 0),))


@dataclass(frozen=True)
class NeverPage(BuiltIn):
    """These tensors are never paged out."""

    tensors: Picks

    def __post_init__(self) -> None:
        self._settle(tensors=as_picks("tensors", self.tensors))

    def _limits(self, graph: Graph) -> Limits:
        ones = dict.fromkeys(tensors_of(graph, as_picks("tensors", self.tensors)), 1.0)
        return Limits(numbered(graph), caps=(Cap({}, ones, 0),))


@dataclass(frozen=True)
class Keep(BuiltIn):
    """These tensors are resident from their first run to their last reader's, or to the end if outputs."""

    tensors: Picks

    def __post_init__(self) -> None:
        self._settle(tensors=as_picks("tensors", self.tensors))

    def _limits(self, graph: Graph) -> Limits:
        return Limits(numbered(graph), kept=frozenset(tensors_of(graph, as_picks("tensors", self.tensors))))


@dataclass(frozen=True)
class MaxReruns(BuiltIn):
    """At most `count` reruns of these operations, or of all: in total, or with `each` for every one."""

    count: int
    operations: Picks | None = None
    each: bool = False

    def __post_init__(self) -> None:
        _require_amount("count", self.count, whole=True)
        if not isinstance(self.each, bool):
            raise OptionError(f"each is {self.each!r}. Give True or False.")
        picks = None if self.operations is None else as_picks("operations", self.operations)
        self._settle(count=int(self.count), operations=picks)

    def _limits(self, graph: Graph) -> Limits:
        chosen: Iterable[int] = range(len(graph.operations))
        if self.operations is not None:
            chosen = operations_of(graph, as_picks("operations", self.operations))
        groups = [[operation] for operation in chosen] if self.each else [list(chosen)]
        return Limits(numbered(graph), caps=tuple(Cap(dict.fromkeys(g, 1.0), {}, self.count) for g in groups))


@dataclass(frozen=True)
class PhaseBudget(BuiltIn):
    """RAM is within `budget` from the first run of `first` to that of `last`, both included."""

    budget: Budget
    first: Pick
    last: Pick

    def __post_init__(self) -> None:
        amount = parse_budget(self.budget)
        budget = self.budget if isinstance(self.budget, str) else int(amount)
        self._settle(budget=budget, first=as_pick("first", self.first), last=as_pick("last", self.last))

    def _limits(self, graph: Graph) -> Limits:
        """A pattern for `first` stands for its earliest match, and one for `last` for its latest."""
        first, last = (operations_of(graph, [end]) for end in (self.first, self.last))
        ends = (first[0], last[-1]) if first[0] <= last[-1] else (last[0], first[-1])
        return Limits(
            numbered(graph), phases=(Phase(graph.budget_bytes(self.budget) - graph.fixed_ram, *ends),)
        )


@dataclass(frozen=True)
class Linear(BuiltIn):
    """The sum of weight x reruns, by operation, and of weight x page-outs, by tensor, is at most a limit."""

    reruns: Mapping[Any, float] = field(default_factory=dict)
    page_outs: Mapping[Any, float] = field(default_factory=dict)
    _: KW_ONLY
    at_most: float

    def __post_init__(self) -> None:
        _require_amount("at_most", self.at_most)
        self._settle(at_most=float(self.at_most))
        for name in ("reruns", "page_outs"):
            weights = getattr(self, name)
            if not isinstance(weights, Mapping):
                raise OptionError(f"{name} is {weights!r:.100}. Give a dict from node ids to weights.")
            for pick, weight in weights.items():
                _require_amount(f"The weight of {pick!r}", weight)
            self._settle(**{name: {as_pick(name, pick): float(weight) for pick, weight in weights.items()}})

    def _limits(self, graph: Graph) -> Limits:
        def by_number(weights: Mapping[Pick, float], pick_from: Callable[..., list[int]]) -> dict[int, float]:
            total: dict[int, float] = {}
            for pick, weight in weights.items():
                for number in pick_from(graph, [pick]):
                    total[number] = total.get(number, 0.0) + weight
            return total

        cap = Cap(by_number(self.reruns, operations_of), by_number(self.page_outs, tensors_of), self.at_most)
        return Limits(numbered(graph), caps=(cap,))


def _require_amount(name: str, value: Any, *, whole: bool = False) -> None:
    require_number(name, value, least=0, whole=whole)
    if value is None or value == math.inf:
        raise OptionError(f"{name} must be a finite number, not {value}.")


def _plain(value: Any) -> Any:
    """Weights become pairs, since a JSON key can be neither a number nor a pattern."""
    if isinstance(value, Matching):
        return value._given
    if isinstance(value, Mapping):
        return [[_plain(pick), weight] for pick, weight in value.items()]
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
