"""One budget for all the graphs that Dynamo makes of a step.

Which calls a step makes is known only when its backward pass begins. They are then planned as one graph, for
the steps to come. Until then each call gives up its tensors when the next begins, and runs again later.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from remat_opt._support.units import format_bytes
from remat_opt.errors import NoPlanError
from remat_opt.frontends.planner import AUTO, Planner
from remat_opt.torch.devices import library_bytes
from remat_opt.torch.planning.solving import automatic_budget, plan_graph
from remat_opt.torch.settings import Settings
from remat_opt.torch.tensors import tensors_in
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.executor import TracedExecutor
from remat_opt.torch.traced.function import Invocation
from remat_opt.torch.traced.joining import Part, divide, join, left_behind
from remat_opt.torch.traced.lowering import Lowered
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.segments import SPARE, fuse
from remat_opt.torch.traced.whole import MOST_TRACES


class _Member:
    """A call of the current step."""

    def __init__(self, executor: TracedExecutor, lowered: Lowered, call: Call) -> None:
        self.executor, self.lowered = executor, lowered
        self.inputs = [(StorageWeakRef(x.untyped_storage()), x.nbytes) for x in call.tensors]
        self.results: set[StorageWeakRef] = set()
        self.invocation: Callable[[], Invocation | None] = lambda: None  # weakly

    @property
    def live(self) -> Invocation | None:
        return None if (found := self.invocation()) is None or found.is_finished else found


class SharedBudget:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings = planner, settings
        self._members: list[_Member] = []
        self._has_turned = False  # a backward pass has begun since the latest call
        self._steps: dict[tuple[Hashable, ...], list[Program]] = {}  # the latest comes last
        self._lone: dict[Lowered, list[Program]] = {}

    def run(self, executor: TracedExecutor, call: Call, *, has_sequel: bool) -> Any:
        """`has_sequel` says that the graph ends at a break, so that others are likely to follow."""
        live = [member for member in self._members if member.live]
        lowered, values = executor.locate(call)
        member = _Member(executor, lowered, call)
        members = [*(live if self._has_turned or not live else self._members), member]
        program = self._planned(members)
        if program is not None:
            fuse(program, call.tensors, values)
        elif not live and not has_sequel:
            program = executor.ready(call)[0]
        else:
            _give_up(live)
            program = self._alone(members, len(members) - 1, is_rerun=False)
        if program.joint is not lowered.joint or not lowered.joint.sizes.allow(values):
            return self.run(executor, call, has_sequel=has_sequel)  # compiling has assumed more of the sizes
        invocation = Invocation(program, values)
        invocation.make_room = lambda: self._make_room(member)
        executor.plan, member.invocation = program.plan, weakref.ref(invocation)
        self._members, self._has_turned = members, False
        results = invocation.apply(call.tensors)
        member.results = {StorageWeakRef(x.untyped_storage()) for x in tensors_in(results)}
        return results

    def _planned(self, members: list[_Member]) -> Program | None:
        """The last call's program in a known step that began in the same way, and that the others follow."""
        key = _key(members)
        for known, programs in reversed(self._steps.items()):
            earlier = zip((member.live for member in members[:-1]), programs, strict=False)
            follows = all(x is None or x.run is None or x.program is own for x, own in earlier)
            if programs and known[: len(key)] == key and follows:
                return programs[len(key) - 1]
        return None

    def _make_room(self, member: _Member) -> Program | None:
        """Before a call's backward pass. Returns the program to run it again by, if it has given up."""
        members, index = self._members, self._members.index(member)
        if not self._has_turned and (len(members) > 1 or not member.lowered.programs):
            key = _key(members)
            programs = self._steps.pop(key) if key in self._steps else self._programs(members)
            self._steps = dict([*self._steps.items(), (key, programs)][-MOST_TRACES:])
        self._has_turned = True
        _give_up(members[index + 1 :])
        return self._alone(members, index, is_rerun=True) if member.live and not member.live.run else None

    def _programs(self, members: list[_Member]) -> list[Program]:
        """Empty where running each call twice, which has kept the budget so far, has to go on."""
        parts, fixed_ram, device = _parts(members), self._fixed_ram(members), members[0].lowered.device
        resident = sum(dict(x for member in members for x in member.inputs).values())
        resident += sum(member.live.bytes for member in members if member.live)
        graph, spare = join(parts, fixed_ram), SPARE * self._settings.compile
        try:
            whole = plan_graph(self._planner, graph, device, resident=resident, spare=spare)
        except NoPlanError:
            if self._planner.is_in_bytes:
                return []
            raise
        plans = divide(whole, parts, fixed_ram)
        for member, plan in zip(members, plans, strict=False):
            member.executor.plan = plan
        return [Program(member.lowered, plan) for member, plan in zip(members, plans, strict=False)]

    def _alone(self, members: list[_Member], index: int, *, is_rerun: bool) -> Program:
        """A program for one call, in what the others leave."""
        lowered, budget, taken = members[index].lowered, self._planner.budget, 0
        if budget == AUTO:
            budget = automatic_budget(lowered.device, sum(dict(members[index].inputs).values()))
        elif self._planner.is_in_bytes:
            taken = self._taken(members, index, is_rerun=is_rerun)
            budget = max(lowered.graph.budget_bytes(budget or 0) - taken, 0)
        known = self._lone.setdefault(lowered, [])
        for program in known:
            if not isinstance(budget, int) or (program.plan.peak_ram or 0) <= budget:
                return program
        solve = partial(plan_graph, graph=lowered.graph, device=lowered.device, resident=0)
        try:
            plan = solve(replace(self._planner, budget=budget))
        except NoPlanError as error:
            if isinstance(budget, int):
                others = f"The step's other graphs take {format_bytes(taken)} of the budget. " * bool(taken)
                raise NoPlanError(f"{others}{error}") from None
            plan = solve(replace(self._planner, budget="100%"))  # a share is of the whole step, not yet known
        known.append(Program(lowered, plan))
        return known[-1]

    def _taken(self, members: list[_Member], index: int, *, is_rerun: bool) -> int:
        """What a call's own graph does not count. In a rerun the caller still holds its first results."""
        taken = self._fixed_ram(members) - members[index].lowered.graph.fixed_ram
        for number, (member, part) in enumerate(zip(members, _parts(members), strict=True)):
            if number > index and not member.live:
                taken += left_behind(part, index)
            elif number != index or is_rerun:
                taken += sum(x.cost_ram for x in part.graph.nodes if x.output and not x.backward)
                taken += member.live.bytes if member.live else 0
        return taken

    def _fixed_ram(self, members: list[_Member]) -> int:
        """An input counts once, and not at all if it is an earlier call's result."""
        common = self._settings.reserved_bytes(0) + library_bytes(members[0].lowered.device)
        total, seen = common, dict[StorageWeakRef, float]()
        for member in members:
            total += member.lowered.graph.fixed_ram - common
            total += sum(member.inputs[position][1] for position in member.lowered.joint.updates)
            total -= sum(size for source, size in dict(member.inputs).items() if size <= seen.get(source, -1))
            seen |= dict(member.inputs) | dict.fromkeys(member.results, float("inf"))
        return total


