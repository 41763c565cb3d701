"""One budget for all the graphs that Dynamo makes of a step.

Which calls a step makes is known only when its backward pass begins. They are then planned as one graph, for
the steps to come. Until then each call gives up its tensors when the next begins, and runs again later.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from remat_opt._support.units import Budget, format_bytes
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError
from remat_opt.frontends.planner import AUTO, Planner
from remat_opt.torch.devices import library_bytes
from remat_opt.torch.planning.solving import automatic_budget, plan_graph
from remat_opt.torch.settings import Settings
from remat_opt.torch.tensors import tensors_in
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import Joint
from remat_opt.torch.traced.executor import TracedExecutor
from remat_opt.torch.traced.function import apply
from remat_opt.torch.traced.joining import Part, divide, join, left_behind
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.segments import SPARE, fuse
from remat_opt.torch.traced.traces import Fit
from remat_opt.torch.traced.yielding import YieldingRun

_MOST_STEPS = 32


@dataclass(eq=False)
class _Member:
    """A call of the current step."""

    executor: TracedExecutor
    joint: Joint
    fit: Fit
    device: torch.device
    inputs: dict[StorageWeakRef, int]  # with their bytes
    results: set[StorageWeakRef] = field(default_factory=set)
    sources: list[StorageWeakRef] = field(default_factory=list)  # of its inputs, by position
    run: "weakref.ref[YieldingRun] | None" = None

    @property
    def live_run(self) -> YieldingRun | None:
        run = None if self.run is None else self.run()
        return None if run is None or run.is_finished else run


class SharedBudget:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings = planner, settings
        self._members: list[_Member] = []
        self._has_turned = False  # a backward pass has begun since the latest call
        self._steps: dict[tuple[Hashable, ...], list[Program] | None] = {}  # the latest comes last
        self._lone: weakref.WeakKeyDictionary[Fit, list[Program]] = weakref.WeakKeyDictionary()

    def run(self, executor: TracedExecutor, call: Call, *, has_sequel: bool) -> Any:
        """`has_sequel` says that the graph ends at a break, so that others are likely to follow."""
        live = [member for member in self._members if member.live_run]
        earlier = live if self._has_turned or not live else self._members
        trace, fit, values = executor.locate(call)
        sources = [StorageWeakRef(x.untyped_storage()) for x in call.tensors]
        inputs = {source: x.nbytes for source, x in zip(sources, call.tensors, strict=True)}
        member = _Member(executor, trace.joint, fit, call.device, inputs, sources=sources)
        members = [*earlier, member]
        program = self._planned(members)
        if program is None and not live and not has_sequel:
            program = executor.ready(call)[1]
        if program is None:
            _give_up(live)
            program = self._alone(members, len(earlier), is_rerun=False)
        elif self._settings.compile:
            fuse(program, call.tensors)
        if program.joint is not trace.joint or not trace.joint.sizes.allow(values):
            return self.run(executor, call, has_sequel=has_sequel)  # compiling has assumed more of the sizes
        executor.latest, reference = program, weakref.ref(member)
        run = YieldingRun(program, values, lambda: self._make_room(reference()))
        member.run, self._members, self._has_turned = weakref.ref(run), members, False
        results = apply(run, call.tensors)
        member.results = {StorageWeakRef(x.untyped_storage()) for x in tensors_in(results)}
        return results

    def _planned(self, members: list[_Member]) -> Program | None:
        """The last call's program in a known step that began in the same way, and that the others follow."""
        key = _key(members)
        for known, programs in reversed(self._steps.items()):
            if programs and known[: len(key)] == key:
                runs = zip((member.live_run for member in members[:-1]), programs, strict=False)
                if all(run is None or run.has_given_up or run.program is own for run, own in runs):
                    return programs[len(key) - 1]
        return None

    def _make_room(self, member: _Member | None) -> Program | None:
        """Before a call's backward pass. Returns the program to run it again by, if it has given up."""
        assert member is not None, "a live call stays among the members"
        members, run = self._members, member.live_run
        if not self._has_turned:
            self._has_turned = True
            self._learn(members)
        index = members.index(member)
        _give_up(members[index + 1 :])
        return self._alone(members, index, is_rerun=True) if run and run.has_given_up else None

    def _learn(self, members: list[_Member]) -> None:
        key, first = _key(members), members[0]
        if key not in self._steps and (len(members) > 1 or not first.fit.programs):
            self._steps[key] = self._programs(members)
            for member, program in zip(members, self._steps[key] or (), strict=False):
                member.executor.latest = program
        if key in self._steps:
            self._steps[key] = self._steps.pop(key)
            self._steps = dict(list(self._steps.items())[-_MOST_STEPS:])

    def _programs(self, members: list[_Member]) -> list[Program] | None:
        parts, fixed_ram = _parts(members), self._fixed_ram(members)
        resident = sum(run.bytes for member in members if (run := member.live_run)) + sum(
            {source: size for member in members for source, size in member.inputs.items()}.values()
        )
        spare = SPARE * self._settings.compile
        try:
            plan = plan_graph(
                self._planner, join(parts, fixed_ram), members[0].device, resident=resident, spare=spare
            )
        except NoPlanError:
            if self._planner.is_in_bytes:  # running each call twice has kept it so far
                return None
            raise
        plans = divide(plan, parts, fixed_ram)
        return None if plans is None else list(map(self._program, members, plans))

    def _alone(self, members: list[_Member], index: int, *, is_rerun: bool) -> Program:
        """A program for one call, in what the others leave."""
        member, graph = members[index], members[index].fit.lowered.graph
        budget: Budget | None = self._planner.budget
        taken = 0
        if budget == AUTO:
            budget = automatic_budget(member.device, sum(member.inputs.values()))
        elif self._planner.is_in_bytes:
            taken = self._taken(members, index, is_rerun=is_rerun)
            budget = max(graph.budget_bytes(budget or 0) - taken, 0)
        known = self._lone.setdefault(member.fit, [])
        for program in known:
            if not isinstance(budget, int) or (program.plan.peak_ram or 0) <= budget:
                return program
        known.append(self._program(member, self._plan_alone(graph, member.device, budget, taken)))
        return known[-1]

    def _plan_alone(self, graph: Graph, device: torch.device, budget: Budget | None, taken: int) -> Result:
        try:
            return plan_graph(replace(self._planner, budget=budget), graph, device, resident=0)
        except NoPlanError as error:
            if not isinstance(budget, int):  # a share is of the whole step, which is not known yet
                return plan_graph(replace(self._planner, budget="100%"), graph, device, resident=0)
            others = f"The step's other graphs take {format_bytes(taken)} of the budget. " if taken else ""
            raise NoPlanError(f"{others}{error}") from None

    def _taken(self, members: list[_Member], index: int, *, is_rerun: bool) -> int:
        """What a call's own graph does not count. In a rerun the caller still holds its first results."""
        parts = _parts(members)
        taken = self._fixed_ram(members) - parts[index].graph.fixed_ram
        for number, (member, part) in enumerate(zip(members, parts, strict=True)):
            run = member.live_run
            if number > index and run is None:
                taken += left_behind(part, index)
            elif number != index or is_rerun:
                taken += sum(x.cost_ram for x in part.graph.nodes if x.output and not x.backward)
                taken += 0 if run is None else run.bytes
        return taken

    def _fixed_ram(self, members: list[_Member]) -> int:
        """An input counts once, and not at all if it is an earlier call's result."""
        common = self._settings.reserved_bytes(0) + library_bytes(members[0].device)
        total, seen = common, dict[StorageWeakRef, float]()
        for member in members:
            total += member.fit.lowered.graph.fixed_ram - common
            total += sum(member.inputs[member.sources[position]] for position in member.joint.updates)
            total -= sum(size for source, size in member.inputs.items() if size <= seen.get(source, -1))
            seen |= member.inputs | dict.fromkeys(member.results, float("inf"))
        return total

    def _program(self, member: _Member, plan: Result) -> Program:
        return Program(
            member.joint, member.fit.lowered, plan, member.fit.values, member.device, self._settings
        )


