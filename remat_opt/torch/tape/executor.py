"""Running one call of the model: by a shortcut where a known step vouches for it, and otherwise on a tape."""

import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.engine.verdict import TRY_REORDERING
from remat_opt.errors import NoPlanError, RematError, TraceError
from remat_opt.frontends.planner import LEAST, Planner, without_flags
from remat_opt.torch.costs import CostTable, cost_table
from remat_opt.torch.generators import Seeds
from remat_opt.torch.paging import Pager
from remat_opt.torch.planning import logger, warn
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter
from remat_opt.torch.tape.calls import Calls
from remat_opt.torch.tape.cells import Saved
from remat_opt.torch.tape.floor import advice_on_start, explain_floor
from remat_opt.torch.tape.ledger import Ledger
from remat_opt.torch.tape.members import leaves_of
from remat_opt.torch.tape.memo import KnownStep, Look
from remat_opt.torch.tape.repeat import Repeat
from remat_opt.torch.tape.shortcut import Shortcut
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tape.step import Step
from remat_opt.torch.tape.step_planner import StepPlanner
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tape.watch import Watch

_MARGIN = 0.03  # of the room, while it is not known what else the step will read
_LARGEST_UNDO = 2**20  # a larger buffer is not copied just in case that the step has no plan
_SHORTCUTS_PER_DEPARTURE = 10  # with fewer, they cost more than they save
_USES_FOR_OWN_PLAN = 4  # of the plan of a larger step
_MORE_ROOM = 1.1  # as "auto" may find


class TapeFailure(Exception):
    """The tape cannot run this call. If `is_undone`, buffers and generators are as before it."""

    def __init__(self, error: RematError, *, is_undone: bool, forward_peak: int) -> None:
        self.error, self.is_undone, self.forward_peak = error, is_undone, forward_peak
        self.was_split = False
        self.graph: Graph | None = None  # that no plan fits


