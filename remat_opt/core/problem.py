"""What is being asked: a graph, a budget, the rules, and the price of each step under them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from remat_opt._support.units import require_number
from remat_opt.core.constraint import Constraint, as_constraints
from remat_opt.core.graph import Floats, Graph, GraphArrays, IndexedGraph, Ints, numbered
from remat_opt.core.graph.node import MAX_BYTES
from remat_opt.core.limits import Limits
from remat_opt.core.selection import Selector
from remat_opt.core.storage import Storage
from remat_opt.errors import GraphError, OptionError, unknown

OBJECTIVES = ("time", "energy")
NO_BUDGET = 2 * MAX_BYTES  # more than any schedule can use
_OR_IDEALISE = " Or let transfers take no time, as POET does (overlap=True, --overlap)."


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What, beside the budget, decides whether a schedule is valid and what it costs."""

    reorder: bool = False
    objective: str = "time"
    max_slowdown: float | None = None
    storage: Storage | None = None
    overlap: bool | None = False  # transfers take no time; None until `settled`, if the user left it open
    constraints: tuple[Constraint, ...] = ()
    channels: int | None = None  # transfers queue on these beside compute, which waits where it must

    @property
    def offloads(self) -> bool:
        """Whether they ask for a method that pages."""
        return self.storage is not None or self.channels is not None

    @property
    def needs_transfer_times(self) -> bool:
        """Whether a schedule that pages cannot be judged without them."""
        return self.channels is not None or (self.max_slowdown is not None and not self.overlap)

    def without_offloading(self) -> "Rules":
        return replace(self, storage=None, channels=None, overlap=bool(self.overlap))

    def settled(self, graph: Graph, *, pages: bool = True) -> "Rules":
        """With what the user left open filled in, for a graph and for whether the method `pages`.

        A storage with no unit takes the graph's. Transfers block under the objective `time`, and share one
        channel under `energy`. Energy with no deadline needs no times, so where they are unknown they block.
        """
        storage, channels = self.storage, self.channels
        if storage is not None and storage.seconds_per_cost is None:
            storage = replace(storage, seconds_per_cost=graph.seconds_per_cost)
        is_open = pages and self.objective == "energy" and self.overlap is None and channels is None
        if is_open and (self.max_slowdown is not None or _times_transfers(graph, storage)):
            channels = 1
        rules = replace(self, storage=storage, overlap=bool(self.overlap), channels=channels)
        if rules.needs_transfer_times or (rules.objective == "time" and not rules.overlap):
            _require_unit(storage)
        return rules


def _times_transfers(graph: Graph, storage: Storage | None) -> bool:
    if storage is not None:
        return storage.seconds_per_cost is not None
    return all(x.page_in_time is not None and (x.stored or x.page_out_time is not None) for x in graph.nodes)


def _require_unit(storage: Storage | None) -> None:
    """Taking costs for seconds would make paging look free wherever they are milliseconds or cycles."""
    if storage is not None and storage.seconds_per_cost is None:
        raise OptionError(
            "A storage is timed in seconds, and nothing says what unit the graph's costs are in. Give the "
            "graph or the storage a seconds_per_cost (--seconds-per-cost): 1 for seconds, 1e-3 for "
            "milliseconds, 1e-9 for nanoseconds."
        )


def make_rules(
    reorder: bool = False,
    objective: str = "time",
    max_slowdown: float | None = None,
    storage: Storage | str | None = None,
    overlap: bool | None = None,
    constraints: Iterable[Constraint] | None = None,
    channels: int | None = None,
) -> Rules:
    """Check a user's options and fill in the defaults."""
    if objective not in OBJECTIVES:
        raise OptionError(unknown("objective", objective, OBJECTIVES))
    require_number("max_slowdown", max_slowdown, least=1)
    if not (storage is None or isinstance(storage, Storage)):
        storage = Storage.preset(str(storage))
    if isinstance(channels, bool) or channels not in (None, 1, 2):
        raise OptionError(f"channels is {channels!r}. Give 1 for a shared one, or 2 for one each way.")
    if channels and overlap:
        raise OptionError("overlap takes transfers as free, and channels times them. Leave overlap out.")
    return Rules(
        reorder=bool(reorder),
        objective=objective,
        max_slowdown=None if max_slowdown is None or max_slowdown == math.inf else float(max_slowdown),
        storage=storage,
        overlap=None if overlap is None else bool(overlap),
        constraints=as_constraints(constraints),
        channels=channels and int(channels),
    )