def _give_up(members: Sequence[_Member]) -> None:
    for run in filter(None, (member.live_run for member in members)):
        run.give_up()


def _makers(members: Sequence[_Member]) -> list[dict[int, int | None]]:
    """For each call's inputs that an earlier one has seen, the call that made it, or None if it took it."""
    seen: dict[StorageWeakRef, int | None] = {}
    makers = []
    for index, member in enumerate(members):
        makers.append({position: seen[x] for position, x in enumerate(member.sources) if x in seen})
        seen = dict.fromkeys(member.results, index) | dict.fromkeys(member.sources) | seen
    return makers


def _key(members: Sequence[_Member]) -> tuple[Hashable, ...]:
    return tuple((x.fit, *makers.items()) for x, makers in zip(members, _makers(members), strict=True))


def _parts(members: Sequence[_Member]) -> list[Part]:
    parts = []
    for member, makers in zip(members, _makers(members), strict=True):
        lowered = member.fit.lowered
        owners = [(tensor, makers.get(i)) for i, tensors in lowered.gradients.items() for tensor in tensors]
        stored = {tensor for tensor, maker in owners if maker is None} | lowered.held
        passed = sorted(
            ((x, maker) for x, maker in owners if maker is not None and x not in stored), reverse=True
        )
        parts.append(Part(lowered.graph, dict(passed)))
    return parts
