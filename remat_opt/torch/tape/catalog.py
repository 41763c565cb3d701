"""The distinct calls that a wrapper has met, each with its traits and its cost."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.costs import Cost, CostTable, Dimensions
from remat_opt.torch.devices import is_tuned
from remat_opt.torch.generators import STATE_BYTES
from remat_opt.torch.measuring import Meter
from remat_opt.torch.planning.solving import showing
from remat_opt.torch.signatures import Signature
from remat_opt.torch.tape.traits import Traits
from remat_opt.torch.tape.trial import Trial

_MOST_CALLS = 50_000


@dataclass(eq=False)
class Priced:
    """`need` is the most that it allocates: a generous figure, until it has run at this size."""

    traits: Traits
    cost: Cost
    need: float


class Catalog:
    """`table` is None where costs are estimated."""

    def __init__(self, table: CostTable | None, device: torch.device) -> None:
        self.table, self.device = table, device
        self.calls: dict[Hashable, Priced] = {}
        self.nodes: dict[Hashable, Any] = {}  # the same, for the backward pass
        self.is_exact = True  # no cost is scaled in the first step, since most training has only that size
        self._traits: dict[Hashable, Traits] = {}
        self._own_costs: dict[str, dict[Dimensions, Cost]] = {}  # those that the table does not take
        self._exit = ExitStack()
        self._meter: Meter | None = None

    def add(
        self, key: Hashable, signature: Signature, trial: Trial, make_room: Callable[[float], None]
    ) -> Priced:
        """`make_room` is told how much a trial may allocate, if one is needed."""
        family = self.family(signature)
        kind = trial.custom or trial.func, signature.family
        traits, most = self._traits.get(kind), signature.most_bytes(family)
        if traits is None or self.table is None:
            make_room(math.inf)
            traits = self._traits.setdefault(kind, found := trial.traits())
            if traits is found and traits.has_state:
                raise TraceError(
                    f"{traits.name} gave another result when it was run twice, so it has a state of its own, "
                    "which has now moved on. Run the step again: this wrapper will now keep its results."
                )
        if traits.is_opened or not traits.name:  # or it only makes views
            cost, most = Cost(0, 0, []), 0
        elif self.table is None:
            cost = Cost(trial.estimate, 0, [])
        elif (scaled := signature.scaled(family, exact=self.is_exact)) is not None:
            cost = scaled
        else:
            make_room(math.inf if traits.written else most)
            cost = trial.cost(traits, self.meter())
            self.note(signature, cost, is_pytorchs=_is_pytorchs(trial, traits))
            most = sum(cost.sizes) + cost.workspace
        if "convolution" in traits.kernels and is_tuned(self.device):
            make_room(math.inf)
            traits = traits if trial.agrees_across_threads() else replace(traits, may_rerun=False)
        if traits.draws:
            cost = cost._replace(workspace=cost.workspace + STATE_BYTES)
        if len(self.calls) > _MOST_CALLS:
            self.calls.clear()
            self.nodes.clear()
        priced = self.calls[key] = Priced(traits, cost, most + STATE_BYTES * traits.draws)
        return priced

    def family(self, signature: Signature) -> Mapping[Dimensions, Cost]:
        shared = {} if self.table is None else self.table.family(signature.family)
        return {**shared, **self._own_costs.get(signature.family, {})}

    def note(self, signature: Signature, cost: Cost, *, is_pytorchs: bool) -> None:
        if is_pytorchs and self.table is not None:
            self.table.add(signature.family, signature.dimensions, cost)
        else:
            self._own_costs.setdefault(signature.family, {})[signature.dimensions] = cost

    def meter(self) -> Meter:
        if self._meter is None:
            self._exit.enter_context(showing("measuring new operations"))
            self._meter = self._exit.enter_context(Meter(self.device))
        return self._meter

    def settle(self) -> None:
        """At the end of a step's measuring."""
        self._meter = None
        self._exit.close()
        if self.table is not None:
            self.table.save()


def _is_pytorchs(trial: Trial, traits: Traits) -> bool:
    package = (getattr(trial.func, "__module__", None) or "torch").partition(".")[0]  # a method has none
    return package == "torch" and trial.custom is None and not traits.is_custom