class Prices(NamedTuple):
    """The price of one step, by operation and by tensor. NaN where the data is missing."""

    compute: Floats
    page_out: Floats
    page_in: Floats


@dataclass(frozen=True)
class Problem:
    """A graph and a budget in bytes. Operations and tensors are numbered as in `indexed`."""

    graph: Graph
    budget: int = NO_BUDGET
    rules: Rules = Rules()

    def __post_init__(self) -> None:
        object.__setattr__(self, "rules", self.rules.settled(self.graph))
        if (room := self.storage_capacity) is not None and room < 0:
            raise OptionError(
                f"The stored tensors take {self.graph.stored_bytes:,} B, which is {-room:,} B more than the "
                "storage holds. Raise its capacity."
            )

    @property
    def capacity(self) -> int:
        """The bytes left for tensors and workspace."""
        return min(self.budget - self.graph.fixed_ram, MAX_BYTES)

    @cached_property
    def indexed(self) -> IndexedGraph:
        return numbered(self.graph)

    # The members of `indexed` that nearly every algorithm uses.

    @cached_property
    def arrays(self) -> GraphArrays:
        return self.indexed.arrays

    @cached_property
    def operation_count(self) -> int:
        return self.indexed.operation_count

    @cached_property
    def inputs(self) -> tuple[tuple[int, ...], ...]:
        return self.indexed.inputs

    @cached_property
    def results(self) -> list[range]:
        return self.indexed.results

    @cached_property
    def producer(self) -> list[int]:
        return self.indexed.producer

    @cached_property
    def size(self) -> list[int]:
        return self.indexed.size

    @cached_property
    def workspace(self) -> list[int]:
        return self.indexed.workspace

    @cached_property
    def limits(self) -> Limits:
        """All the built-in constraints together."""
        return Limits.joined(self.indexed, filter(None, self._limits_by_constraint.values()))

    def limits_of(self, constraint: Constraint) -> Limits:
        """What one constraint comes to. It need not be among the rules."""
        known = self._limits_by_constraint.get(id(constraint))
        return known or constraint._limits(Selector(self.graph)) or Limits(self.indexed)

    @cached_property
    def _limits_by_constraint(self) -> dict[int, Limits | None]:
        selector = Selector(self.graph)
        return {id(constraint): constraint._limits(selector) for constraint in self.rules.constraints}

    @cached_property
    def capacities(self) -> tuple[Ints, Ints]:
        """In the given order: the room at each first run and at the end, and in the burst before each."""
        return self.limits.capacities(
            self.capacity, np.arange(self.operation_count), self.operation_count + 1
        )

    def reordered(self) -> "Problem":
        """The same, with first runs free to move."""
        return replace(self, rules=replace(self.rules, reorder=True))

    def for_method(self, *, pages: bool) -> "Problem":
        """Where nothing is paged, the stored tensors stay resident, and so count as `fixed_ram`."""
        if pages or not self.graph.stored_bytes:
            return self
        return replace(self, graph=self.graph._with_stored_fixed)

    def as_posed(self) -> "Problem":
        """The inverse of `for_method`."""
        return self if self.graph._whole is None else replace(self, graph=self.graph._whole)

    @cached_property
    def durations(self) -> Prices:
        """How long each step takes, in the unit of `cost_cpu`."""
        compute = self._attribute("cost_cpu")[self.arrays.result_start[: self.operation_count]]
        storage = self.rules.storage
        if storage is None:
            return Prices(compute, self._attribute("page_out_time"), self._attribute("page_in_time"))
        return Prices(compute, *self._transfers(storage, 1 / (storage.seconds_per_cost or math.nan)))

    @cached_property
    def times(self) -> Prices:
        """What each step surely adds to the time. A transfer on a channel may add nothing."""
        if self.rules.overlap or self.rules.channels:
            return Prices(self.durations.compute, np.zeros(len(self.graph)), np.zeros(len(self.graph)))
        return self.durations

    @property
    def pays_for_stalls(self) -> bool:
        """Whether a schedule costs its stalls on top of the `prices` of its steps."""
        return self.rules.channels is not None and self.rules.objective == "time"

    @property
    def has_separate_deadline(self) -> bool:
        """Whether time is limited though it is not the cost, so that the cheapest schedule may be late."""
        return self.rules.max_slowdown is not None and self.rules.objective != "time"

    @cached_property
    def cost_parts(self) -> Floats:
        """Every schedule's cost is a sum of whole multiples of these."""
        return np.nan_to_num(np.concatenate(self.durations if self.pays_for_stalls else self.prices))

    @cached_property
    def prices(self) -> Prices:
        """Prices in the objective's unit."""
        if self.rules.objective == "time":
            return self.times
        compute = self._attribute("cost_energy")[self.arrays.result_start[: self.operation_count]]
        if np.isnan(compute).any():
            node = self.graph.order[int(np.isnan(compute).argmax())]
            raise GraphError(f"Node {node!r} has no cost_energy. Add it, or use the objective 'time'.")
        storage = self.rules.storage
        if storage is None:
            return Prices(compute, self._attribute("page_out_energy"), self._attribute("page_in_energy"))
        if storage.power is None:
            raise OptionError(
                "The storage has no power, which the objective 'energy' needs. Give it in watts."
            )
        return Prices(compute, *self._transfers(storage, storage.power))

    @cached_property
    def base_cost(self) -> float:
        """The objective with nothing recomputed or paged."""
        return self.as_cost(math.fsum(self.prices.compute))

    @property
    def time_cap(self) -> float:
        slowdown = self.rules.max_slowdown
        # The margin keeps 1.1 * 10 from refusing a time of 11.
        return math.inf if slowdown is None else slowdown * self.graph.base_cost * (1 + 1e-12)

    @property
    def storage_capacity(self) -> int | None:
        """What the homes of the stored tensors leave of it."""
        storage = self.rules.storage
        return (
            None
            if storage is None or storage.capacity is None
            else storage.capacity - self.graph.stored_bytes
        )

    @cached_property
    def storage_sizes(self) -> Ints:
        """By tensor: what paging it out takes of that. A version of a stored tensor goes to its home."""
        return np.where(self.indexed.home < 0, self.arrays.size, 0)

    @cached_property
    def whole_costs(self) -> bool:
        """Whether every schedule costs a whole number."""
        return not (self.cost_parts % 1).any()

    def as_cost(self, total: float) -> float:
        """A total as users see it: an integer where the graph's costs are."""
        return int(total) if self.whole_costs and total < 2**53 and total == int(total) else total

    def require_transfer_costs(self) -> None:
        """Refuse to plan paging at a price that nobody gave."""
        self._require(self.rules.objective, self.prices)
        if self.rules.needs_transfer_times:
            self.require_durations()

    def require_durations(self) -> None:
        _require_unit(self.rules.storage)
        self._require("time", self.durations)

    def _require(self, unit: str, prices: Prices) -> None:
        for step, costs in (("page_in", prices.page_in), ("page_out", prices.page_out)):
            if np.isnan(costs).any():
                node = self.graph.nodes[int(np.isnan(costs).argmax())]
                raise GraphError(
                    f"Node {node.id!r} has no {step}_{unit}, which paging needs. Add page_in_{unit} and "
                    f"page_out_{unit} to every node, or name a storage (storage='nvme', --storage nvme)."
                    + _OR_IDEALISE
                    * (unit != self.rules.objective)
                )

    def _attribute(self, name: str) -> Floats:
        values = np.array([getattr(node, name) for node in self.graph.nodes], np.float64)  # None becomes NaN
        if not name.startswith("page_in"):  # a stored tensor is neither computed nor written
            values[: self.indexed.stored_count] = 0
        return values

    def _transfers(self, storage: Storage, per_second: float) -> tuple[Floats, Floats]:
        size = self.arrays.size
        writes = (storage.write_latency + size / storage.write_bandwidth) * per_second
        writes[: self.indexed.stored_count] = 0
        return writes, (storage.read_latency + size / storage.read_bandwidth) * per_second


def overhead(cost: float, base_cost: float) -> float:
    """The cost above the base, as a fraction of it."""
    if base_cost == 0:
        return math.inf if cost else 0.0
    return (cost - base_cost) / base_cost
