"""From a recorded forward pass to the program that its backward pass follows."""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from remat_opt._support.heap import FRAGMENTATION, return_freed_memory, trim
from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError
from remat_opt.frontends.planner import LEAST, Planner
from remat_opt.torch.devices import counts_real_ram
from remat_opt.torch.messages import warn
from remat_opt.torch.planning.directions import Directions, directions_for
from remat_opt.torch.planning.library import PlanLibrary
from remat_opt.torch.planning.limits import Limits
from remat_opt.torch.planning.lowering import GRADIENTS_STAY, Lowered, lower
from remat_opt.torch.planning.memo import Memo
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import JOINED, Backward, Beside, Recording
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter
from remat_opt.torch.state import PAGED_STATE, StatePaging
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.backward import Storing
from remat_opt.torch.tape.pricing import observer_for
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tape.state_planner import StatePlanner
from remat_opt.torch.tape.step import MANY_NODES, Step

_RECORD_BYTES = 3000  # of autograd's own and ours, for each of its nodes
_FEW_GRADIENTS = 0.05  # of the room; a plan may then count them twice


class StepPlanner:
    def __init__(
        self, planner: Planner, settings: Settings, splitter: Splitter, limits: Limits, paging: StatePaging
    ) -> None:
        if planner.channels and planner.pages:
            planner = replace(planner, options={**planner.options, "constraints": (GRADIENTS_STAY,)})
        self._planner, self._settings = planner, settings
        self.limits, self.plans, self.memo = limits, PlanLibrary(planner), Memo()
        self._splitter, saved = splitter, planner.saved
        self._kinds = {"pages": planner.pages, "pages_gradients": planner.pages and not planner.channels}
        self._may_join = saved is None or any(JOINED in str(node) for _, node in saved.schedule or ())
        self._paging, self.state = paging, StatePlanner(paging, settings, self._kinds)
        self._is_outdated = False  # the latest plan is, since later steps will be split more, or paged
        self.sought: tuple[Graph, int | str] | None = None  # the graph that had no plan, and its budget

    def plan(self, step: Step, returned: Any, *, is_rehearsal: bool, may_retry: bool) -> Program | None:
        """For a step that was recorded whole. None if it `may_retry`, and is to run again, split more."""
        start, self.sought, self._is_outdated = step.start, None, False
        self.state.if_paged, was_paging = None, self._paging.pool is not None
        graph, recording = step.autograd_graph(returned, loss_only=self._settings.loss_only), step.finish()
        is_long = len(graph.nodes) > MANY_NODES  # then its key would be as large as its records
        key = object() if is_long else (step.key(recording, graph), start.budget, start.beside)
        program = self.memo.by_tape(key)
        if program is None or _has_been_seen(program.lowered.backward, step):
            if counts_real_ram(start.device, start.budget):
                recording.copies += _RECORD_BYTES * len(graph.nodes)
            backward = self._predict(step, graph)
            if not any(point.unknown for point in backward.points):
                graph.forget()
            if (program := self._plan_beside(step, recording, backward, may_retry)) is None:
                return None
            program, self.sought = self.state.cheapest(start, program, partial(self._within, step)), None
            self._is_outdated |= self._paging.pool is not None and not was_paging
        if start.budget is None and step.scribe.peak > program.capacity:
            budget = self.limits.relative(program.lowered, step.scribe.peak)
            if isinstance(budget, int) and budget != program.plan.budget:
                with suppress(NoPlanError):
                    program = self._plan_anew(step, program.lowered, program)
        if not self._is_outdated:
            self.memo.add(start.look, key, program)
        step.follower.peak, step.table.reclaimable = program.peak, program.lowered.recording.staying
        if self._paging.pool is not None:
            peers = sum(x.peak for x in step.follower.peers)
            self._paging.allow(program.spare - peers)
        elif counts_real_ram(start.device, planned := program.plan.budget):
            return_freed_memory(None if FRAGMENTATION * program.eager_peak <= program.capacity else planned)
        _hand_over(step, graph, program.directions, program.capacity, rebuilds=not is_rehearsal)
        return program

    def refit(self, start: Start, program: Program) -> Program | None:
        """For a step that is known, and has less room than before. It need not be recorded again."""
        old, footprint = program.lowered, start.footprint
        is_alike = start.look.has_gradients == program.adds_gradients
        if start.budget is None or not (is_alike or footprint.gradients < _FEW_GRADIENTS * program.capacity):
            return None
        recording = replace(old.recording, resident=start.initial_bytes + program.found_bytes)
        lowered = lower(recording, old.backward, start.name, start.beside, **self._kinds)
        try:
            plan = self.plans.choose(
                lowered.graph, int(min(start.budget, self.limits.ceiling)), start.device, program.plan, True
            )
        except NoPlanError:
            return None
        new = replace(_program(start, lowered, plan), adds_gradients=program.adds_gradients)
        self.memo.supersede(start.look, program, new)
        return new

    def improvise(self, step: Step, returned: Any) -> None:
        """A step that has left its program evicts and rebuilds as it goes, with no plan."""
        graph = step.autograd_graph(returned, loss_only=self._settings.loss_only)
        step.scribe.set_capacity()
        directions = directions_for(self._predict(step, graph), step.table.sizes, {})
        step.follower.peak = int(min(max(step.table.capacity, 0), sys.maxsize))
        _hand_over(step, graph, directions, step.table.capacity, rebuilds=False)

    def improve(self, start: Start, program: Program) -> None:
        """For the steps to come; the present one has its plan."""
        better = self.plans.improve(program.lowered.graph, program.plan, start.device)
        if better is not None:
            self.memo.replace(program, replace(program, plan=better))

    def _predict(self, step: Step, graph: AutogradGraph) -> Backward:
        start = step.start
        capacity = -math.inf if start.budget is None else start.budget - start.footprint.total
        # A relative budget grows by the gradients that are kept, so they do not change its plan.
        adds = start.budget is not None and self._planner.saved is None
        storing = Storing(
            start.footprint.is_sharded, adds, self._settings.optimizer_in_backward, self._paging.is_allowed
        )
        backward = step.predict(graph, capacity, storing, may_join=self._may_join)
        step.catalog.is_exact = False
        step.catalog.settle()
        return backward if self._paging.pool is None else backward.paged()

    def _plan_beside(
        self, step: Step, recording: Recording, backward: Backward, may_retry: bool
    ) -> Program | None:
        """What the program will hold beside it is a guess. With no room for that, it gives way later."""
        start, kinds = step.start, self._kinds
        lasting = min(start.beside.before, start.beside.during)
        *hopes, least = dict.fromkeys([start.beside, Beside(lasting, lasting, lasting), Beside()])
        for beside in hopes:
            with suppress(NoPlanError):
                return self._plan_anew(
                    step, lower(recording, backward, start.name, beside, **kinds), step.guide
                )
        lowered = lower(recording, backward, start.name, least, **kinds)
        try:
            program = self._plan_anew(step, lowered, step.guide)
        except NoPlanError:
            # A share is only a guess at what the user has room for, so once met it must not end the training.
            is_fatal = start.budget is not None or (step.guide is None and not start.is_open)
            graph, budget = self.sought or (lowered.graph, LEAST)
            splits_later = self._is_outdated = isinstance(budget, int) and self._splitter.decide(
                graph, budget
            )
            if splits_later and may_retry:
                return None
            if not splits_later:
                sought, plan = self.sought, partial(self._within, step)
                if (paged := self.state.last_resort(start, lowered, plan, may_wait=may_retry)) is not None:
                    return paged
                self.sought = sought
            if is_fatal and not splits_later:
                raise
            program = self._within(step, lowered, LEAST, step.guide)
            peak = format_bytes(program.plan.peak_ram or 0)
            remedy = (
                "Later steps will be split, which this one came too late for."
                if splits_later
                else "Raise the budget."
            )
            warn(f"A step of {start.name} cannot meet its budget, and takes {peak}. {remedy}")
        self.sought = None
        return program

    def _plan_anew(self, step: Step, lowered: Lowered, guide: Program | None) -> Program:
        graph, absolute = lowered.graph, step.start.budget
        budget = self.limits.relative(lowered, step.scribe.peak) if absolute is None else absolute
        if isinstance(budget, int) and budget > self.limits.ceiling:
            with suppress(NoPlanError):
                return self._within(step, lowered, int(self.limits.ceiling), guide)
            self.limits.ceiling = math.inf  # the shortage may have had another cause, which has passed
        if absolute is not None or not isinstance(budget, int):
            return self._within(step, lowered, budget, guide)
        if budget < self.limits.most(graph):  # a small step is mostly gradients, which no plan shrinks
            with suppress(NoPlanError):
                return self._within(step, lowered, budget, guide, persists=False)
        return self._within(step, lowered, self.limits.most(graph), guide)

    def _within(
        self, step: Step, lowered: Lowered, budget: int | str, guide: Program | None, *, persists: bool = True
    ) -> Program:
        start, self.sought = step.start, (lowered.graph, budget)
        plan = self.plans.choose(
            lowered.graph, budget, start.device, None if guide is None else guide.plan, persists
        )
        return _program(start, lowered, plan)


