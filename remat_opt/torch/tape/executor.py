"""Running one call of the model: by a known step's program where one suits, and otherwise recorded whole."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError, RematError, TraceError
from remat_opt.frontends.planner import LEAST, Planner
from remat_opt.torch.costs import cost_table
from remat_opt.torch.generators import Seeds
from remat_opt.torch.messages import logger, warn
from remat_opt.torch.planning.floor import explain_floor, remedies_for
from remat_opt.torch.planning.limits import Limits
from remat_opt.torch.planning.memo import Look
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import Beside
from remat_opt.torch.runtime.paging import Pager
from remat_opt.torch.runtime.table import AMPLE, Table
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter
from remat_opt.torch.state import StatePaging
from remat_opt.torch.tape.blocks import with_compiled_blocks
from remat_opt.torch.tape.catalog import Catalog
from remat_opt.torch.tape.checkpointing import Checkpoints, in_place_of_checkpoints
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.outside import Outside
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tape.step import Step
from remat_opt.torch.tape.step_planner import StepPlanner
from remat_opt.torch.tensors import leaves_of

Model: TypeAlias = torch.nn.Module | None  # None for a function

AGAIN: Any = object()  # in place of the results of a step that has been taken back

_MARGIN = 0.03  # of the room, while it is not known what else the step will read
_LARGEST_UNDO = 2**20  # a larger buffer is not copied just in case that the step has no plan
_STEPS_PER_DEPARTURE = 10  # with fewer, following a program costs more than it saves
_USES_FOR_OWN_PLAN = 4  # of the plan of a larger step
_MORE_ROOM = 1.1  # as "auto" may find


class TapeFailure(Exception):
    """The tape cannot run this call. If `is_undone`, buffers and generators are as before it."""

    def __init__(self, error: RematError, step: Step, *, is_undone: bool) -> None:
        self.error, self.is_undone, self.start = error, is_undone, step.start
        self.forward_peak = step.forward_peak
        self.kernels = [entry.kernels for entry in step.scribe.recording.entries]
        lines = step.scribe.recording.lines
        self.has_script = step.start.members.has_script or any(
            type(x.func) is torch.ScriptFunction for x in lines
        )
        self.was_split = any(rows for _, rows in step.scribe.recording.choices.chunks.values())


class TapeExecutor:
    def __init__(self, planner: Planner, settings: Settings, *, runs_all: bool) -> None:
        """Unless it `runs_all` steps, a trace does, and that cannot page the weights."""
        self._settings, self._channels, self._measure_storage = settings, planner.channels, planner.measured
        self.splitter = Splitter(settings, wants_least=planner.budget == LEAST)
        self.limits, notices = Limits(planner, self.splitter), planner.saved is None
        counts = notices and self.limits.is_absolute
        self.outside = Outside(settings, counts=counts, notices=notices, is_taped=runs_all)
        self.outside.budget_on, self.paging = self.limits.absolute, self.outside.paging
        self._planner = StepPlanner(planner, settings, self.splitter, self.limits, self.paging)
        self._memo = self._planner.memo
        self._catalog = cache(Catalog)  # one for each table of costs and device
        self.latest: Program | None = None
        self._credit: float = _STEPS_PER_DEPARTURE
        self._abandoned = 0  # the highest peak of a forward pass that was taken back
        self._departed: Look | None = None  # the next step that looks like it is recorded whole
        self._unfit: tuple[Look, Beside] | None = None  # what was expected beside a step, and had no room

    @property
    def plan(self) -> Result | None:
        return None if self.latest is None else self.latest.plan

    @property
    def graph(self) -> Graph | None:
        return None if self.latest is None else self.latest.lowered.graph

    @property
    def parts(self) -> dict[str, int]:
        return {} if self.latest is None else self.latest.parts

    def run(
        self,
        model: Model,
        forward: Any,
        args: Any,
        kwargs: Any,
        *,
        is_rehearsal: bool = False,
        is_last_resort: bool = True,
    ) -> Any:
        """A rehearsal restores buffers, arguments, attributes and generators.

        Unless this `is_last_resort`, a step that can be taken back fails rather than begin to page its state.
        """
        self._abandoned, returned, self._planner.state.waits = 0, AGAIN, not is_last_resort
        try:
            while returned is AGAIN:
                returned = self._run(model, forward, args, kwargs, is_rehearsal)
        finally:
            self._planner.state.waits = False
        budget = self.plan.budget if self.plan and self.limits.is_absolute and not is_rehearsal else None
        if budget and self._abandoned > budget:
            warn(
                f"The first forward pass went {format_bytes(self._abandoned - budget)} over the budget, "
                "before it was split finely enough. Give wrap an example, to plan before it."
            )
        return returned

    def could_page(self, failure: TapeFailure) -> bool:
        """Whether the step can run again, and paging its state might give it the plan that it lacked."""
        return failure.is_undone and self._planner.state.could_fit(failure.start.budget)

    def error_for(self, failure: TapeFailure) -> RematError:
        """With the floor explained, which takes seconds and so waits until nothing else can be tried."""
        sought = self._planner.sought
        if sought is None or not isinstance(failure.error, NoPlanError):
            return failure.error
        start = failure.start
        kept, parts = start.footprint.gradients, start.footprint.parts()
        remedies = remedies_for(sought[0], kept, start.parameters, self._settings, self.splitter)
        remedies += self._planner.state.remedies(start, sought[0])
        return NoPlanError(explain_floor(*sought, parts, remedies, self.splitter.is_wide))

    def _run(self, model: Model, forward: Any, args: Any, kwargs: Any, is_rehearsal: bool) -> Any:
        step = self.begin(model, forward, leaves_of((args, kwargs)), is_rehearsal=is_rehearsal)
        forward = self.as_compiled(forward)
        if not isinstance(step, Start):
            step.note_attributes((*args, *kwargs.values()))
        if isinstance(step, Start):
            with in_place_of_checkpoints(checkpoints := Checkpoints(step.members.buffers, step.device)):
                returned = forward(*args, **kwargs)
            checkpoints.repeat_writes()
            return returned
        return self.finish(
            step, partial(step.inside, partial(forward, *args, **kwargs)), is_rehearsal=is_rehearsal
        )

    def as_compiled(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        return partial(with_compiled_blocks, forward) if self.splitter.settings.compile else forward

    def start(
        self, model: Model, forward: Any, leaves: Sequence[Any], *, is_trained: bool = True
    ) -> tuple[Start, list[Follower]]:
        """With the live steps that share its budget."""
        outside, pool = self.outside, self.paging.before_start()
        outside.take_over_results()
        start = outside.starts.of(model, forward, leaves)
        footprint, peers = start.footprint, outside.followers() if self.limits.is_absolute else []
        held = footprint.resident + footprint.gradients + footprint.beside()
        held += sum(x.table.live for x in peers) + (0 if pool is None else pool.used - self.paging.window)
        start.budget, start.beside = self.limits.absolute(start.device, held), outside.expected(start)
        is_settled = start.budget is None or self.paging.pool is not None
        if not is_settled and footprint.page_if_over(
            start.budget or 0, is_trained=is_trained and model is not None
        ):
            return self.start(model, forward, leaves, is_trained=is_trained)
        return start, peers

    def catalog(self, device: torch.device) -> Catalog:
        return self._catalog(None if self._settings.costs == "estimate" else cost_table(device), device)

    def begin(
        self,
        model: Model,
        forward: Any,
        leaves: Sequence[Any],
        *,
        is_rehearsal: bool = False,
        is_open: bool = False,
    ) -> Step | Start:
        """Only its start, if there is nothing to do but call the model."""
        start, peers = self.start(model, forward, leaves)
        start.is_open = is_open
        if is_open:
            start.look = start.look._replace(pattern=(start.look.pattern, is_open))
            start.beside = self.outside.expected(start)
        room = (
            math.inf if start.budget is None else start.budget - start.footprint.total - start.beside.before
        )
        may_follow = not is_rehearsal and self._credit >= 0 and start.look != self._departed
        program, is_watched = self._program_for(start, peers) if may_follow else (None, False)
        catcher = self.splitter.for_step(
            start.parameters, room, None if program is None else program.lowered.recording.choices
        )
        if is_watched and self.limits.always_fits and catcher is None:
            self.latest = program
            return start
        if program is not None:
            step = self._new_step(start, peers, program, start.look, follows=True)
            step.follower.peak = program.eager_peak if is_watched else program.peak
            spare = int(self._capacity(start, program, peers) - step.follower.peak)
            if self.paging.pool is not None:
                crowding = start.beside.excess_over(program.lowered.beside)
                self.paging.begin_step(spare - crowding + program.lowered.recording.staying, is_trained=True)
                spare = crowding
            step.follower.allowed = Beside(*(x + spare for x in program.lowered.beside))
            step.begin(catcher, is_watched=is_watched)
            return step
        self._measure_storage(start.device)  # there is room for that only before the step
        self.paging.begin_step(room, is_trained=True)
        look, guide = self._memo.nearest(start.look) or (None, None)
        step = self._new_step(start, peers, guide, look, follows=False)
        for peer in peers:
            peer.catch_up()
        if is_rehearsal or (guide is None and not start.members.has_lazy):
            step.seeds, step.is_rehearsal = Seeds(start.device, everything=True), is_rehearsal
            step.tape.undo_limit = math.inf if is_rehearsal else _LARGEST_UNDO
        if catcher is not None:
            catcher.policy.is_final = is_open or step.seeds is None
        step.begin(catcher, is_watched=False)
        return step

    def _program_for(self, start: Start, peers: list[Follower]) -> tuple[Program | None, bool]:
        """One to follow, and whether there is so much room that the step is only watched."""
        for program in self._memo.at_least_as_large(start.look):
            crowding = start.beside.excess_over(program.lowered.beside)
            capacity = self._capacity(start, program, peers) - crowding
            is_ample = self.limits.always_fits or AMPLE * program.eager_peak <= capacity
            if program.fits_as_it_is and is_ample and not start.is_open:
                return program, True
            if self._suits(start, program, capacity):
                return program, False
            is_same = self._memo.has_dimensions(start.look, program) and program.can_be_followed
            is_short = program.peak > capacity and not peers
            if is_same and is_short and (start.look, start.beside) != self._unfit:
                refitted = self._planner.refit(start, program)
                self._unfit = None if refitted else (start.look, start.beside)
                return refitted, False
        return None, False

    def finish(
        self, step: Step, rest: Callable[[], Any], *, is_rehearsal: bool = False, may_retry: bool = True
    ) -> Any:
        """Run the `rest` of its forward pass, which gives its results, and prepare the backward pass.

        Returns those, or `AGAIN` where the planner has decided to split more of a step that `may_retry`.
        """
        failure: RematError
        try:
            has_failed = True
            try:
                returned, has_failed = rest(), False
            finally:
                step.end(has_failed=has_failed)
                if is_rehearsal:
                    step.take_back()
            if not step.is_whole:
                self._confirm(step, returned)
            elif not self._plan(step, returned, is_rehearsal, may_retry):
                self._abandoned = max(self._abandoned, step.forward_peak)
                step.take_back()
                return AGAIN
            self._note(step, returned)
            return returned
        except NoPlanError as error:
            # The error itself would keep this step's tensors alive.
            returned, failure = None, NoPlanError(str(error))
            self.splitter.reset()
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            failure = TraceError(
                "torch.func differentiates in this call or round it, and does not allow the hooks that a "
                "plan needs. Use torch.autograd.grad with create_graph=True, or the plain model."
            )
        finally:
            step.catalog.settle()
        raise TapeFailure(failure, step, is_undone=may_retry and step.take_back())

    def abandon(self, step: Step) -> None:
        """End an open step whose results are unknown. A backward pass may still come, and finds no plan."""
        step.end(has_failed=False)
        if not step.follower.is_finished:
            step.follower.catch_up()
            self._planner.improvise(step, ())
            self._note(step, ())
        step.catalog.settle()

    def _note(self, step: Step, returned: Any) -> None:
        start = step.start
        self.outside.note_step(start, step.follower, returned)
        if start.budget is not None or self.latest is not None:
            budget = start.budget or start.footprint.total + (self.latest.capacity if self.latest else 0)
            self.outside.note_call(step.catalog, budget)

    def _capacity(self, start: Start, program: Program, peers: list[Follower]) -> float:
        """What is left for a step like this program's, with every other live step at its peak."""
        if start.budget is None:
            return program.capacity
        budget = min(start.budget, self.limits.ceiling)
        return budget - start.initial_bytes - program.found_bytes - sum(x.peak for x in peers)

    def _suits(self, start: Start, program: Program, capacity: float) -> bool:
        """Not where a plan of its own would be better, and there is time to make one."""
        is_habit = self._memo.uses_of_others(start.look) >= _USES_FOR_OWN_PLAN
        left, expected = program.lowered.beside, start.beside
        freed = max(0, left.before - expected.before, left.during - expected.during)
        is_wasteful = is_habit or capacity + freed > _MORE_ROOM * program.capacity
        needs_no_solver = freed > 0 and not program.fits_as_it_is and program.eager_peak - freed <= capacity
        if not program.can_be_followed or (is_wasteful and (needs_no_solver or self._planner.plans.has_time)):
            return False
        return program.peak <= capacity and self._memo.is_near(start.look, program)

    def _confirm(self, step: Step, returned: Any) -> None:
        start, program = step.start, step.guide
        assert program is not None
        self.latest = program
        if step.has_departed:
            logger.info("A step has left the path of its plan, and evicts as it goes")
            self._credit, self._departed = self._credit - _STEPS_PER_DEPARTURE, start.look
            self._planner.improvise(step, returned)
            return
        step.follower.trust(program)
        self._credit = min(self._credit + 1, 2 * _STEPS_PER_DEPARTURE)
        self._memo.note_use(start.look)
        self._planner.improve(start, program)

    def _plan(self, step: Step, returned: Any, is_rehearsal: bool, may_retry: bool) -> bool:
        self._departed = None if step.start.look == self._departed else self._departed
        if step.follower.saved or any(getattr(x, "requires_grad", False) for x in leaves_of(returned)):
            may_retry = may_retry and step.can_be_taken_back
            if (
                program := self._planner.plan(step, returned, is_rehearsal=is_rehearsal, may_retry=may_retry)
            ) is None:
                return False
            self.latest = program
            if program is step.guide:
                self._credit += self._credit < 0
                self._planner.improve(step.start, program)
        return True

    def _new_step(
        self, start: Start, peers: list[Follower], guide: Program | None, look: Look | None, *, follows: bool
    ) -> Step:
        """`look` is the guide's."""
        table = Table(start.device, Pager(self._settings.page_directory, self._channels))
        table.inputs, table.may_page = start.footprint.inputs, follows or start.budget is not None
        table.on_shortage = partial(self._plan_with_less, start.footprint.total)
        table.beside = partial(_beside, weakref.ref(start.footprint))
        table.slack = self.outside.unseen(start)
        table.reclaimable = 0 if guide is None else guide.lowered.recording.staying
        if self.paging.is_allowed and start.budget is not None:
            table.on_claim = partial(_give_way, self.paging, weakref.ref(start.footprint), start.budget)
        table.on_change = self._record_every_step
        step = Step(start, table, self.catalog(start.device), guide, follows=follows)
        for peer in peers:
            table.peers.add(peer.table)
            peer.table.peers.add(table)
            peer.peers.add(step.follower)
            step.follower.peers.add(peer)
        scribe, is_unfamiliar = step.scribe, look != start.look
        scribe.keeps_spares = self.limits.always_fits or (start.budget is not None and is_unfamiliar)
        scribe.expected_bytes = start.initial_bytes + (0 if guide is None else guide.found_bytes)
        if start.budget is not None:
            scribe.limit, scribe.is_limit_firm = min(start.budget, self.limits.ceiling), True
            scribe.margin = _MARGIN * max(0, scribe.limit - scribe.expected_bytes) * is_unfamiliar
        else:
            growth = 1.0 if look is None else start.look.elements / look.elements
            scribe.limit = scribe.expected_bytes + self.limits.forward_capacity(guide, growth)
        return step

    def _record_every_step(self) -> None:
        """A result that the caller changes must then be rebuilt, which takes every call before it."""
        self._credit = -math.inf

    def _plan_with_less(self, resident: int, capacity: float) -> None:
        logger.info("The device ran out of memory inside a step, so later ones are planned with less")
        self.limits.ceiling = min(self.limits.ceiling, resident + capacity)
        self._memo.clear()


def _give_way(paging: StatePaging, reference: Callable[[], Any], budget: int, claimed: float) -> None:
    if paging.pool is not None and (footprint := reference()) is not None:
        paging.give_way(budget - footprint.total - claimed)


def _beside(reference: Callable[[], Any]) -> int:
    """A table lives until the garbage collector comes, and a footprint would keep the weights with it."""
    return 0 if (footprint := reference()) is None else footprint.beside()
