"""Replaying a schedule, and saying what it costs or why it is invalid."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from remat_opt._support.units import format_cost, format_exact_bytes
from remat_opt.core.graph import Bools, Ints, NodeId
from remat_opt.core.problem import Prices, Problem, overhead
from remat_opt.core.schedule import PAGE_OUT, Schedule
from remat_opt.core.timing import Timing
from remat_opt.errors import OptionError, PlanError
from remat_opt.simulator import kernel
from remat_opt.simulator.channels import lanes_of
from remat_opt.simulator.judging import first_breach

_REASONS = {
    kernel.UNKNOWN_NODE: "the graph has no such node",
    kernel.NOT_AN_OPERATION: "it is a further result; compute its operation, {culprit!r}",
    kernel.MISSING_INPUT: "its input {culprit!r} is not resident",
    kernel.ALREADY_RESIDENT: "it is already resident",
    kernel.RUNS_TWICE: "it is not recomputable and has already run",
    kernel.OUT_OF_ORDER: "the given order runs {culprit!r} first",
    kernel.NOT_RESIDENT: "it is not resident",
    kernel.NOT_STORED: "it is not on storage",
    kernel.NOT_MADE: "it is stored, so no operation makes it",
    kernel.AT_HOME: "it is stored, so it is on storage already",
    kernel.OVERWRITTEN: "{culprit!r} has been updated in place, so that version is gone",
}


@dataclass(frozen=True, eq=False)
class Replay:
    """What a schedule does. Replay stops at an impossible step, but goes on past the budget.

    `timeline` holds the bytes in RAM during each step (after it, for a `free`). `bad_step` is the
    first step that breaks a rule, or the number of steps where the fault is in how the schedule ends.
    """

    valid: bool
    message: str
    bad_step: int | None
    cost: float
    compute_cost: float
    paging_cost: float
    time: float
    timing: Timing
    peak_ram: int
    timeline: Ints = field(repr=False)
    schedule: Schedule = field(repr=False)
    _problem: Problem = field(repr=False)
    # Valid but for the constraints and the limits on RAM, storage and time.
    _complete: bool = field(repr=False)
    _runs: Ints = field(repr=False)  # by operation
    _page_outs: Ints = field(repr=False)  # by tensor
    _page_ins: Ints = field(repr=False)
    _at_start: Bools = field(repr=False)  # by stored tensor: it is resident

    @property
    def _pages(self) -> bool:
        return bool(self._page_outs.any() or self._page_ins.any())

    @property
    def resident(self) -> tuple[NodeId, ...]:
        """The stored tensors that are in RAM at the start, and in their last version at the end."""
        return tuple(self._problem.indexed.ids[tensor] for tensor in np.flatnonzero(self._at_start))

    @property
    def bytes_read(self) -> int:
        return _bytes_moved(self._problem, self._page_ins)

    @property
    def bytes_written(self) -> int:
        return _bytes_moved(self._problem, self._page_outs)

    @property
    def overhead(self) -> float:
        return overhead(self.cost, self._problem.base_cost)

    @property
    def one_channel_time(self) -> float | None:
        """Under `overlap`, what these steps take on one real channel, if they page and it is known."""
        problem = self._problem
        if not (problem.rules.overlap and self._complete and self._pages):
            return None
        if np.isnan(np.concatenate(problem.durations)).any():
            return None
        return self.time + lanes_of(problem, self.schedule, 1).stalls

    @property
    def _caveat(self) -> str:
        """What must be said wherever a plan that pages under `overlap` is shown."""
        if not (self._problem.rules.overlap and self._pages):
            return ""
        real, time = "", self.one_channel_time
        if time is not None:
            over = overhead(time, self._problem.graph.base_cost)
            real = f" On one channel this plan takes {format_cost(time)}, {over:.1%} over the base time."
        return (
            f"Idealised: with overlap, transfers take no time and no buffer.{real} "
            "For a plan that a device can follow, solve with channels (channels=1, --channels 1)."
        )

    @property
    def reruns(self) -> Counter[NodeId]:
        """How often each operation is rerun."""
        return _by_id(self._problem.graph.order, self._runs - 1)

    @property
    def page_outs(self) -> Counter[NodeId]:
        """How often each tensor is paged out."""
        return _by_id(self._problem.indexed.ids, self._page_outs)

    @property
    def _rank(self) -> tuple[bool, int, float]:
        """Lower is better: valid schedules, then those over the budget by least, and then by cost."""
        return not self.valid, max(self.peak_ram, self._problem.budget), self.cost

    @property
    def peak_step(self) -> int:
        return int(self.timeline.argmax()) if len(self.timeline) else 0

    def resident_at(self, step: int) -> tuple[NodeId, ...]:
        """The tensors in RAM once `step` is done, which for a `compute` are those it ran beside."""
        if not -len(self.timeline) <= step < len(self.timeline):
            raise PlanError(f"There is no step {step}. Give one below {len(self.timeline)}.")
        machine, _ = _execute(self._problem, self.schedule[: step % len(self.timeline) + 1], self._at_start)
        return tuple(self._problem.indexed.ids[tensor] for tensor in np.flatnonzero(machine.resident))


def replay(problem: Problem, schedule: Schedule) -> Replay:
    at_start = kernel.resident_at_start(problem.arrays, *schedule._arrays(problem.indexed.ids))
    machine, (done, fault, culprit) = _execute(problem, schedule, at_start)
    pages = machine.page_outs.any() or machine.page_ins.any()
    timeline = machine.timeline[:done]
    compute_cost, paging_cost, unpriced = _totals(machine, problem.prices)
    computing, stalls, _ = _totals(machine, problem.times)
    if problem.rules.needs_transfer_times and pages:
        problem.require_durations()
    if problem.rules.channels is not None and pages:
        stalls = lanes_of(problem, schedule[:done], problem.rules.channels).stalls
        paging_cost = stalls if problem.pays_for_stalls else paging_cost
    time, first_runs = computing + stalls, math.fsum(problem.times.compute[machine.runs > 0].tolist())
    peak = int(timeline.max(initial=problem.graph.fixed_ram))

    if fault == kernel.OK:
        broken = _bad_ending(problem, machine) or _unrepeatable(problem, machine, at_start)
    else:
        broken = _REASONS[fault].format(culprit=problem.indexed.ids[culprit])
    faults = [(done, broken)] if broken else []
    if peak > problem.budget and done:
        step = int((timeline > problem.budget).argmax())
        used, budget = format_exact_bytes(int(timeline[step])), format_exact_bytes(problem.budget)
        faults.append((step, f"RAM reaches {used}, over the budget of {budget}"))
    faults += _storage_faults(problem, schedule, machine, done)
    if time > problem.time_cap and not broken:
        faults.append((done, f"the time is {time:.7g}, over the {problem.time_cap:.7g} of max_slowdown"))

    judged = Replay(
        valid=True,
        message="The schedule is valid.",
        bad_step=None,
        cost=problem.as_cost(compute_cost + paging_cost),
        compute_cost=problem.as_cost(compute_cost),
        paging_cost=problem.as_cost(paging_cost),
        time=time,
        timing=Timing(first_runs, computing - first_runs, stalls),
        peak_ram=peak,
        timeline=timeline,
        schedule=schedule,
        _problem=problem,
        _complete=not broken,
        _runs=machine.runs,
        _page_outs=machine.page_outs,
        _page_ins=machine.page_ins,
        _at_start=at_start,
    )
    faults += [] if broken else _broken_constraints(judged)
    if faults:
        step, reason = min(faults, key=lambda fault: fault[0])
        judged = replace(judged, valid=False, bad_step=step, message=f"{_locate(schedule, step)}: {reason}.")
    if unpriced:
        remark = f"The cost leaves out {unpriced} transfers, for which there is no cost data."
        judged = replace(judged, message=f"{judged.message} {remark}")
    return judged


def _by_id(ids: tuple[NodeId, ...], counts: Ints) -> Counter[NodeId]:
    some = np.flatnonzero(counts > 0)
    return Counter(dict(zip(map(ids.__getitem__, some.tolist()), counts[some].tolist(), strict=True)))


def _bytes_moved(problem: Problem, counts: Ints) -> int:
    return sum(problem.size[tensor] * int(counts[tensor]) for tensor in np.flatnonzero(counts).tolist())


def _broken_constraints(judged: Replay) -> list[tuple[int, str]]:
    problem, faults = judged._problem, []
    constraints = problem.rules.constraints
    if (breach := first_breach(problem.limits, judged)) is not None:
        owner = next(x for x in constraints if problem.limits_of(x).has(breach.limit))
        faults.append((breach.step, f"{type(owner).__name__} is broken: {breach.reason}"))
    for constraint in (x for x in constraints if x._has_own_judge):
        fault, name = constraint.judge(problem.graph, judged), type(constraint).__name__
        if not (fault is None or isinstance(fault, str)):  # True could mean either
            raise OptionError(
                f"{name}.judge returned {fault!r:.100}. Return None if the schedule keeps the constraint, "
                "or else a sentence that says how it breaks it."
            )
        if fault is not None:
            faults.append((len(judged.schedule), f"{name} is broken: {fault.rstrip('.')}"))
    return faults


def _execute(
    problem: Problem, schedule: Schedule, at_start: Bools
) -> tuple[kernel.Machine, tuple[int, int, int]]:
    arrays = problem.arrays
    machine = kernel.new_machine(arrays, len(schedule), at_start)
    before = kernel.predecessors(arrays, problem.rules.reorder)
    actions, nodes = schedule._arrays(problem.indexed.ids)
    ram = problem.graph.fixed_ram + int(arrays.size[: len(at_start)][at_start].sum())
    return machine, kernel.execute(arrays, before, ram, actions, nodes, machine)


def _totals(machine: kernel.Machine, prices: Prices) -> tuple[float, float, int]:
    """The price of computing and of paging, and the number of transfers that have none."""
    counts = np.concatenate([machine.page_outs, machine.page_ins])
    each = np.concatenate([prices.page_out, prices.page_in])[counts > 0]
    counts = counts[counts > 0]
    return (
        math.fsum((machine.runs * prices.compute).tolist()),
        math.fsum((counts * np.nan_to_num(each)).tolist()),
        int(counts[np.isnan(each)].sum()),
    )


def _bad_ending(problem: Problem, machine: kernel.Machine) -> str | None:
    if not machine.runs.all():
        return f"operation {problem.graph.order[int(machine.runs.argmin())]!r} has never run"
    missing = problem.arrays.output & ~machine.resident
    if missing.any():
        return f"the output {problem.indexed.ids[int(missing.argmax())]!r} is not resident"
    return None


def _unrepeatable(problem: Problem, machine: kernel.Machine, at_start: Bools) -> str | None:
    """The next step must find each stored tensor wherever this one found it."""
    ids, last = problem.indexed.ids, problem.arrays.last_version
    for tensor in np.flatnonzero(at_start & ~machine.resident[last]):
        version = "it" if last[tensor] == tensor else f"its last version, {ids[last[tensor]]!r},"
        return (
            f"the stored tensor {ids[tensor]!r} starts resident, as no page_in comes before its first use, "
            f"so {version} must end resident for the next step"
        )
    is_stale = (last >= len(last)) & (machine.page_outs[last] == 0)
    for tensor in np.flatnonzero(is_stale & (machine.page_ins[: len(last)] > 0)):
        return (
            f"the stored tensor {ids[tensor]!r} is paged in, so its last version, {ids[last[tensor]]!r}, "
            "must be paged out for the next step"
        )
    return None


def _storage_faults(
    problem: Problem, schedule: Schedule, machine: kernel.Machine, done: int
) -> list[tuple[int, str]]:
    room, size = problem.storage_capacity, problem.storage_sizes
    if room is None or size[machine.page_outs > 0].sum() <= room:
        return []
    actions, nodes = schedule._arrays(problem.indexed.ids)
    writes = np.flatnonzero(actions[:done] == PAGE_OUT)
    first_writes = np.sort(writes[np.unique(nodes[writes], return_index=True)[1]])
    step = first_writes[(np.cumsum(size[nodes[first_writes]]) > room).argmax()]
    capacity = format_exact_bytes(room + problem.graph.stored_bytes)
    return [(int(step), f"the storage is over its capacity of {capacity}")]


def _locate(schedule: Schedule, step: int) -> str:
    if step == len(schedule):
        return "At the end"
    return f"Step {step} ({schedule[step].action} {schedule[step].node!r})"
