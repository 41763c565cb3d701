"""The built-in constraints. Each states itself as `Limits`, from which its rows and its verdict follow."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from remat_opt._support.clock import check_overtime
from remat_opt._support.units import Budget, parse_budget, require_number
from remat_opt.core.constraint import Constraint
from remat_opt.core.graph import Graph
from remat_opt.core.limits import Cap, Limits, Phase
from remat_opt.core.selection import Matching, Pick, Picks, Selector, as_pick, as_picks
from remat_opt.errors import OptionError
from remat_opt.simulator import Replay
from remat_opt.simulator.judging import first_breach

_NONE: Mapping[int, float] = {}


class BuiltIn(Constraint):
    def judge(self, graph: Graph, replay: Replay) -> str | None:
        breach = first_breach(replay._problem.limits_of(self), replay)
        return None if breach is None else breach.reason

    def write(self, graph: Graph, model: Any) -> None:
        model._impose(self)

    @abstractmethod
    def _limits(self, selector: Selector) -> Limits: ...

    @property
    def _has_own_judge(self) -> bool:
        return type(self).judge is not BuiltIn.judge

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

    def _limits(self, selector: Selector) -> Limits:
        ones = selector.each_operation_once(as_picks("operations", self.operations))
        return Limits(selector.indexed, caps=(Cap(ones, _NONE, 0),))


@dataclass(frozen=True)
class NeverPage(BuiltIn):
    """These tensors are never paged out. A stored one stays resident, in all its versions."""

    tensors: Picks

    def __post_init__(self) -> None:
        self._settle(tensors=as_picks("tensors", self.tensors))

    def _limits(self, selector: Selector) -> Limits:
        ones = selector.each_tensor_once(as_picks("tensors", self.tensors))
        return Limits(selector.indexed, caps=(Cap(_NONE, ones, 0),), kept=selector.versions(ones))


@dataclass(frozen=True)
class Keep(BuiltIn):
    """These tensors are resident from their first run to their last reader's, or to the end if outputs.

    A stored one is resident throughout, in all its versions.
    """

    tensors: Picks

    def __post_init__(self) -> None:
        self._settle(tensors=as_picks("tensors", self.tensors))

    def _limits(self, selector: Selector) -> Limits:
        tensors = selector.tensors(as_picks("tensors", self.tensors))
        versions = selector.versions(tensors)
        return Limits(selector.indexed, kept=tensors | versions if versions else tensors)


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

    def _limits(self, selector: Selector) -> Limits:
        picks = None if self.operations is None else as_picks("operations", self.operations)
        ones = selector.each_operation_once(picks)
        check_overtime()
        groups = [{operation: 1.0} for operation in ones] if self.each else [ones]
        return Limits(selector.indexed, caps=tuple(Cap(group, _NONE, self.count) for group in groups))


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

    def _limits(self, selector: Selector) -> Limits:
        """A pattern for `first` stands for its earliest match, and one for `last` for its latest."""
        first, last = (selector.operations((end,)) for end in (self.first, self.last))
        ends = (first[0], last[-1]) if first[0] <= last[-1] else (last[0], first[-1])
        capacity = selector.graph.budget_bytes(self.budget) - selector.graph.fixed_ram
        return Limits(selector.indexed, phases=(Phase(capacity, *ends),))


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

    def _limits(self, selector: Selector) -> Limits:
        def by_number(weights: Mapping[Pick, float], find: Callable[..., Iterable[int]]) -> dict[int, float]:
            total: dict[int, float] = {}
            for pick, weight in weights.items():
                check_overtime()
                for number in sorted(find((pick,))):
                    total[number] = total.get(number, 0.0) + weight
            return total

        reruns = by_number(self.reruns, selector.operations)
        weights, stored = by_number(self.page_outs, selector.tensors), selector.indexed.stored_count
        # A stored tensor leaves RAM with no page-out.
        cap = Cap(reruns, {tensor: x for tensor, x in weights.items() if tensor >= stored}, self.at_most)
        return Limits(selector.indexed, caps=(cap,))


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
