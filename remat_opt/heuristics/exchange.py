"""Annealing over sequences of runs that page.

A move takes back a rerun or a page-in, and then evicts tensors at the fullest step until all fits again. Each
comes back before its next read: by a page-in, or by a rerun with its missing ancestors. A stall depends on
the whole schedule, so every candidate is timed from start to end.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from remat_opt._support.jit import inner, kernel
from remat_opt.core.graph import Bools, Floats, GraphArrays, Ints
from remat_opt.core.limits import CapMatrix
from remat_opt.core.problem import Prices, Problem
from remat_opt.core.schedule import COMPUTE
from remat_opt.core.tuning import (
    EVICT_FIRST_CHANCE,
    EXCHANGE_REPAIRS,
    FLIP_CHANCE,
    LATENESS,
    LONGEST_EXCHANGE_BURST,
    TWO_CHANCE,
)
from remat_opt.encodings.retiming import MARGINS, Link, Run, new_run, retime
from remat_opt.encodings.runs import first_runs, most_steps, write_steps
from remat_opt.encodings.slack import FULLEST, NONE, READS, Rooms, Slack, Steps, measure, new_slack, rooms_of
from remat_opt.encodings.stored import close_step
from remat_opt.heuristics.chance import State, uniform

# What `_judge` finds. A candidate that breaks a limit is only taken if it breaks it less.
_COUNT, _FULLEST, _OVERFLOW, _BROKEN, _COST, _TIME = _FINDINGS = range(6)


class _Rules(NamedTuple):
    may_rerun: Bools
    may_page: Bools
    is_kept: Bools
    caps: CapMatrix
    storage: float
    storage_sizes: Ints
    prices: Prices
    times: Prices
    rooms: Rooms
    has_channels: bool
    pays_for_stalls: bool
    deadline: float
    lateness_price: float


class _Desk(NamedTuple):
    """Room to work on a candidate."""

    runs: Ints
    findings: Floats
    first: Bools  # by position
    most_steps: Ints  # by run
    steps: Steps
    slack: Slack
    live: Bools  # by tensor
    paged: Bools
    never: Ints
    is_remade: Bools
    burst: Ints
    used: Floats  # by cap
    random: State


class Exchanger:
    """One walk. `best` is the cheapest sequence that it has seen keep every limit, by its own accounting."""

    def __init__(self, problem: Problem, runs: Ints, seed: int, recompute: bool) -> None:
        """Start from `runs`, which need not fit. Their first runs keep their order."""
        graph, limits, tensors = problem.arrays, problem.limits, len(problem.graph)
        self.problem = problem
        self.best: Ints | None = None
        self._rules = _Rules(
            may_rerun=limits.may_rerun & recompute,
            may_page=limits.may_page & ~limits.is_kept,
            is_kept=limits.is_kept,
            caps=limits.matrix,
            storage=math.inf if problem.storage_capacity is None else float(problem.storage_capacity),
            storage_sizes=problem.storage_sizes,
            prices=problem.prices,
            times=Prices(*map(np.nan_to_num, problem.times)),
            rooms=rooms_of(problem, runs[first_runs(problem, runs)]),
            has_channels=problem.rules.channels is not None,
            pays_for_stalls=problem.pays_for_stalls,
            deadline=float(problem.time_cap),
            lateness_price=LATENESS * (problem.base_cost or 1) / (problem.graph.base_cost or 1),
        )
        self._link = Link(problem.durations, problem.rules.channels == 1, min(MARGINS))
        room, steps = 2 * len(runs) + tensors + 100, 3 * int(most_steps(graph)[runs].sum()) + 100
        self._desk = _Desk(
            runs=np.zeros(room, np.int64),
            findings=np.zeros(len(_FINDINGS)),
            first=np.zeros(room, np.bool_),
            most_steps=most_steps(graph),
            steps=Steps(np.zeros(steps, np.int8), np.zeros(steps, np.int64)),
            slack=new_slack(graph, steps),
            live=np.zeros(tensors, np.bool_),
            paged=np.zeros(tensors, np.bool_),
            never=np.full(tensors, NONE, np.int64),
            is_remade=np.zeros(tensors, np.bool_),
            burst=np.zeros(tensors + 1, np.int64),
            used=np.zeros(len(limits.caps)),
            random=np.array([seed], np.uint64),
        )
        self._run = new_run(graph, steps)
        self._current, self._best = np.zeros(room, np.int64), np.zeros(room, np.int64)
        self._current[: len(runs)] = runs
        self._findings, self._best_cost = np.full(len(_FINDINGS), np.inf), np.array([np.inf])
        self._findings[_COUNT] = len(runs)

    @property
    def runs(self) -> Ints:
        return self._current[: int(self._findings[_COUNT])].copy()

    @property
    def best_cost(self) -> float:
        return float(self._best_cost[0])

    @property
    def is_compiled(self) -> bool:
        """The first asking starts the compiler."""
        return _walk.compiled(*self._arguments(0, 0.0)) is not None

    def walk(self, moves: int, temperature: float) -> None:
        """Try some moves at a temperature, which is in units of what a rerun or a page-in now costs."""
        extra = self._findings[_COST] - self.problem.base_cost
        typical = extra / max(self._findings[_COUNT] - self.problem.operation_count, 1)
        if count := _walk(*self._arguments(moves, temperature * typical if typical < np.inf else 0.0)):
            self.best = self._best[:count].copy()

    def _arguments(self, moves: int, temperature: float) -> tuple[Any, ...]:
        tools = self.problem.arrays, self._rules, self._link, self._desk, self._run
        return *tools, self._current, self._findings, self._best, self._best_cost, moves, float(temperature)


@kernel
def _walk(
    graph: GraphArrays,
    rules: _Rules,
    link: Link,
    desk: _Desk,
    run: Run,
    current: Ints,
    held: Floats,
    best: Ints,
    best_cost: Floats,
    moves: int,
    temperature: float,
) -> int:
    """`held` is the findings on `current`. Returns the length of `best`, or 0 if it found no better."""
    found, best_count = desk.findings, 0
    for _ in range(moves):
        found[_COUNT], found[_FULLEST] = held[_COUNT], held[_FULLEST]
        _copy(current, desk.runs, int(held[_COUNT]))
        if held[_COST] < np.inf:
            _disturb(graph, rules, desk, held[_OVERFLOW] > 0)
        first = _judge(graph, rules, desk)
        for _repair in range(EXCHANGE_REPAIRS):
            if first == NONE or found[_OVERFLOW] == 0 or not _evict(graph, rules, desk, int(found[_FULLEST])):
                break
            first = _judge(graph, rules, desk)
        if first == NONE or found[_OVERFLOW] > held[_OVERFLOW]:
            continue
        is_closer = found[_OVERFLOW] < held[_OVERFLOW] or found[_BROKEN] < held[_BROKEN]
        most = _score(rules, held) - temperature * math.log(1 - uniform(desk.random))
        if not is_closer and (found[_BROKEN] > held[_BROKEN] or found[_COST] > most):
            continue
        if rules.has_channels:
            time = retime(graph, link, desk.steps, first, desk.slack, run)
            found[_TIME], found[_COST] = time, time if rules.pays_for_stalls else found[_COST]
        if is_closer or _score(rules, found) <= most:
            _copy(desk.runs, current, int(found[_COUNT]))
            for finding in range(len(found)):
                held[finding] = found[finding]
            is_valid = found[_OVERFLOW] + found[_BROKEN] == 0 and found[_TIME] <= rules.deadline
            if is_valid and found[_COST] < best_cost[0]:
                best_cost[0], best_count = found[_COST], int(found[_COUNT])
                _copy(current, best, best_count)
    return best_count


@inner
def _score(rules: _Rules, findings: Floats) -> float:
    return findings[_COST] + rules.lateness_price * max(0.0, findings[_TIME] - rules.deadline)


@inner
def _copy(source: Ints, target: Ints, count: int) -> None:
    for position in range(count):
        target[position] = source[position]


@inner
def _disturb(graph: GraphArrays, rules: _Rules, desk: _Desk, overflows: bool) -> None:
    count, draw = int(desk.findings[_COUNT]), uniform(desk.random)
    if draw < (0.5 if overflows else EVICT_FIRST_CHANCE):  # spare RAM also hides transfers
        at = int(desk.findings[_FULLEST])
        _evict(graph, rules, desk, at if uniform(desk.random) < 0.5 else int(uniform(desk.random) * count))
        if uniform(desk.random) < 0.5:
            return
    position, run = _take_back(graph, desk)
    operations = len(graph.recomputable)
    if position != NONE and draw > 1 - FLIP_CHANCE:
        tensor = graph.result_start[run] + int(
            uniform(desk.random) * (graph.result_stop[run] - graph.result_start[run])
        )
        _find_resident(graph, desk, position - 1)
        _bring_back(graph, rules, desk, tensor, position, run < operations)
    elif uniform(desk.random) < TWO_CHANCE:
        _take_back(graph, desk)


@inner
def _take_back(graph: GraphArrays, desk: _Desk) -> tuple[int, int]:
    """Remove a rerun or a page-in, so that the copy before it stays. Returns its position, and the run."""
    count = int(desk.findings[_COUNT])
    _mark_first_runs(graph, desk, count)
    left = int(uniform(desk.random) * (count - len(graph.recomputable)))
    for position in range(count):
        if not desk.first[position]:
            if left == 0:
                run = desk.runs[position]
                _remove(desk, position)
                return position, run
            left -= 1
    return NONE, NONE


@inner
def _remove(desk: _Desk, position: int) -> None:
    desk.findings[_COUNT] -= 1
    for later in range(position, int(desk.findings[_COUNT])):
        desk.runs[later] = desk.runs[later + 1]


@inner
def _evict(graph: GraphArrays, rules: _Rules, desk: _Desk, at: int) -> bool:
    """Choose among the tensors that wait through the run at a position. False if there are none."""
    count = int(desk.findings[_COUNT])
    if at >= count:
        return False
    _find_resident(graph, desk, at)
    own, wanted = desk.runs[at], max(-desk.slack.spare[desk.slack.found[FULLEST]], 1)
    for edge in range(graph.input_start[own], graph.input_start[own + 1]):
        desk.slack.next_use[graph.inputs[edge]] = NONE
    for tensor in range(graph.result_start[own], graph.result_stop[own]):
        desk.slack.next_use[tensor] = NONE
    victim, total = NONE, 0.0
    for tensor in range(len(graph.size)):
        may_leave = rules.may_page[tensor] or rules.may_rerun[graph.producer[tensor]]
        if desk.slack.next_use[tensor] != NONE and may_leave and not rules.is_kept[tensor]:
            size = graph.size[tensor]
            weight = math.sqrt(min(size, wanted) / max(size, wanted))  # about the size that is wanted
            total += weight
            victim = tensor if weight > 0 and uniform(desk.random) * total <= weight else victim
    if victim != NONE:
        _bring_back(graph, rules, desk, victim, desk.slack.next_use[victim], uniform(desk.random) < 0.5)
    return victim != NONE


@inner
def _find_resident(graph: GraphArrays, desk: _Desk, at: int) -> None:
    """Set `next_use` to the position that next reads what is resident after a position, or to NONE."""
    count, next_use = int(desk.findings[_COUNT]), desk.slack.next_use
    for tensor in range(len(graph.size)):
        next_use[tensor] = count if graph.output[tensor] else NONE
    for position in range(count - 1, at, -1):
        run = desk.runs[position]
        for tensor in range(graph.result_start[run], graph.result_stop[run]):
            next_use[tensor] = NONE
        for edge in range(graph.input_start[run], graph.input_start[run + 1]):
            next_use[graph.inputs[edge]] = position


@inner
def _bring_back(graph: GraphArrays, rules: _Rules, desk: _Desk, tensor: int, at: int, pages: bool) -> None:
    """Insert runs before a position. Of a rerun's ancestors, some that are not resident come back too."""
    operations, burst, is_remade = len(graph.recomputable), desk.burst, desk.is_remade
    for other in range(len(graph.size)):
        is_remade[other] = False
    burst[0], is_remade[tensor], length, done = tensor, True, 1, 0
    while done < length:
        operation = graph.producer[burst[done]]
        may_page, may_rerun = rules.may_page[burst[done]], rules.may_rerun[operation]
        if not (may_page or may_rerun):
            burst[done] = NONE
        elif may_page and (pages or not may_rerun):
            burst[done] += operations
        else:
            burst[done] = operation
            for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
                source = graph.inputs[edge]
                is_missing = desk.slack.next_use[source] == NONE and not is_remade[source]
                if is_missing and length < LONGEST_EXCHANGE_BURST and uniform(desk.random) < 0.7:
                    burst[length], is_remade[source] = source, True
                    length += 1
        done, pages = done + 1, uniform(desk.random) < 0.3
    if desk.findings[_COUNT] + length > len(desk.runs):
        return
    if uniform(desk.random) < 0.8:
        _drop_later_copies(graph, desk, at)
    for item in range(length):
        if burst[item] != NONE:
            _insert(desk, at, burst[item])