def _program(start: Start, lowered: Lowered, plan: Result) -> Program:
    parts, recording = start.footprint.parts(), lowered.recording
    parts[PAGED_STATE] += recording.staying
    return Program(lowered, plan, recording.resident - start.initial_bytes, parts, start.look.has_gradients)


def _has_been_seen(backward: Backward, step: Step) -> bool:
    """Whether a node that `backward` could only guess at has since been seen running."""
    signatures = (point.unknown.signature for point in backward.points if point.unknown is not None)
    return any(x.nearest(step.catalog.family(x)) for x in signatures)


def _hand_over(
    step: Step, graph: AutogradGraph, directions: Directions, capacity: float, *, rebuilds: bool
) -> None:
    start = step.start
    excess = step.scribe.peak - capacity - step.table.reclaimable
    if excess > 0 and not step.table.ceiling < math.inf:
        amount = format_bytes(excess)
        warn(f"The forward pass of {start.name} went {amount} over its budget. Raise the budget.")
    if step.scribe.recording.has_other_hooks:
        warn(
            f"{start.name} runs under saved-tensor hooks that are not the plan's, and the budget does not "
            "cover what they hold. Switch them off."
        )
    step.tape.undo.clear()
    step.table.capacity = capacity
    step.follower.direct(directions)
    if len(step.follower.saved) > MANY_NODES:
        trim()
    step.follower.watch_unknown(graph.ranked(), observer_for(step.catalog, step.scribe.peak))
    if rebuilds:
        step.follower.rebuild_kept()
    else:
        step.table.make_room(directions.first_need)
