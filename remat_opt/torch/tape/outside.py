"""What a budget knows of the program between its steps, and what it expects of it next time."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from remat_opt._support.units import format_bytes
from remat_opt.torch.messages import warn
from remat_opt.torch.optimizers import keep_updates_within
from remat_opt.torch.planning.directions import directions_for
from remat_opt.torch.planning.records import Beside
from remat_opt.torch.private.autograd import next_sequence_number
from remat_opt.torch.private.tensors import strongly
from remat_opt.torch.runtime.ledger import Ledger
from remat_opt.torch.settings import Settings
from remat_opt.torch.state import StatePaging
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

# Of the room, for a training loop's small tensors that nothing shows, such as its next batch.
_UNSEEN = 1 / 256
_FOR_SMALL_UPDATES = 1 / 64  # of the room in an optimizer's step: for the parameters that are not paged
_MOST_PATTERNS = 4000
_CAUTION = 3  # a node that has not been measured gets room for so many of its largest tensor
_GRID_BITS = 4  # an expectation is rounded up to so many, or each small change would need a new plan


class Outside:
    """Unless it `counts`, as for a share of a step's own peak, nothing is entered in the ledger."""

    def __init__(self, settings: Settings, *, counts: bool, notices: bool, is_taped: bool) -> None:
        self.ledger, self.counts = Ledger(), counts
        self.paging = StatePaging(settings, applies=counts and is_taped)
        self.paging.on_paged = self.ledger.remove
        self.starts = Starts(settings, self.ledger if notices else None, self.paging)
        self.budget_on: Callable[[torch.device, int], int | None] = lambda device, resident: None
        self._is_for_the_host = str(settings.device) == "cpu"
        self.saved_bytes = 0  # by the code since the latest step's forward pass
        self.has_hooks = False  # on what that code saved, so that its nodes cannot be run aside
        self.peak = 0  # of the ledger, with what calls need, since someone set it to zero
        self.inference: Start | None = None  # of a call with no gradients that is running
        self._followers: list[weakref.ref[Follower]] = []
        self._results: list[tuple[Callable[[], Any], list[Any]]] = []  # a step's follower, and its storages
        self._seen: dict[Hashable, tuple[int, list[int]]] = {}  # by pattern: a step's elements and figures
        self._catalog: Catalog | None = None
        self._budget, self._room = math.inf, -math.inf
        self._first_node = self._inputs = 0
        self._warned_of = 0.0  # the excess, since the latest call
        self._traced_bytes: Callable[[], int | None] = type(None)
        self._traced_start: Any = None
        self._update_is_known: bool | None = None  # outside an optimizer's step
        self.watch: Callable[[], Any] = type(None)  # a weak method, which puts a watcher on or takes it off
        self._trace_needs = 0
        self._trace_excess = 0.0, 0  # of the latest traced step, and the bytes beside it then
        keep_updates_within(self)

    def followers(self) -> list[Follower]:
        """Of the steps that still hold tensors, the latest last."""
        found = [x for each in self._followers if (x := each()) is not None and not x.is_finished]
        self._followers = [*map(weakref.ref, found)]
        return found

    def waiting(self) -> Follower | None:
        return next(reversed(self.followers()), None) if self._followers else None

    def has_a_step(self) -> bool:
        return self.waiting() is not None or self._traced_bytes() is not None

    def needs_watching(self) -> bool:
        return self.counts and (self._update_is_known is False or self.has_a_step())

    def is_foreseen(self) -> bool:
        """Whether all that is allocated now has been counted ahead."""
        return bool(self._update_is_known) and self.inference is None and not self.has_a_step()

    def note_update(self, is_known: bool | None) -> None:
        if is_known is None:
            self.paging.after_update()
        was_known, self._update_is_known = self._update_is_known, is_known
        if False in (was_known, is_known) and (watch := self.watch()) is not None:
            watch()

    def catalog(self) -> Catalog | None:
        """None where a call's need is of no use before it runs."""
        return self._catalog if self.inference is not None or self.has_a_step() else None

    def take_over_results(self) -> None:
        """What finished steps have left: their results, and what a branch with no backward pass has saved."""
        steps, self._results = self._results, []
        for reference, storages in steps:
            if (follower := reference()) is not None and not follower.is_finished:
                self._results.append((reference, storages))
                continue
            if follower is not None and self.counts:
                storages += [*follower.table.storages.values(), *follower.table.blocks.values()]
            self.ledger.add(x for each in storages if (x := strongly(each())) is not None)

    def expected(self, start: Start) -> Beside:
        """What is held now, with what came on top of that after the latest step of its kind."""
        elements, (before, between, during) = self._seen.get(start.look.pattern, (1, [0, 0, 0]))
        now, growth = start.footprint.beside(), start.look.elements / elements
        later = (now + math.ceil(max(x - before, 0) * growth) + min(x - before, 0) for x in (between, during))
        return Beside(*(_rounded_up(max(0, x) + self.unseen(start)) for x in (now, *later)))

    def unseen(self, start: Start) -> int:
        footprint = start.footprint
        is_a_loop = self.ledger.is_for_a_block or footprint.state + footprint.coming_state > 0
        if not (self.counts and start.budget and is_a_loop):
            return 0
        return int(_UNSEEN * max(0, start.budget - footprint.total + footprint.gradients))

    def note_call(self, catalog: Catalog, budget: float) -> None:
        if self._catalog is None:  # only now is it known which device the budget is for
            excess = self.ledger.most[catalog.device] - budget
            self._warn_of(
                excess, "Before its first step, the program", "Raise the budget, or hold less at once."
            )
        self._catalog, self._budget, self._room, self._warned_of = catalog, budget, -math.inf, 0

    def note_step(self, start: Start, follower: Follower, returned: Any) -> None:
        """As its forward pass ends."""
        self._followers.append(weakref.ref(follower))
        self._note_end(start, weakref.ref(follower), returned)
        if self.counts:
            follower.seen = [start.footprint.beside()] * 3
            if len(self._seen) > _MOST_PATTERNS:
                self._seen.clear()
            self._seen[start.look.pattern] = start.look.elements, follower.seen

    def _note_end(self, start: Start, follower: Callable[[], Any], returned: Any) -> None:
        self._first_node, self.saved_bytes, self.has_hooks = next_sequence_number(), 0, False
        self._inputs = start.footprint.inputs
        storages = [x.untyped_storage() for x in plain_tensors(tensors_in(returned)) if self.counts]
        self._results.append(
            (follower, [weakref.ref(x) for x in storages if not start.footprint.counts_storage(x)])
        )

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
        live = self.ledger.live[self._catalog.device]
        self.peak = max(self.peak, live + need)
        if (follower := self.waiting()) is not None:
            follower.make_room_beside(need, is_sure=True)
        elif (traced := self._traced_bytes()) is not None:
            self._check_beside_a_trace(traced, need)
        elif live + need > self._room + 2 * self._warned_of and (now := self._footprint()) is not None:
            self._room = self._budget - now.total - now.beside() + live
            what = f"A call of {self.inference.name} with no gradients" if self.inference else "The program"
            remedy = "None of that can be recomputed. Raise the budget, or hold less at once."
            self._warn_of(live + need - self._room, what, remedy)
        if self.paging.pool is not None and not self.has_a_step():
            self.paging.give_way(self._room - live - need)

    def place(self, weight: torch.Tensor, *, is_trained: bool) -> None:
        """It has been made on a device or moved there. Beside an accelerator, the host is only a stop."""
        is_there = not (weight.is_cpu and torch.cuda.is_available()) or self._is_for_the_host
        is_first = self._catalog is None or self._catalog.device != weight.device
        if is_there and (is_first or self.paging.pool is not None):
            self.paging.place(weight, is_trained, partial(self.budget_on, weight.device))

    def _warn_of(self, excess: float, what: str, remedy: str) -> None:
        if self.counts and excess > 2 * self._warned_of:
            self._warned_of = excess
            warn(f"{what} goes {format_bytes(int(excess))} over the budget. {remedy}")

    def note_traced_step(self, start: Start, held: Callable[[], int | None], returned: Any) -> None:
        """`held` gives its bytes for as long as it waits for its backward pass."""
        self._traced_bytes, self._traced_start, self._trace_excess = held, start, (0, 0)
        self._note_end(start, type(None), returned)

    def beside_a_trace(self, start: Start) -> int:
        """What a trace's plan should leave. A little is overlooked, which spares compiling a new plan."""
        others, room = start.footprint.beside(), (start.budget or 0) - start.footprint.total
        return _rounded_up(max(others * (others > _UNSEEN * room), self._trace_needs))

    def _check_beside_a_trace(self, held: int, need: int) -> None:
        """A trace cannot give way, so only later steps get the room."""
        footprint = self._traced_start.footprint
        if (excess := footprint.total + held + footprint.beside() + need - self._budget) > 0:
            self._trace_excess = max(self._trace_excess, (excess, footprint.beside() + need))

    def _footprint(self) -> Footprint | None:
        if self.inference is not None:
            return self.inference.footprint
        return None if self._catalog is None else self.starts.footprint_now(self._catalog.device)

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None:
        """Make room for the gradients of the code that came after the latest step."""
        if self.saved_bytes and self._catalog is not None and self.has_a_step():
            is_paged = self.paging.pool is not None
            graph, storing = AutogradGraph(self._first_node, roots, ()), Storing(False, True, False, is_paged)
            price = partial(self._price, self._catalog, self.waiting())
            backward = Predictor(graph, price, str, self._catalog.device, storing).predict(()).paged()
            self.make_room(directions_for(backward, (), {}).first_need)
        if (follower := self.waiting()) is not None:
            follower.report_beside()
        (excess, needs), self._trace_excess = self._trace_excess, (0, 0)
        remedy = "Later steps will leave room." if needs > self._trace_needs else "Raise the budget."
        self._trace_needs = max(self._trace_needs, needs)
        self._warn_of(excess, "With the code between its passes, a traced step", remedy)
        self.ledger.release_hidden()

    def _price(
        self, catalog: Catalog, follower: Follower | None, node: Any, call: NodeCall, saved: Any
    ) -> tuple[NodeCost, bool]:
        guess = _CAUTION * max(call.sizes, default=0)
        if follower is not None and call not in catalog.nodes:
            follower.make_room_beside(guess, is_sure=False)
        pricer = NodePricer(catalog, None, math.inf, may_run=not self.has_hooks)
        cost, is_guess = pricer.price(node, call, saved)
        return cost._replace(workspace=guess) if is_guess else cost, False

    def settle(self) -> None:
        self._room = -math.inf
        if self._catalog is not None:
            self._catalog.settle()

    def before_update(self, optimizer: Any) -> None:
        if self.paging.pool is None and self.paging.is_allowed and (now := self._footprint()) is not None:
            now.page_if_over(self._budget, is_trained=False)  # the step may not have known of this state
        if self.paging.pool is not None:
            rooms = (self.room_for_update(x["params"][-1]) for x in optimizer.param_groups if x["params"])
            if (room := min((x for x in rooms if x is not None), default=math.inf)) < math.inf:
                self.paging.before_update(optimizer, room * (1 - _FOR_SMALL_UPDATES))

    def room_for_update(self, parameter: torch.Tensor) -> float | None:
        if not self.counts or (self.paging.pool is not None and self.paging.pool.is_superseded):
            return None
        self._room, now = -math.inf, self._footprint()
        if now is None or not now.covers(parameter):
            return math.inf if self._catalog is None else None  # a closure may make the first step
        self.take_over_results()
        coming = now.trained * (not now.gradients)  # a closure will make them
        steps = sum(x.table.live for x in self.followers())
        return self._budget - (now.total + self._inputs + coming + now.beside() + steps)


def _rounded_up(size: int) -> int:
    unit = 1 << max(0, size.bit_length() - _GRID_BITS)
    return -(-size // unit) * unit