@inner
def _drop_later_copies(graph: GraphArrays, desk: _Desk, position: int) -> None:
    """What comes back sooner than it did need not come back again."""
    while position < desk.findings[_COUNT]:
        tensor = graph.result_start[desk.runs[position]]
        if desk.is_remade[tensor]:
            desk.is_remade[tensor] = False
            _remove(desk, position)
        else:
            position += 1


@inner
def _insert(desk: _Desk, at: int, run: int) -> None:
    """Ancestors are inserted after their readers, and so land before them."""
    for later in range(int(desk.findings[_COUNT]), at, -1):
        desk.runs[later] = desk.runs[later - 1]
    desk.runs[at] = run
    desk.findings[_COUNT] += 1


@inner
def _mark_first_runs(graph: GraphArrays, desk: _Desk, count: int) -> int:
    """Returns the most steps that the runs can take."""
    has_run, steps = desk.slack.has_run, 0
    for operation in range(len(has_run)):
        has_run[operation] = False
    for position in range(count):
        run = desk.runs[position]
        desk.first[position] = run < len(has_run) and not has_run[run]
        if run < len(has_run):
            has_run[run] = True
        steps += desk.most_steps[run]
    return steps


@inner
def _judge(graph: GraphArrays, rules: _Rules, desk: _Desk) -> int:
    """Drop the useless runs, and fill in the findings but for stalls. Returns the first step, or NONE."""
    found, slack, count = desk.findings, desk.slack, int(desk.findings[_COUNT])
    for tensor in range(len(graph.size)):
        desk.live[tensor], desk.paged[tensor] = graph.output[tensor], False
    if len(graph.last_version):
        count = close_step(graph, desk.runs, count, desk.live, desk.paged)
    if _mark_first_runs(graph, desk, count) > len(desk.steps.actions):
        return NONE
    first = write_steps(graph, desk.runs, count, desk.first, desk.never, desk.live, desk.paged, desk.steps)
    found[_OVERFLOW] = measure(graph, rules.times.compute, rules.rooms, desk.steps, first, slack)
    count, read, end = 0, 0, len(desk.steps.actions)
    for step in range(first, end + 1):
        while read < slack.found[READS] and slack.due[read] == step:
            desk.runs[count] = len(graph.recomputable) + slack.read[read]
            count, read = count + 1, read + 1
        if step == slack.found[FULLEST]:
            found[_FULLEST] = count
        if step < end and desk.steps.actions[step] == COMPUTE:
            desk.runs[count] = graph.producer[desk.steps.nodes[step]]
            count += 1
    found[_COUNT] = count
    _add_up(graph, rules, desk, count)
    return first


