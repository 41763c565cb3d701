"""Running one call of the model on a tape, and planning its backward pass when it returns."""

import math
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from remat_opt.errors import BudgetWarning, NoPlanError
from remat_opt.frontend import Planner
from remat_opt.graph import Graph
from remat_opt.result import Result
from remat_opt.torch.costs import CostTable, cost_table
from remat_opt.torch.devices import device_of
from remat_opt.torch.generators import Seeds
from remat_opt.torch.paging import Pager
from remat_opt.torch.planning import logger
from remat_opt.torch.settings import Settings
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.calls import Calls
from remat_opt.torch.tape.cells import Saved
from remat_opt.torch.tape.directions import directions_for
from remat_opt.torch.tape.fitting import reruns_in
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.ledger import Ledger
from remat_opt.torch.tape.limits import Limits
from remat_opt.torch.tape.lowering import Lowered, lower
from remat_opt.torch.tape.members import Members, leaves_of
from remat_opt.torch.tape.memo import KnownStep, Look, Memo
from remat_opt.torch.tape.plans import Plans
from remat_opt.torch.tape.step import Step
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tape.watch import Watch
from remat_opt.units import format_bytes

_MARGIN = 0.03
_LARGEST_UNDO = 2**20  # a larger buffer is not copied just in case that the step has no plan


class BudgetNotMet(Exception):
    """The forward pass ran, and no plan fits it. If `is_undone`, buffers and generators are as before it."""

    def __init__(self, message: str, *, is_undone: bool, forward_peak: int) -> None:
        self.message, self.is_undone, self.forward_peak = message, is_undone, forward_peak


@dataclass
class _Start:
    """What is known when a call begins."""

    name: str
    members: Members
    footprint: Footprint
    initial_bytes: int
    device: torch.device
    look: Look
    budget: int | None  # None for a relative one
    sequence: int
    top: int  # the id of the frame that makes the call


