"""The calls that have been noted, the values that stand for their results, and running them after all."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.tensors import trees
from remat_opt.torch.runtime.slots import GONE
from remat_opt.torch.splitting.operators import autocast_of
from remat_opt.torch.splitting.policy import Policy
from remat_opt.torch.splitting.terms import Given, Symbol, upstream

_numbers = count()


class Call:
    """One of the model's own, with a value or a given term in place of each tensor among its `leaves`."""

    def __init__(
        self, policy: Policy, func: Any, leaves: Sequence[Any], structure: Any, device: torch.device
    ) -> None:
        self.policy, self.device = policy, device
        self.func, self.leaves, self._structure = func, leaves, structure
        self.sources = [x for x in leaves if type(x) is Value]
        self.own = [x for x in leaves if type(x) is Given]
        self.givens: dict[Given, None] = dict.fromkeys(
            [*(y for x in self.sources for y in x.call.givens), *self.own]
        )
        # The inputs of the products that it comes from.
        self.origins: set[Given] = {y for x in self.sources for y in x.call.origins}
        self.origins = self.origins or {next(x for x in self.own if len(x.shape) > 1)}
        self.is_sure: bool = any(x.call.is_sure for x in self.sources)  # to be split, whatever follows
        self.number, self.layer = next(_numbers), policy.layer()
        self.is_inference = torch.is_inference_mode_enabled()
        self._has_grad, self._autocast = torch.is_grad_enabled(), autocast_of(device)

    def run(self, tensors: Mapping[Any, torch.Tensor]) -> list[torch.Tensor]:
        leaves = [tensors.get(x, x.tensor) if type(x) in (Value, Given) else x for x in self.leaves]
        args, kwargs = trees.tree_unflatten(leaves, self._structure)
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self._has_grad),
            torch.autocast(self.device.type, self._autocast, self._autocast is not None),
            self.policy.in_layer(self.layer),
        ):
            return [*trees.tree_leaves(self.func(*args, **kwargs))]


class Value:
    """What one deferred tensor stands for. `base` is the value whose memory it may view in eager."""

    base: "Value | None"
    handle: Callable[[], Any] = staticmethod(GONE)  # that tensor, weakly
    tensor: torch.Tensor = None  # once it has been computed
    version = 0
    is_bypassed = False  # some of its gradient does not pass through that tensor
    is_guarded = False  # it has outlived its call, and is computed before its operands change
    is_inner = False  # a product has narrowed it, in chunks

    def __init__(self, call: Call, position: int, symbol: Symbol, base: "Value | None") -> None:
        self.call, self.position, self.symbol = call, position, symbol
        self.base = base and (base.base or base)
        self.is_narrow, self.nbytes = symbol.term.is_narrow, symbol.rows * symbol.term.row_bytes

    @property
    def is_waiting(self) -> bool:
        """The program can still reach it, and it has not been computed."""
        return self.tensor is None and self.handle() is not None

    def hand_out(self, tensor: torch.Tensor) -> None:
        self.handle = weakref.ref(tensor)
        _thread.values.append(weakref.ref(self))

    def region(self) -> list["Value"]:
        """The waiting values that come from the same products."""
        every, origins, found = waiting(), self.call.origins, list[Value]()
        while len(found) < len(more := [x for x in every if not origins.isdisjoint(x.call.origins)]):
            found, origins = more, origins.union(*(x.call.origins for x in more))
        return found or [self]

    def is_open(self) -> bool:
        """A narrow value waits only while more may come of a wide one, so that one pass makes them all."""
        return not all(x.is_narrow for x in self.region())

    def is_stale(self) -> bool:
        return any(x.has_changed() for x in self.call.givens)

    def is_alone(self) -> bool:
        """Whether no other tensor would see a write to it."""
        return all(x is self or (x.base or x) is not (self.base or self) for x in waiting())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.values: list[weakref.ref[Value]] = []


_thread = _Thread()


def waiting() -> list[Value]:
    """The earliest first."""
    if not _thread.values:
        return []
    found = [x for each in _thread.values if (x := each()) and x.is_waiting]
    _thread.values = [*map(weakref.ref, found := [*dict.fromkeys(found)])]
    return found


def ancestors(values: Iterable[Value], known: Collection[Value] = ()) -> list[Value]:
    return upstream(values, lambda x: () if x in known else x.call.sources)


def replay(ends: Sequence[Value], known: Mapping[Any, torch.Tensor]) -> list[torch.Tensor]:
    """Whole, by the calls that eager would have made. Each result is a new object that nothing else holds."""

    def own(value: Any, tensor: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(value in ends and value.call.is_inference), torch.enable_grad():
            return tensor.view_as(tensor) if value in ends else tensor

    needed = [x for x in ancestors(ends, known) if x not in known]
    calls = sorted({x.call for x in needed}, key=lambda x: x.number)
    require_unchanged({x for call in calls for x in call.own})
    last_use = {x: call for call in calls for x in call.sources}
    tensors = {x: own(x, tensor) for x, tensor in known.items()}
    for call in calls:
        results = call.run(tensors)
        tensors |= {x: own(x, results[x.position]) for x in needed if x.call is call}
        tensors, results = {x: y for x, y in tensors.items() if x in ends or last_use.get(x) is not call}, []
    return [tensors[x] for x in ends]


def require_unchanged(givens: Iterable[Given]) -> None:
    if any(x.has_changed() for x in givens):
        raise TraceError(
            "A wide result, such as the logits, was never computed whole, to keep the budget. The weights or "
            "the input that it comes from have changed since. Read it before the optimizer's step, or pass "
            "split=False."
        )
