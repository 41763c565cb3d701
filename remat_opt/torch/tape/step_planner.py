"""From a recorded forward pass to the program that its backward pass follows."""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.errors import NoPlanError
from remat_opt.frontends.planner import LEAST, Planner
from remat_opt.torch.planning.directions import Directions, directions_for
from remat_opt.torch.planning.library import PlanLibrary
from remat_opt.torch.planning.limits import Limits
from remat_opt.torch.planning.lowering import GRADIENTS_STAY, Lowered, lower
from remat_opt.torch.planning.memo import Memo
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import Backward
from remat_opt.torch.planning.solving import warn
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.backward import Storing
from remat_opt.torch.tape.pricing import observer_for
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tape.step import Step


class StepPlanner:
    def __init__(self, planner: Planner, settings: Settings, splitter: Splitter) -> None:
        if planner.channels and planner.pages:
            planner = replace(planner, options={**planner.options, "constraints": (GRADIENTS_STAY,)})
        self._planner, self._settings = planner, settings
        self.limits, self.plans, self.memo = Limits(planner, splitter), PlanLibrary(planner), Memo()
        self.latest_graph: Graph | None = None  # that a plan was sought for

    def plan(self, start: Start, step: Step, returned: Any, *, is_rehearsal: bool) -> Program:
        """For a step that was recorded whole."""
        graph, recording = step.autograd_graph(returned, loss_only=self._settings.loss_only), step.finish()
        key = step.key(recording, graph), start.budget
        program = self.memo.by_tape(key)
        if program is None or _has_been_seen(program.lowered.backward, step):
            pages, backward = self._planner.pages, self._predict(start, step, graph)
            pages_gradients = pages and not self._planner.channels
            lowered = lower(recording, backward, start.name, pages=pages, pages_gradients=pages_gradients)
            program = self._plan_anew(start, step, lowered, step.guide)
        if start.budget is None and step.scribe.peak > program.capacity:
            budget = self.limits.relative(program.lowered, step.scribe.peak)
            if isinstance(budget, int) and budget != program.plan.budget:
                program = self._plan_anew(start, step, program.lowered, program)
        self.memo.add(start.look, key, program)
        step.follower.peak = program.peak
        _hand_over(start, step, graph, program.directions, program.capacity, rebuilds=not is_rehearsal)
        return program

    def improvise(self, start: Start, step: Step, returned: Any) -> None:
        """A step that has left its program evicts and rebuilds as it goes, with no plan."""
        graph = step.autograd_graph(returned, loss_only=self._settings.loss_only)
        step.scribe.set_capacity()
        directions = directions_for(self._predict(start, step, graph), step.table.sizes, {})
        step.follower.peak = int(step.table.capacity)
        _hand_over(start, step, graph, directions, step.table.capacity, rebuilds=False)

    def improve(self, start: Start, program: Program) -> None:
        """For the steps to come; the present one has its plan."""
        better = self.plans.improve(program.lowered.graph, program.plan, start.device)
        if better is not None:
            self.memo.replace(program, replace(program, plan=better))

    def _predict(self, start: Start, step: Step, graph: AutogradGraph) -> Backward:
        capacity = -math.inf if start.budget is None else start.budget - start.footprint.total
        # A relative budget grows by the gradients that are kept, so they do not change its plan.
        adds = start.budget is not None and self._planner.saved is None
        storing = Storing(start.footprint.is_sharded, adds, self._settings.optimizer_in_backward)
        backward = step.predict(graph, capacity, storing)
        step.catalog.is_exact = False
        step.catalog.settle()
        return backward

    def _plan_anew(self, start: Start, step: Step, lowered: Lowered, guide: Program | None) -> Program:
        graph, found = lowered.graph, lowered.recording.resident - start.initial_bytes
        self.latest_graph, followed = graph, None if guide is None else guide.plan
        budget = self.limits.relative(lowered, step.scribe.peak) if start.budget is None else start.budget

        def within(budget: Any, *, persists: bool = True) -> Program:
            return Program(lowered, self.plans.choose(graph, budget, start.device, followed, persists), found)

        if isinstance(budget, int) and budget > self.limits.ceiling:
            with suppress(NoPlanError):
                return within(int(self.limits.ceiling))
            self.limits.ceiling = math.inf  # the shortage may have had another cause, which has passed
        if start.budget is not None or not isinstance(budget, int):
            return within(budget)
        # A share is only a guess at what the user has room for, so once met it must not end the training.
        if budget < self.limits.most(graph):  # a small step is mostly gradients, which no plan shrinks
            with suppress(NoPlanError):
                return within(budget, persists=False)
        with suppress(NoPlanError) if step.guide else nullcontext():
            return within(self.limits.most(graph))
        program = within(LEAST)
        peak = format_bytes(program.plan.peak_ram or 0)
        warn(f"A step of {start.name} cannot meet its share, and takes {peak}. Raise the budget.")
        return program


def _has_been_seen(backward: Backward, step: Step) -> bool:
    """Whether a node that `backward` could only guess at has since been seen running."""
    signatures = (point.unknown.signature for point in backward.points if point.unknown is not None)
    return any(x.nearest(step.catalog.family(x)) for x in signatures)


def _hand_over(
    start: Start, step: Step, graph: AutogradGraph, directions: Directions, capacity: float, *, rebuilds: bool
) -> None:
    if (excess := step.scribe.peak - capacity) > 0 and not step.table.ceiling < math.inf:
        amount = format_bytes(excess)
        warn(f"The forward pass of {start.name} went {amount} over its budget. Raise the budget.")
    if step.scribe.recording.has_other_hooks:
        warn(
            f"{start.name} uses checkpointing or saved-tensor hooks of its own, and the budget does not "
            "cover what they hold. Switch them off."
        )
    step.tape.undo.clear()
    step.table.capacity = capacity
    step.follower.direct(directions)
    step.follower.watch_unknown(graph.ranked(), observer_for(step.catalog))
    if rebuilds:
        step.follower.rebuild_kept()
    else:
        step.table.make_room(directions.first_need)