class TapeExecutor:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._settings, self._has_saved_plan = settings, planner.saved is not None
        self._channels, self._measure_storage = planner.channels, planner.measured
        self._splitter = Splitter(settings.split, wants_least=planner.budget == LEAST)
        self._planner = StepPlanner(planner, settings, self._splitter)
        self._limits, self._memo = self._planner.limits, self._planner.memo
        self._calls: dict[CostTable | None, Calls] = {}
        self._latest: KnownStep | None = None
        self._roots: list[weakref.ref[torch.nn.Module]] = []  # the modules that a wrapped function has called
        self._ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
        self._shortcuts: weakref.WeakSet[Shortcut] = weakref.WeakSet()
        self._credit = _SHORTCUTS_PER_DEPARTURE

    @property
    def plan(self) -> Result | None:
        return None if self._latest is None else self._latest.plan

    @property
    def graph(self) -> Graph | None:
        return None if self._latest is None else self._latest.lowered.graph

    def run(
        self,
        model: torch.nn.Module | None,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_rehearsal: bool = False,
    ) -> Any:
        """`model` is None for a function. A rehearsal restores buffers, arguments and generators."""
        abandoned = 0  # the highest peak of a try that found no plan
        while True:
            try:
                returned = self._run(model, forward, args, kwargs, is_rehearsal)
                break
            except TapeFailure as failure:
                abandoned = max(abandoned, failure.forward_peak)
                failure.was_split = self._splitter.avoided > 0
                lacks_room = isinstance(failure.error, NoPlanError)
                if not (lacks_room and failure.is_undone and self._splitter.try_harder()):
                    failure.graph = self._planner.latest_graph if lacks_room else None
                    raise
        budget = self.plan.budget if self.plan and self._limits.is_absolute and not is_rehearsal else None
        if budget and abandoned > budget:
            warn(
                f"The first forward pass went {format_bytes(abandoned - budget)} over the budget, before it "
                "was split finely enough. Give wrap an example, to plan before it."
            )
        return returned

    def error_for(self, failure: TapeFailure) -> RematError:
        """With the floor explained, which takes seconds and so waits until nothing else can be tried."""
        if failure.graph is None:
            return failure.error
        floor = explain_floor(failure.graph, self._settings, self._splitter)
        message = str(failure.error)
        if self._splitter.has_split:  # reordering takes a trace, which splits nothing
            message = message.replace(f", or {without_flags(TRY_REORDERING)}", "")
        return NoPlanError(f"{message} {floor} {self._splitter.obstacle}".rstrip())

    def _run(
        self,
        model: torch.nn.Module | None,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_rehearsal: bool,
    ) -> Any:
        leaves, modules = leaves_of((args, kwargs)), [root() for root in self._roots]
        start = Start(
            model, forward, leaves, modules, self._settings, notices_gradients=not self._has_saved_plan
        )
        start.top = id(sys._getframe())
        start.budget = self._limits.absolute(
            start.device, start.footprint, sum(x.live for x in self._peers())
        )
        call = partial(forward, *args, **kwargs)
        room = None if start.budget is None else start.budget - start.footprint.total
        if (catcher := self._splitter.for_step(start.members.parameters.values(), leaves, room)) is not None:
            call, start.look = (
                partial(catcher.call, call),
                start.look._replace(pattern=(start.look.pattern, self._splitter.key)),
            )
        for known in () if is_rehearsal or self._credit < 0 else self._memo.at_least_as_large(start.look):
            if known.fits_as_it_is and self._limits.always_fits:
                self._latest = known
                return call()
            if (shortcut := self._shortcut(start, known)) is not None:
                return self._take(shortcut, start, known, call)
        self._take_over_shortcuts(start)
        return self._record(start, call, is_rehearsal=is_rehearsal)

    def _peers(self) -> list[Ledger]:
        return [x for x in self._ledgers if not x.is_finished] if self._limits.is_absolute else []

    def _capacity(self, start: Start, known: KnownStep) -> int:
        """What is left for a step like `known`, with every other live step at its peak."""
        if start.budget is None:
            return known.capacity
        others = sum(x.peak for x in self._peers()) + sum(
            x.peak for x in self._shortcuts if not x.is_finished
        )
        return start.budget - start.initial_bytes - known.found_bytes - others

    def _shortcut(self, start: Start, known: KnownStep) -> Shortcut | None:
        capacity = self._capacity(start, known)
        new_step = partial(self._new_step, start, known, capacity=capacity)
        if known.fits_as_it_is:
            return (
                Watch(known.packed, known.activations, new_step, self._depart)
                if known.activations <= capacity
                else None
            )
        if self._memo.uses_of_others(start.look) >= _USES_FOR_OWN_PLAN and self._planner.plans.has_time:
            return None
        if any(calls.caller_changes_results for calls in self._calls.values()):
            return None
        if not self._memo.is_near(start.look, known) or (routine := known.routine) is None:
            return None
        has_more_room = capacity > _MORE_ROOM * known.capacity and self._planner.plans.has_time
        if routine.peak > capacity or has_more_room:
            return None
        return Repeat(routine, capacity, start.device, new_step, self._depart)

    def _depart(self) -> None:
        self._credit -= _SHORTCUTS_PER_DEPARTURE
        logger.info("A step has left the path of its plan, and is planned anew")

    def _take(self, shortcut: Shortcut, start: Start, known: KnownStep, call: Callable[[], Any]) -> Any:
        capacity = self._capacity(start, known)
        self._shortcuts.add(shortcut)
        with torch.autograd.graph.saved_tensors_hooks(shortcut.pack, Saved.unpack):
            shortcut.begin()
            try:
                returned = call()
            finally:
                step = shortcut.end()
        if step is None:
            self._credit = min(self._credit + 1, 2 * _SHORTCUTS_PER_DEPARTURE)
            self._memo.note_use(start.look)
            self._latest = known
            self._planner.improve(start, known)
        else:
            self._latest = self._planner.plan_once(start, step, returned, known, capacity)
        return returned

    def _take_over_shortcuts(self, start: Start) -> None:
        """Their steps must now share the budget with this one."""
        if start.budget is None:
            return
        for shortcut in [x for x in self._shortcuts if not x.is_finished]:
            shortcut.hand_over()
            footprint = start.footprint
            if (
                isinstance(shortcut, Watch)
                and footprint.total + footprint.trained + shortcut.peak > start.budget
            ):
                warn(
                    "A second forward pass began before the backward pass of one that ran unplanned, and "
                    "that backward pass may go over the budget. Wrap a function that runs both."
                )

    def _record(self, start: Start, call: Callable[[], Any], *, is_rehearsal: bool) -> Any:
        self._measure_storage(start.device)  # there is room for that only before the step
        look, guide = self._memo.nearest(start.look) or (None, None)
        step = self._new_step(start, guide, look)
        seeds = Seeds(start.device, everything=True) if is_rehearsal or guide is None else None
        step.tape.undo_limit = math.inf if is_rehearsal else _LARGEST_UNDO * (guide is None)
        failure: RematError
        try:
            with torch.autograd.graph.saved_tensors_hooks(step.pack, Saved.unpack):
                step.begin()
                try:
                    returned = call()
                finally:
                    step.end()
                    if is_rehearsal and seeds is not None:
                        step.tape.take_back()
                        seeds.restore()
            self._roots = [weakref.ref(root) for root in start.members.roots]
            if step.packed or any(getattr(x, "requires_grad", False) for x in leaves_of(returned)):
                self._latest = self._planner.plan(start, step, returned, guide)
                if self._latest is guide:
                    self._planner.improve(start, guide)
            return returned
        except NoPlanError as error:
            # The error itself would keep this step's tensors alive.
            returned, failure = None, NoPlanError(f"{error} {advice_on_start(start, self._settings)}")
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            failure = TraceError(
                "The model differentiates with torch.func, which does not allow the hooks that a plan needs. "
                "Use torch.autograd.grad with create_graph=True."
            )
        is_undone = seeds is not None and step.tape.take_back()
        if seeds is not None:
            seeds.restore()
        raise TapeFailure(
            failure, is_undone=is_undone, forward_peak=step.forward_peak() + start.footprint.total
        )

    def _new_step(
        self, start: Start, guide: KnownStep | None, look: Look | None = None, *, capacity: int | None = None
    ) -> Step:
        """`look` is the guide's. `capacity` is given where a shortcut has begun the step."""
        table = None if self._settings.costs == "estimate" else cost_table(start.device)
        calls = self._calls.get(table) or self._calls.setdefault(table, Calls(table))
        ledger = Ledger(start.device, Pager(self._settings.page_directory, self._channels))
        ledger.inputs, ledger.is_shared = start.footprint.inputs, start.budget is not None
        for peer in self._peers():
            ledger.peers.add(peer)
            peer.peers.add(ledger)
        self._ledgers.add(ledger)
        is_unfamiliar = look != start.look
        keeps_spares = self._limits.always_fits or (start.budget is not None and is_unfamiliar)
        tape = Tape(
            ledger,
            start.footprint,
            {} if guide is None else guide.directions.guide,
            keeps_spares=keeps_spares,
        )
        step = Step(tape, calls, start.members, start.sequence, start.top)
        recorder = step.recorder
        recorder.expected_bytes = start.initial_bytes + (0 if guide is None else guide.found_bytes)
        if start.budget is not None:
            recorder.limit, recorder.may_page = start.budget, True
        elif capacity is not None:
            recorder.limit, recorder.may_page = recorder.expected_bytes + capacity, True
        else:
            growth = 1.0 if look is None else start.look.elements / look.elements
            recorder.limit = recorder.expected_bytes + self._limits.forward_capacity(guide, growth)
        if recorder.may_page and is_unfamiliar:
            recorder.margin = _MARGIN * max(0, recorder.room)
        return step