class TapeExecutor:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings = planner, settings
        self._limits, self._plans, self._memo = Limits(planner), Plans(planner), Memo()
        self._calls: dict[CostTable | None, Calls] = {}
        self._latest: KnownStep | None = None
        self._roots: list[weakref.ref[torch.nn.Module]] = []  # the modules that a wrapped function has called
        self._ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._always_records = False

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
        """`model` is None for a function. A rehearsal leaves buffers, arguments and generators as they were."""
        start = self._start(model, forward, leaves_of((args, kwargs)), id(sys._getframe()))
        known = None if is_rehearsal or self._always_records else self._known_to_fit(start)
        if known is not None:
            self._latest = known
            if self._limits.always_fits:
                return forward(*args, **kwargs)
            return self._watch(start, known, lambda: forward(*args, **kwargs))
        near = self._memo.nearest(start.look)
        is_new = is_rehearsal or near is None or near[0] != start.look
        self._take_over_watches(start)
        step = self._new_step(start, near)
        seeds = Seeds(start.device, everything=True) if is_new else None
        step.tape.undo_limit = math.inf if is_rehearsal else _LARGEST_UNDO * (near is None)
        try:
            with torch.autograd.graph.saved_tensors_hooks(step.pack, Saved.unpack):
                step.begin()
                try:
                    returned = forward(*args, **kwargs)
                finally:
                    step.end()
            if is_rehearsal:
                step.tape.take_back()
            self._plan(start, step, returned, near and near[1])
            return returned
        except NoPlanError as error:
            returned, message = None, str(error)  # the error itself would keep this step's tensors alive
        finally:
            if is_rehearsal and seeds is not None:
                step.tape.take_back()
                seeds.restore()
        is_undone = seeds is not None and step.tape.take_back()
        if seeds is not None:
            seeds.restore()
        raise BudgetNotMet(message, is_undone=is_undone, forward_peak=step.forward_peak() + start.footprint.total)

    def _start(self, model: torch.nn.Module | None, forward: Any, leaves: Sequence[Any], top: int) -> _Start:
        members = Members(model)
        if model is None:
            found = [getattr(forward, "__self__", None), *leaves, *(root() for root in self._roots)]
            for module in found:
                if isinstance(module, torch.nn.Module) and id(module) not in members.layers:
                    members.add(module)
        arguments = [x for x in leaves if isinstance(x, torch.Tensor)]
        device = device_of([*members.parameters.values(), *arguments])
        if not members.parameters and device.type == "cpu":
            device = _device_in_use()
        footprint = Footprint(
            members, arguments, device, self._settings, notices_gradients=not self._planner.saved
        )
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        mode = tuple([root.training for root in members.roots]) if model is not None else None
        # A relative budget grows by the gradients that are kept, so they do not change its plan.
        conditions = device, autocast, mode, bool(footprint.gradients), getattr(forward, "__name__", None)
        others = sum(ledger.live for ledger in self._live_ledgers())
        return _Start(
            getattr(forward, "__name__", "function") if model is None else type(model).__name__,
            members,
            footprint,
            footprint.total,
            device,
            Look.of(leaves, conditions),
            self._limits.absolute(device, footprint, others),
            torch.autograd._get_sequence_nr(),
            top,
        )

    def _live_ledgers(self) -> list[Ledger]:
        return [x for x in self._ledgers if not x.is_finished] if self._limits.is_absolute else []

    def _known_to_fit(self, start: _Start) -> KnownStep | None:
        """A step at least as large that fits as it is, beside every other live step at its peak."""
        others = sum(x.peak for x in (*self._live_ledgers(), *self._watches) if not x.is_finished)
        for known in self._memo.at_least_as_large(start.look):
            need = start.footprint.total + known.found_bytes + known.activations + others
            if self._limits.always_fits or (start.budget is not None and need <= start.budget):
                return known
        return None

    def _watch(self, start: _Start, known: KnownStep, call: Callable[[], Any]) -> Any:
        watch = Watch(known.saved_sizes, lambda: self._new_step(start, None), known.activations)
        self._watches.add(watch)
        with torch.autograd.graph.saved_tensors_hooks(watch.pack, Saved.unpack):
            try:
                returned = call()
            finally:
                step = watch.end()
        if step is not None:
            logger.info("%s has taken a new path, so every step is recorded from now on", start.name)
            self._always_records = True
            self._guard(start, step, returned)
        return returned

    def _take_over_watches(self, start: _Start) -> None:
        """Steps that ran with no tape must now share the budget."""
        for watch in [x for x in self._watches if not x.is_finished]:
            self._always_records = True
            watch.hand_over()
            if (
                start.budget is not None
                and start.footprint.total + start.footprint.trained + watch.peak > start.budget
            ):
                _warn(
                    "A second forward pass began before the backward pass of one that ran unplanned, which may go over the budget. From now on every step is planned."
                )

    def _new_step(self, start: _Start, near: tuple[Look, KnownStep] | None) -> Step:
        table = None if self._settings.costs == "estimate" else cost_table(start.device)
        calls = self._calls.get(table) or self._calls.setdefault(table, Calls(table))
        ledger = Ledger(start.device, Pager(self._settings.page_directory))
        ledger.inputs = start.footprint.inputs
        for peer in self._live_ledgers():
            ledger.peers.add(peer)
            peer.peers.add(ledger)
        self._ledgers.add(ledger)
        look, known = near or (start.look, None)
        keeps_spares = self._limits.always_fits or (start.budget is not None and look != start.look)
        tape = Tape(
            ledger,
            start.footprint,
            {} if known is None else known.directions.guide,
            keeps_spares=keeps_spares,
        )
        step = Step(tape, calls, start.members, start.sequence, start.top)
        recorder = step.recorder
        recorder.expected_bytes = start.footprint.total + (0 if known is None else known.found_bytes)
        if start.budget is None:
            capacity = self._limits.forward_capacity(known, start.look.elements / look.elements)
            recorder.limit = recorder.expected_bytes + capacity
        else:
            recorder.limit, recorder.may_page = start.budget, True
            recorder.margin = _MARGIN * max(0, recorder.room) * (known is None or look != start.look)
        return step

    def _plan(self, start: _Start, step: Step, returned: Any, guide: KnownStep | None) -> None:
        self._roots = [weakref.ref(root) for root in start.members.roots]
        if not step.tape.ledger.saved and not any(
            getattr(x, "requires_grad", False) for x in leaves_of(returned)
        ):
            return
        graph = step.autograd_graph(returned, loss_only=self._settings.loss_only)
        key: Hashable = step.key(graph), start.budget
        known = self._memo.by_tape(key)
        if known is None or step.has_seen(known.lowered.backward):
            known = self._plan_anew(start, step, self._lower(start, step, graph), guide)
        forward_peak, lowered = step.forward_peak(), known.lowered
        if start.budget is None and forward_peak > known.capacity:
            budget = self._limits.relative(lowered.graph, forward_peak)
            if isinstance(budget, int) and budget != known.plan.budget:
                known = self._plan_anew(start, step, lowered, known)
        self._latest = known
        self._memo.add(start.look, key, known)
        self._hand_over(start, step, graph, known.directions, known.capacity)
        step.tape.ledger.peak = (known.plan.peak_ram or 0) - lowered.graph.fixed_ram
        if known is guide and (better := self._plans.improve(lowered.graph, known.plan, start.device)):
            assert better.schedule is not None
            directions = directions_for(lowered, reruns_in(better.schedule))
            self._memo.add(start.look, key, replace(known, plan=better, directions=directions))

    def _lower(self, start: _Start, step: Step, graph: AutogradGraph) -> Lowered:
        capacity = -math.inf if start.budget is None else start.budget - start.footprint.total
        adds = start.budget is not None and self._planner.saved is None
        backward = step.predict(graph, capacity, adds_to_existing=adds)
        return lower(step.tape, backward, start.name, pages=self._planner.pages)

    def _plan_anew(self, start: _Start, step: Step, lowered: Lowered, guide: KnownStep | None) -> KnownStep:
        graph = lowered.graph
        budget = self._limits.relative(graph, step.forward_peak()) if start.budget is None else start.budget
        plan = self._plans.choose(graph, budget, start.device, guide and guide.plan)
        assert plan.schedule is not None
        reruns = reruns_in(plan.schedule)
        is_plain = (
            not reruns
            and not step.recorder.saw_other_hooks
            and not any(x.unknown for x in lowered.backward.points)
        )
        found = graph.fixed_ram - start.initial_bytes
        return KnownStep(lowered, plan, directions_for(lowered, reruns), step.saved_sizes, found, is_plain)

    def _guard(self, start: _Start, step: Step, returned: Any) -> None:
        """Part of this step ran with no tape, so it has no plan. Its backward pass evicts as it goes."""
        assert start.budget is not None
        graph = step.autograd_graph(returned, loss_only=self._settings.loss_only)
        lowered = self._lower(start, step, graph)
        self._hand_over(
            start, step, graph, directions_for(lowered, {}), start.budget - lowered.graph.fixed_ram
        )

    def _hand_over(
        self, start: _Start, step: Step, graph: AutogradGraph, directions: Any, capacity: int
    ) -> None:
        tape = step.tape
        capacity += tape.copies  # the ledger counts them itself
        if (excess := step.forward_peak() - capacity) > 0:
            _warn(
                f"The forward pass of {start.name} went {format_bytes(excess)} over its budget. Raise the budget."
            )
        if step.recorder.saw_other_hooks:
            _warn(
                f"{start.name} uses checkpointing or saved-tensor hooks of its own, and the budget does not cover what they hold. Switch them off."
            )
        shares = start.budget is not None
        step.hand_over(
            Follower(tape.ledger, step.calls, start.footprint, directions, capacity, shares=shares), graph
        )


def _device_in_use() -> torch.device:
    """For a function that has not yet shown its modules."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != "cuda" or not torch.cuda.memory_allocated():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _warn(message: str) -> None:
    warnings.warn(message, BudgetWarning, stacklevel=1)
