"""What a budget knows of the program between its steps, and what it expects of it next time."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from remat_opt._support.units import format_bytes
from remat_opt.torch.messages import warn
from remat_opt.torch.optimizers import keep_updates_within
from remat_opt.torch.planning.directions import directions_for
from remat_opt.torch.planning.records import Beside
from remat_opt.torch.private.autograd import next_sequence_number
from remat_opt.torch.runtime.ledger import Ledger
from remat_opt.torch.settings import Settings
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.backward import Predictor, Storing
from remat_opt.torch.tape.catalog import Catalog
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.gradients import NodeCall, NodeCost
from remat_opt.torch.tape.pricing import NodePricer
from remat_opt.torch.tape.start import Start, Starts
from remat_opt.torch.tape.trial import Trial
from remat_opt.torch.tensors import plain_tensors, tensors_in

_UNSEEN = (
    1 / 256
)  # of the room, for a training loop's small tensors that nothing shows, such as its next batch
_CAUTION = 3  # a node that has not been measured gets room for so many of its largest tensor
_GRID_BITS = 4  # an expectation is rounded up to so many, or each small change would need a new plan


class Outside:
    """Unless it `counts`, as for a share of a step's own peak, nothing is entered in the ledger."""

    def __init__(self, settings: Settings, *, counts: bool, notices: bool) -> None:
        self.ledger, self.counts = Ledger(), counts
        self.starts = Starts(settings, self.ledger if notices else None)
        self.saved_bytes = 0  # by the code since the latest step's forward pass
        self.has_hooks = False  # on what that code saved, so that its nodes cannot be run aside
        self.peak = 0  # of the ledger, with what calls need, since someone set it to zero
        self.inference: Start | None = None  # of a call with no gradients that is running
        self._followers: list[weakref.ref[Follower]] = []
        self._results: list[tuple[Callable[[], Any], list[Any]]] = []  # a step's follower, and its storages
        self._seen: dict[Hashable, tuple[int, list[int]]] = {}  # by pattern: a step's elements and figures
        self._catalog: Catalog | None = None
        self._budget, self._room = math.inf, -math.inf
        self._first_node, self._inputs, self._has_warned = 0, 0, False
        keep_updates_within(self)

    def followers(self) -> list[Follower]:
        """Of the steps that still hold tensors, the latest last."""
        found = [x for each in self._followers if (x := each()) is not None and not x.is_finished]
        self._followers = [*map(weakref.ref, found)]
        return found

    def waiting(self) -> Follower | None:
        return next(reversed(self.followers()), None) if self._followers else None

    def catalog(self) -> Catalog | None:
        """None where a call's need is of no use before it runs."""
        return self._catalog if self.inference is not None or self.waiting() is not None else None

    def take_over_results(self) -> None:
        """What a finished step returned, and the caller still holds."""
        is_live = [(x := follower()) is not None and not x.is_finished for follower, _ in self._results]
        for (_, storages), is_its_own in zip(self._results, is_live, strict=True):
            self.ledger.add(x for each in storages if not is_its_own and (x := each()) is not None)
        self._results = [x for x, is_its_own in zip(self._results, is_live, strict=True) if is_its_own]

    def expected(self, start: Start) -> Beside:
        """What is held now, with what came on top of that after the latest step of its kind."""
        elements, (before, between, during) = self._seen.get(start.look.pattern, (1, [0, 0, 0]))
        now, growth = start.footprint.beside(), start.look.elements / elements
        later = (now + math.ceil(max(x - before, 0) * growth) + min(x - before, 0) for x in (between, during))
        footprint, unseen = start.footprint, 0
        if self.counts and start.budget is not None and footprint.state + footprint.coming_state:
            unseen = int(_UNSEEN * max(0, start.budget - footprint.total + footprint.gradients))
        return Beside(*(_rounded_up(max(0, x) + unseen) for x in (now, *later)))

    def note_call(self, catalog: Catalog, budget: float) -> None:
        self._catalog, self._budget, self._room, self._has_warned = catalog, budget, -math.inf, False

    def note_step(self, start: Start, follower: Follower, returned: Any) -> None:
        """As its forward pass ends."""
        self._followers.append(weakref.ref(follower))
        self._first_node, self.saved_bytes, self.has_hooks = next_sequence_number(), 0, False
        self._inputs = start.footprint.inputs
        if self.counts:
            follower.seen = [start.footprint.beside()] * 3
            self._seen[start.look.pattern] = start.look.elements, follower.seen
            storages = [x.untyped_storage() for x in plain_tensors(tensors_in(returned))]
            own = [weakref.ref(x) for x in storages if not start.footprint.counts_storage(x)]
            self._results.append((weakref.ref(follower), own))

    def end_inference(self) -> None:
        self.inference = None
        self.settle()
        if not self.counts:
            self.ledger.clear()

    def make_room_for_trial(self, most: float, trial: Trial) -> None:
        """The generous figure `most` is no cause for a warning."""
        if (follower := self.waiting()) is not None:
            follower.make_room_beside(int(min(most, 2 * trial.likely_bytes())), is_sure=False)

    def make_room(self, need: int) -> None:
        if self._catalog is None:  # no call has shown the device yet
            return
        held = self.ledger.live[self._catalog.device] + need
        self.peak = max(self.peak, held)
        if (follower := self.waiting()) is not None:
            follower.make_room_beside(need, is_sure=True)
        elif held > self._room and not self._has_warned and (footprint := self._footprint()) is not None:
            self._room = (
                self._budget - footprint.total - footprint.beside() + self.ledger.live[footprint.device]
            )
            if held > self._room:
                self._has_warned, excess = True, format_bytes(int(held - self._room))
                what = (
                    "The program"
                    if self.inference is None
                    else f"A call of {self.inference.name} with no gradients"
                )
                warn(
                    f"{what} goes {excess} over the budget, and none of that can be recomputed. "
                    "Raise the budget, or hold less at once."
                )

    def _footprint(self) -> Footprint | None:
        if self.inference is not None:
            return self.inference.footprint
        return None if self._catalog is None else self.starts.footprint_now(self._catalog.device)

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None:
        """Make room for the gradients of the code that came after the latest step."""
        if self.saved_bytes and self._catalog is not None and (follower := self.waiting()) is not None:
            pricer = NodePricer(self._catalog, follower, math.inf, may_run=not self.has_hooks)

            def price(node: Any, call: NodeCall, saved: Any) -> tuple[NodeCost, bool]:
                guess = _CAUTION * max(call.sizes, default=0)
                if self._catalog is not None and call not in self._catalog.nodes:
                    follower.make_room_beside(guess, is_sure=False)
                cost, is_guess = pricer.price(node, call, saved)
                return cost._replace(workspace=guess) if is_guess else cost, False

            graph, storing = AutogradGraph(self._first_node, roots, ()), Storing(False, True, False)
            backward = Predictor(graph, price, str, self._catalog.device, storing).predict(())
            self.make_room(directions_for(backward, (), {}).first_need)
        self.ledger.release_hidden()

    def settle(self) -> None:
        self._room = -math.inf
        if self._catalog is not None:
            self._catalog.settle()

    def room_for_update(self, parameter: torch.Tensor) -> float | None:
        self._room = -math.inf
        if (
            self._budget == math.inf
            or (footprint := self._footprint()) is None
            or not footprint.covers(parameter)
        ):
            return None
        self.take_over_results()
        coming = footprint.trained * (not footprint.gradients)  # a closure will make them
        held = (
            footprint.total
            + self._inputs
            + coming
            + footprint.beside()
            + sum(x.table.live for x in self.followers())
        )
        return self._budget - held


def _rounded_up(size: int) -> int:
    unit = 1 << max(0, size.bit_length() - _GRID_BITS)
    return -(-size // unit) * unit
