"""Running one call of the model: by a known step's program where one suits, and otherwise recorded whole."""

import math
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from remat_opt._support.garbage import pausing_collection
from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.engine.verdict import TRY_REORDERING
from remat_opt.errors import NoPlanError, RematError, TraceError
from remat_opt.frontends.planner import LEAST, Planner, without_flags
from remat_opt.torch.costs import cost_table
from remat_opt.torch.generators import Seeds
from remat_opt.torch.planning.floor import advice_on_start, explain_floor
from remat_opt.torch.planning.memo import Look
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.solving import logger, warn
from remat_opt.torch.runtime.paging import Pager
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter
from remat_opt.torch.tape.catalog import Catalog
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.start import Start, Starts
from remat_opt.torch.tape.step import Step
from remat_opt.torch.tape.step_planner import StepPlanner
from remat_opt.torch.tensors import leaves_of

Model: TypeAlias = torch.nn.Module | None  # None for a function

_MARGIN = 0.03  # of the room, while it is not known what else the step will read
_LARGEST_UNDO = 2**20  # a larger buffer is not copied just in case that the step has no plan
_STEPS_PER_DEPARTURE = 10  # with fewer, following a program costs more than it saves
_USES_FOR_OWN_PLAN = 4  # of the plan of a larger step
_MORE_ROOM = 1.1  # as "auto" may find


class TapeFailure(Exception):
    """The tape cannot run this call. If `is_undone`, buffers and generators are as before it."""

    def __init__(self, error: RematError, *, is_undone: bool, forward_peak: int, kernels: list[str]) -> None:
        self.error, self.is_undone, self.forward_peak = error, is_undone, forward_peak
        self.kernels = kernels  # of each operation that ran
        self.was_split = False
        self.graph: Graph | None = None  # that no plan fits


