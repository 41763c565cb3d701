"""The distinct calls that a wrapper has met, each with its traits and its cost."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from remat_opt.core.graph.roofline import LAUNCH_SECONDS
from remat_opt.errors import TraceError
from remat_opt.torch.call_rules import Arguments, may_try, roles_of
from remat_opt.torch.costs import Cost, CostTable, Dimensions
from remat_opt.torch.devices import is_tuned
from remat_opt.torch.generators import STATE_BYTES
from remat_opt.torch.measuring import Meter
from remat_opt.torch.messages import showing
from remat_opt.torch.private.autograd import is_transformed
from remat_opt.torch.seals import LARGEST_COPY, mark_again, unmarked
from remat_opt.torch.signatures import Signature
from remat_opt.torch.tape.traits import Traits
from remat_opt.torch.tape.trial import Trial

MakeRoom = Callable[[float, Trial], None]

_MOST_CALLS = 50_000


@dataclass(eq=False)
class Priced:
    """`need` is the most that it allocates: a generous figure, until it has run at this size."""

    traits: Traits
    cost: Cost
    need: float
    likely_need: int = 0


NO_COST = Cost(LAUNCH_SECONDS, 0, [])
UNPRICED = Priced(Traits(is_opened=True), NO_COST, 0)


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

    def price(
        self,
        key: Any,
        func: Any,
        arguments: Arguments,
        is_own: Sequence[bool],
        make_room: MakeRoom,
        *,
        is_below: bool = False,
    ) -> Priced:
        """`key` is the function, or the class of a custom one. `is_own` tells the tensors that the step made.

        `make_room` is told how much a trial may allocate, if one is needed.
        """
        tensors, device, custom = arguments.tensors, self.device, None if key is func else key
        if not _may_try(key, custom, arguments, is_below):
            return UNPRICED
        pairs = zip(is_own, tensors, strict=True)
        may_copy = [own or x.untyped_storage().nbytes() <= LARGEST_COPY for own, x in pairs]
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        state = torch.is_grad_enabled(), autocast, is_below
        flags = str([(x[0], x[2], y) for x, y in zip(roles_of(tensors), may_copy, strict=True)])
        whole = key, state, flags, arguments.described, is_tuned(device)
        if whole not in self.calls:
            trial = Trial(
                func,
                custom,
                arguments.given[0],
                arguments.given[1],
                tensors,
                may_copy,
                device,
                state[0],
                autocast,
                is_below,
            )
            signature = Signature.of(f"{_title(key)}{state}{flags}", arguments.described)
            watched = unmarked(tensors)
            self._add(whole, signature, trial, make_room)
            mark_again(watched)
        return self.calls[whole]

    def _add(self, key: Hashable, signature: Signature, trial: Trial, make_room: MakeRoom) -> None:
        family = self.family(signature)
        kind = trial.custom or trial.func, signature.family
        traits, most, growth = self._traits.get(kind), signature.most_bytes(family), 1.0
        if traits is None or self.table is None:
            make_room(math.inf, trial)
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
            cost, growth = scaled, signature.growth_over_nearest(family)
        else:
            make_room(math.inf if traits.written else most, trial)
            cost = trial.cost(traits, self.meter())
            self.note(signature, cost, is_pytorchs=_is_pytorchs(trial, traits))
            most = sum(cost.sizes) + cost.workspace
        if "convolution" in traits.kernels and is_tuned(self.device):
            make_room(math.inf, trial)
            traits = traits if trial.agrees_across_threads() else replace(traits, may_rerun=False)
        if traits.draws:
            cost = cost._replace(workspace=cost.workspace + STATE_BYTES)
        likely = cost.workspace + int(sum(cost.sizes) * growth)
        if len(self.calls) > _MOST_CALLS:
            self.calls.clear()
            self.nodes.clear()
        self.calls[key] = Priced(traits, cost, most + STATE_BYTES * traits.draws, likely)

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


def _may_try(key: Any, custom: Any, arguments: Arguments, is_below: bool) -> bool:
    if is_transformed() and not is_below:
        return False
    if custom is not None:
        return not any(callable(x) or _has_ranks() for x in arguments.oddities)
    is_foreign = getattr(key, "namespace", "aten") not in ("aten", "prims", "remat_opt")
    return may_try(key) and not arguments.oddities and not (is_foreign and _has_ranks())


def _has_ranks() -> bool:
    """Another rank would wait for ever for a collective that a custom kernel hides."""
    ranks = torch.distributed
    return bool(ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1)


def _title(key: Any) -> str:
    """All compiled functions have one name."""
    name = "".join(getattr(key, part, "") or "" for part in ("__module__", "__qualname__", "__name__"))
    return f"{name}{id(key)}" if name.endswith("CompiledFunction") else name or str(key)


def _is_pytorchs(trial: Trial, traits: Traits) -> bool:
    package = (getattr(trial.func, "__module__", None) or "torch").partition(".")[0]  # a method has none
    return package == "torch" and trial.custom is None and not traits.is_custom