def _give_up(members: Sequence[_Member]) -> None:
    for invocation in filter(None, (member.live for member in members)):
        invocation.give_up()


def _makers(members: Sequence[_Member]) -> Iterator[tuple[Lowered, dict[int, int | None]]]:
    """For each call's inputs that an earlier one has seen, the call that made it, or None if it took it."""
    seen: dict[StorageWeakRef, int | None] = {}
    for index, member in enumerate(members):
        yield member.lowered, {i: seen[x] for i, (x, _) in enumerate(member.inputs) if x in seen}
        seen = dict.fromkeys(member.results, index) | dict.fromkeys(dict(member.inputs)) | seen


def _key(members: Sequence[_Member]) -> tuple[Hashable, ...]:
    return tuple((lowered, *makers.items()) for lowered, makers in _makers(members))


def _parts(members: Sequence[_Member]) -> list[Part]:
    parts = []
    for lowered, makers in _makers(members):
        gradients = lowered.joint.gradients.items()
        owners = [(x, makers.get(i)) for i, node in gradients for x in lowered.reads([node])]
        stored = {tensor for tensor, maker in owners if maker is None} | lowered.held
        passed = ((x, maker) for x, maker in owners if maker is not None and x not in stored)
        parts.append(Part(lowered.graph, dict(sorted(passed, reverse=True))))
    return parts