class TapeExecutor:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._settings, self._starts = settings, Starts(settings, notices_gradients=planner.saved is None)
        self._channels, self._measure_storage = planner.channels, planner.measured
        self._splitter = Splitter(settings.split, wants_least=planner.budget == LEAST)
        self._planner = StepPlanner(planner, settings, self._splitter)
        self._limits, self._memo = self._planner.limits, self._planner.memo
        self._catalog = cache(Catalog)  # one for each table of costs and device
        self._latest: Program | None = None
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._credit: float = _STEPS_PER_DEPARTURE
        self._departed: Look | None = None  # the next step that looks like it is recorded whole

    @property
    def plan(self) -> Result | None:
        return None if self._latest is None else self._latest.plan

    @property
    def graph(self) -> Graph | None:
        return None if self._latest is None else self._latest.lowered.graph

    def run(self, model: Model, forward: Any, args: Any, kwargs: Any, *, is_rehearsal: bool = False) -> Any:
        """A rehearsal restores buffers, arguments and generators."""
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

    def _run(self, model: Model, forward: Any, args: Any, kwargs: Any, is_rehearsal: bool) -> Any:
        leaves = leaves_of((args, kwargs))
        start = self._starts.of(model, forward, leaves)
        start.top, footprint = id(sys._getframe()), start.footprint
        peers = [x for x in self._followers if not x.is_finished] if self._limits.is_absolute else []
        held = footprint.resident + footprint.gradients + sum(x.table.live for x in peers)
        start.budget = self._limits.absolute(start.device, held)
        call = partial(forward, *args, **kwargs)
        room = None if start.budget is None else start.budget - footprint.total
        catcher = self._splitter.for_step(start.parameters, leaves, room)
        if catcher is not None:
            call = partial(catcher.call, call)
            start.look = start.look._replace(pattern=(start.look.pattern, self._splitter.key))
        may_follow = not is_rehearsal and self._credit >= 0 and start.look != self._departed
        step, is_watched = None, False
        for program in self._memo.at_least_as_large(start.look) if may_follow else ():
            if program.fits_as_it_is and self._limits.always_fits:
                self._latest = program
                return call()
            capacity = self._capacity(start, program, peers)
            is_watched = program.fits_as_it_is and program.eager_peak <= capacity
            if is_watched or self._suits(start, program, capacity):
                step = self._new_step(start, peers, program, start.look, follows=True)
                break
        if step is None:
            self._measure_storage(start.device)  # there is room for that only before the step
            look, guide = self._memo.nearest(start.look) or (None, None)
            step, is_watched = self._new_step(start, peers, guide, look, follows=False), False
            for peer in peers:
                peer.catch_up()
        if catcher is not None:
            step.before_custom = catcher.settle
        try:
            if step.is_whole:
                return self._record(start, step, call, is_rehearsal)
            return self._follow(start, step, call, is_watched)
        finally:
            step.catalog.settle()

    def _capacity(self, start: Start, program: Program, peers: list[Follower]) -> float:
        """What is left for a step like this program's, with every other live step at its peak."""
        if start.budget is None:
            return program.capacity
        budget = min(start.budget, self._limits.ceiling)
        return budget - start.initial_bytes - program.found_bytes - sum(x.peak for x in peers)

    def _suits(self, start: Start, program: Program, capacity: float) -> bool:
        """Not where a plan of its own would be better, and there is time to make one."""
        is_habit = self._memo.uses_of_others(start.look) >= _USES_FOR_OWN_PLAN
        is_wasteful = is_habit or capacity > _MORE_ROOM * program.capacity
        if not program.can_be_followed or (is_wasteful and self._planner.plans.has_time):
            return False
        return program.peak <= capacity and self._memo.is_near(start.look, program)

    def _follow(self, start: Start, step: Step, call: Callable[[], Any], is_watched: bool) -> Any:
        program = self._latest = step.guide
        assert program is not None
        step.follower.peak = program.eager_peak if is_watched else program.peak
        with pausing_collection():  # it would promote each note, and so set off full collections
            returned = step.run(call, is_watched=is_watched)
        if step.has_departed:
            logger.info("A step has left the path of its plan, and evicts as it goes")
            self._credit, self._departed = self._credit - _STEPS_PER_DEPARTURE, start.look
            self._planner.improvise(start, step, returned)
            return returned
        step.follower.trust(program)
        self._credit = min(self._credit + 1, 2 * _STEPS_PER_DEPARTURE)
        self._memo.note_use(start.look)
        self._planner.improve(start, program)
        return returned

    def _record(self, start: Start, step: Step, call: Callable[[], Any], is_rehearsal: bool) -> Any:
        is_first = step.guide is None
        seeds = Seeds(start.device, everything=True) if is_rehearsal or is_first else None
        step.tape.undo_limit = math.inf if is_rehearsal else _LARGEST_UNDO * is_first
        failure: RematError
        try:
            try:
                returned = step.run(call)
            finally:
                if is_rehearsal and seeds is not None:
                    step.tape.take_back()
                    seeds.restore()
            self._departed = None if start.look == self._departed else self._departed
            if step.follower.saved or any(getattr(x, "requires_grad", False) for x in leaves_of(returned)):
                self._latest = self._planner.plan(start, step, returned, is_rehearsal=is_rehearsal)
                if self._latest is step.guide:
                    self._credit += self._credit < 0
                    self._planner.improve(start, self._latest)
            return returned
        except NoPlanError as error:
            # The error itself would keep this step's tensors alive.
            advice = advice_on_start(start.footprint.gradients, start.parameters, self._settings)
            returned, failure = None, NoPlanError(f"{error} {advice}")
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
        kernels = [entry.kernels for entry in step.scribe.recording.entries]
        raise TapeFailure(
            failure,
            is_undone=is_undone,
            forward_peak=step.scribe.peak + start.footprint.total,
            kernels=kernels,
        )

    def _new_step(
        self, start: Start, peers: list[Follower], guide: Program | None, look: Look | None, *, follows: bool
    ) -> Step:
        """`look` is the guide's."""
        costs = None if self._settings.costs == "estimate" else cost_table(start.device)
        catalog = self._catalog(costs, start.device)
        table = Table(start.device, Pager(self._settings.page_directory, self._channels))
        table.inputs, table.may_page = start.footprint.inputs, follows or start.budget is not None
        table.on_shortage = partial(self._plan_with_less, start.footprint.total)
        table.on_change = self._record_every_step
        step = Step(start, table, catalog, guide, follows=follows)
        for peer in peers:
            table.peers.add(peer.table)
            peer.table.peers.add(table)
            peer.peers.add(step.follower)
            step.follower.peers.add(peer)
        self._followers.add(step.follower)
        scribe, is_unfamiliar = step.scribe, look != start.look
        scribe.keeps_spares = self._limits.always_fits or (start.budget is not None and is_unfamiliar)
        scribe.expected_bytes = start.initial_bytes + (0 if guide is None else guide.found_bytes)
        if start.budget is not None:
            scribe.limit = min(start.budget, self._limits.ceiling)
            scribe.margin = _MARGIN * max(0, scribe.limit - scribe.expected_bytes) * is_unfamiliar
        else:
            growth = 1.0 if look is None else start.look.elements / look.elements
            scribe.limit = scribe.expected_bytes + self._limits.forward_capacity(guide, growth)
        return step

    def _record_every_step(self) -> None:
        """A result that the caller changes must then be rebuilt, which takes every call before it."""
        self._credit = -math.inf

    def _plan_with_less(self, resident: int, capacity: float) -> None:
        logger.info("The device ran out of memory inside a step, so later ones are planned with less")
        self._limits.ceiling = min(self._limits.ceiling, resident + capacity)
        self._memo.clear()