@inner
def _add_up(graph: GraphArrays, rules: _Rules, desk: _Desk, count: int) -> None:
    operations, caps, has_run = len(graph.recomputable), rules.caps, desk.slack.has_run
    cost = time = stored = broken = 0.0
    for cap in range(len(desk.used)):
        desk.used[cap] = 0.0
    for position in range(count):
        run = desk.runs[position]
        if run < operations:
            cost, time = cost + rules.prices.compute[run], time + rules.times.compute[run]
            is_capped, has_run[run] = not has_run[run], False  # `measure` left them all set
        else:
            tensor = run - operations
            cost, time = cost + rules.prices.page_in[tensor], time + rules.times.page_in[tensor]
            if tensor < len(graph.last_version):  # what is written for it
                tensor = graph.last_version[tensor]
                run = operations + tensor
            is_capped, desk.paged[tensor] = desk.paged[tensor], False
            if is_capped:
                cost, time = cost + rules.prices.page_out[tensor], time + rules.times.page_out[tensor]
                stored += rules.storage_sizes[tensor]
        if is_capped:
            for entry in range(caps.start[run], caps.start[run + 1]):
                desk.used[caps.cap[entry]] += caps.weight[entry]
    for cap in range(len(desk.used)):
        broken += max(0.0, desk.used[cap] - caps.at_most[cap]) / max(caps.at_most[cap], 1e-9)
    broken += max(0.0, stored - rules.storage) / max(rules.storage, 1.0) if stored > rules.storage else 0.0
    desk.findings[_COST], desk.findings[_TIME], desk.findings[_BROKEN] = cost, time, broken
