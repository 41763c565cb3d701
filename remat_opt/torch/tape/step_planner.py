"""From a recorded forward pass to the plan that its backward pass follows."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from remat_opt._support.units import format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError
from remat_opt.frontends.planner import Planner
from remat_opt.torch.planning import warn
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting import Splitter
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.directions import Directions, directions_for
from remat_opt.torch.tape.limits import Limits
from remat_opt.torch.tape.lowering import GRADIENTS_STAY, Lowered, lower
from remat_opt.torch.tape.memo import KnownStep, Memo
from remat_opt.torch.tape.plan_library import PlanLibrary
from remat_opt.torch.tape.start import Start
from remat_opt.torch.tape.step import Step


class StepPlanner:
    def __init__(self, planner: Planner, settings: Settings, splitter: Splitter) -> None:
        if planner.channels and planner.pages:
            planner = replace(planner, options={**planner.options, "constraints": (GRADIENTS_STAY,)})
        self._planner, self._settings = planner, settings
        self.limits, self.plans, self.memo = Limits(planner, splitter), PlanLibrary(planner), Memo()
        self.latest_graph: Graph | None = None  # that a plan was sought for

    def plan(self, start: Start, step: Step, returned: Any, guide: KnownStep | None) -> KnownStep:
        """`guide` is the step whose plan the forward pass followed."""
        graph = step.autograd_graph(returned, loss_only=self._settings.loss_only)
        key = step.key(graph), start.budget
        known = self.memo.by_tape(key)
        if known is None or step.has_seen(known.lowered.backward):
            known = self._price_and_plan(start, step, graph, guide)
        if start.budget is None and step.forward_peak() > known.capacity:
            budget = self.limits.relative(known.lowered, step.forward_peak())
            if isinstance(budget, int) and budget != known.plan.budget:
                known = self._plan_anew(start, step, known.lowered, known)
        self.memo.add(start.look, key, known)
        step.tape.ledger.peak = (known.plan.peak_ram or 0) - known.lowered.resident
        _hand_over(start, step, graph, known.directions, known.capacity)
        return known

    def plan_once(
        self, start: Start, step: Step, returned: Any, guide: KnownStep, capacity: int
    ) -> KnownStep:
        """Part of this step ran with no tape and cannot be rerun. If no plan fits, it evicts as it goes."""
        graph = step.autograd_graph(returned, loss_only=self._settings.loss_only)
        lowered = self._lower(start, step, graph)
        budget = lowered.resident + capacity if start.budget is None else start.budget
        try:
            guide = self._known(
                start, step, lowered, self.plans.choose_quickly(lowered.graph, budget, start.device)
            )
            directions = guide.directions
        except NoPlanError:
            directions = directions_for(lowered, {})
        _hand_over(start, step, graph, directions, budget - lowered.resident)
        return guide

    def improve(self, start: Start, known: KnownStep) -> None:
        """For the steps to come; the present one has its plan."""
        better = self.plans.improve(known.lowered.graph, known.plan, start.device)
        if better is not None:
            self.memo.replace(known, replace(known, plan=better))

    def _lower(self, start: Start, step: Step, graph: AutogradGraph) -> Lowered:
        capacity = -math.inf if start.budget is None else start.budget - start.footprint.total
        # A relative budget grows by the gradients that are kept, so they do not change its plan.
        adds = start.budget is not None and self._planner.saved is None
        backward = step.predict(
            graph, capacity, adds_to_existing=adds, hooks_free=self._settings.optimizer_in_backward
        )
        pages = self._planner.pages
        return lower(
            step.tape,
            backward,
            start.name,
            step.start,
            pages=pages,
            pages_gradients=pages and not self._planner.channels,
        )

    def _price_and_plan(
        self, start: Start, step: Step, graph: AutogradGraph, guide: KnownStep | None
    ) -> KnownStep:
        """A workspace scaled from other sizes errs high, so only measured ones may refuse a budget."""
        lowered = self._lower(start, step, graph)
        try:
            return self._plan_anew(start, step, lowered, guide)
        except NoPlanError:
            step.calls.forget_scaled(step.recorder.examples)
            measured = self._lower(start, step, graph)
            if measured.graph.fingerprint == lowered.graph.fingerprint:
                raise
        return self._plan_anew(start, step, measured, guide)

    def _plan_anew(self, start: Start, step: Step, lowered: Lowered, guide: KnownStep | None) -> KnownStep:
        graph = self.latest_graph = lowered.graph
        budget = self.limits.relative(lowered, step.forward_peak()) if start.budget is None else start.budget
        followed = None if guide is None else guide.plan
        if start.budget is None and isinstance(budget, int) and budget < self.limits.most(graph):
            # A small step is mostly gradients, which no plan shrinks, and must not end the training.
            with suppress(NoPlanError):
                plan = self.plans.choose(graph, budget, start.device, followed, persists=False)
                return self._known(start, step, lowered, plan)
            budget = self.limits.most(graph)
        plan = self.plans.choose(graph, budget, start.device, followed)
        return self._known(start, step, lowered, plan)

    def _known(self, start: Start, step: Step, lowered: Lowered, plan: Result) -> KnownStep:
        is_predicted = not step.recorder.saw_other_hooks and not any(
            x.unknown for x in lowered.backward.points
        )
        is_whole = not step.recorder.has_gaps and not step.tape.copies
        found = lowered.resident - start.initial_bytes
        return KnownStep(lowered, plan, step.packed, found, is_predicted, is_whole)


def _hand_over(start: Start, step: Step, graph: AutogradGraph, directions: Directions, capacity: int) -> None:
    capacity += step.tape.copies  # the ledger counts them itself
    if (excess := step.forward_peak() - capacity) > 0:
        warn(
            f"The forward pass of {start.name} went {format_bytes(excess)} over its budget. Raise the budget."
        )
    if step.recorder.saw_other_hooks:
        warn(
            f"{start.name} uses checkpointing or saved-tensor hooks of its own, and the budget does not "
            "cover what they hold. Switch them off."
        )
    if graph.has_compiled_part:
        warn(
            f"Part of {start.name} is compiled. What it saves counts as fixed_ram, and its temporaries are "
            "not seen. Leave it uncompiled, or compile with remat_opt.torch.backend."
        )
    step.follow(directions, capacity, graph)
