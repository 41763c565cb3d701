"""Spending a schedule's spare RAM to hide its transfers behind its compute.

Writes go out whenever their channel would be idle, the first to be evicted first. An evicted tensor lingers
until it is written. Reads start early enough to arrive on time, as far as the RAM allows.
"""

from typing import NamedTuple

import numpy as np

from remat_opt._support.jit import inner, kernel
from remat_opt.core.graph import Floats, GraphArrays, Ints
from remat_opt.core.problem import Prices, Problem
from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN, PAGE_OUT
from remat_opt.encodings.slack import NONE, READS, WRITES, Rooms, Slack, Steps, measure, new_slack, rooms_of

# How many times slower than stated a transfer may be, and still be hidden where there is RAM for that.
MARGINS = (2.0, 1.0)
_ABSENT, _RESIDENT, _LINGERING = range(3)
_NOW, _WRITING, _READING = range(3)
_EMITTED, _EXTRA, _NEXT_READ, _NEXT_WRITE, _OLDEST, _NEWEST = _COUNTERS = range(6)
_LOOKAHEAD = 64  # writes, for one whose tensor has been made


class Link(NamedTuple):
    durations: Prices
    is_shared: bool
    margin: float


class Run(NamedTuple):
    """The state of the retimed steps so far."""

    steps: Steps
    clocks: Floats
    counters: Ints  # _EXTRA is the bytes that linger, or have been read early
    # by tensor
    state: Ints
    arrives: Floats
    written: Floats  # when; NONE before the write is issued
    leaves: Floats  # when it stops lingering, if nothing needs its room before
    # by read
    issue: Ints  # the step before which it is to start; NONE once it has
    latest: Floats
    unreserved: Ints  # by step: the spare bytes that no early read counts on
    lingering: Ints  # a queue of tensors


def new_run(graph: GraphArrays, steps: int) -> Run:
    tensors = len(graph.size)
    return Run(
        steps=Steps(np.zeros(steps, np.int8), np.zeros(steps, np.int64)),
        clocks=np.zeros(3),
        counters=np.zeros(len(_COUNTERS), np.int64),
        state=np.zeros(tensors, np.int64),
        arrives=np.zeros(tensors),
        written=np.zeros(tensors),
        leaves=np.zeros(tensors),
        issue=np.zeros(steps, np.int64),
        latest=np.zeros(steps),
        unreserved=np.zeros(steps + 1, np.int64),
        lingering=np.zeros(steps, np.int64),
    )


def retimed(problem: Problem, steps: Steps, order: Ints) -> Steps:
    """The same computations, whose first runs are in `order`. No step goes over the budget that did not."""
    graph, count, rooms = problem.arrays, len(steps.actions), rooms_of(problem, order)
    best, least = steps, np.inf
    for margin in MARGINS:
        link, run = Link(problem.durations, problem.rules.channels == 1, margin), new_run(graph, count)
        time = _measure_and_retime(graph, link, rooms, steps, new_slack(graph, count), run)
        if time < least * (1 - 1e-12):
            emitted = run.counters[_EMITTED]
            best, least = Steps(run.steps.actions[:emitted], run.steps.nodes[:emitted]), time
    # A tensor that lingered until it was needed again has been written for nothing.
    read = best.nodes[best.actions == PAGE_IN]
    wanted = np.append(read, graph.last_version[read[read < len(graph.last_version)]])
    is_useful = (best.actions != PAGE_OUT) | np.isin(best.nodes, wanted)
    return Steps(best.actions[is_useful], best.nodes[is_useful])


@kernel
def _measure_and_retime(
    graph: GraphArrays, link: Link, rooms: Rooms, steps: Steps, slack: Slack, run: Run
) -> float:
    measure(graph, link.durations.compute, rooms, steps, 0, slack)
    return retime(graph, link, steps, 0, slack, run)


@inner
def retime(graph: GraphArrays, link: Link, steps: Steps, first: int, slack: Slack, run: Run) -> float:
    """Write the steps from `first` on, which `slack` has measured, into `run`. Returns their time."""
    end, clocks = len(steps.actions), run.clocks
    clocks[_NOW] = clocks[_WRITING] = clocks[_READING] = 0.0
    for counter in range(len(run.counters)):
        run.counters[counter] = 0
    for tensor in range(len(graph.size)):
        run.state[tensor], run.arrives[tensor], run.written[tensor] = _ABSENT, 0.0, NONE
    for tensor in range(len(graph.last_version)):
        run.written[tensor] = 0.0
    _plan_reads(graph, link, steps, first, slack, run)
    due = 0  # the first read that is due later
    for step in range(first, end + 1):
        if step == end or steps.actions[step] == COMPUTE:
            while due < slack.found[READS] and slack.due[due] == step:
                if run.issue[due] == NONE:
                    run.counters[_EXTRA] -= graph.size[slack.read[due]]
                due += 1
            operation = NONE if step == end else graph.producer[steps.nodes[step]]
            _prepare(graph, link, slack, run, step, operation)
            if operation != NONE:
                _compute(graph, link, slack, run, step, operation)
        elif steps.actions[step] == FREE:
            _let_go(graph, run, steps.nodes[step], slack.evicts[step])
    if len(graph.last_version):
        _write_back(graph, link, slack, run)
    return max(clocks[_NOW], clocks[_WRITING], clocks[_READING])


@inner
def _write_back(graph: GraphArrays, link: Link, slack: Slack, run: Run) -> None:
    """At the end, write the last versions that the next step will read from storage."""
    for tensor in range(len(graph.last_version)):
        if slack.evicted[tensor] != NONE and run.written[graph.last_version[tensor]] == NONE:
            _write(link, run, graph.last_version[tensor])
    _make_room(graph, link, run, -1, True)


@inner
def _plan_reads(graph: GraphArrays, link: Link, steps: Steps, first: int, slack: Slack, run: Run) -> None:
    """Reads keep their order, and each reserves its RAM from when it starts until it is due."""
    latest, previous = np.inf, first
    for read in range(slack.found[READS] - 1, -1, -1):
        latest = min(latest, slack.time[slack.due[read]])
        latest -= link.margin * link.durations.page_in[slack.read[read]]
        run.latest[read] = latest
    for step in range(first, len(steps.actions)):
        run.unreserved[step] = slack.spare[step]
    for read in range(slack.found[READS]):
        size, issue = graph.size[slack.read[read]], slack.due[read]
        for step in range(issue - 1, max(slack.gone[read], previous - 1), -1):
            if steps.actions[step] == COMPUTE:
                if run.unreserved[step] < size or slack.time[issue] <= run.latest[read]:
                    break
                run.unreserved[step] -= size
                issue = step
        run.issue[read] = previous = issue


@inner
def _prepare(graph: GraphArrays, link: Link, slack: Slack, run: Run, step: int, operation: int) -> None:
    """Start the reads that are due, make room for the step, and start the early reads that then fit."""
    counters, reads, spare = run.counters, slack.found[READS], max(slack.spare[step], 0)
    read = counters[_NEXT_READ]
    while read < reads and run.issue[read] <= step:
        tensor = slack.read[read]
        if run.issue[read] != NONE and run.state[tensor] == _LINGERING:
            run.state[tensor], run.issue[read] = _RESIDENT, NONE
            counters[_EXTRA] -= graph.size[tensor] if slack.due[read] == step else 0
        read += 1
    not_yet_taken = 0
    if operation != NONE:
        not_yet_taken = graph.workspace[operation]
        for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
            not_yet_taken += graph.size[tensor]
    _make_room(graph, link, run, spare + not_yet_taken, True)
    while counters[_NEXT_READ] < reads and slack.due[counters[_NEXT_READ]] <= step:
        _start_next_read(link, slack, run)
    _make_room(graph, link, run, spare, True)
    while counters[_NEXT_READ] < reads and run.issue[counters[_NEXT_READ]] <= step:
        read = counters[_NEXT_READ]
        size = 0 if run.issue[read] == NONE else graph.size[slack.read[read]]
        _make_room(graph, link, run, spare - size, False)
        if counters[_EXTRA] + size > spare:
            break
        counters[_EXTRA] += size
        _start_next_read(link, slack, run)


@inner
def _compute(graph: GraphArrays, link: Link, slack: Slack, run: Run, step: int, operation: int) -> None:
    """With enough writes before it to keep their channel busy until it ends."""
    start = run.clocks[_NOW]
    for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
        start = max(start, run.arrives[graph.inputs[edge]])
    end, write = start + link.durations.compute[operation], run.counters[_NEXT_WRITE]
    last = min(write + _LOOKAHEAD, slack.found[WRITES])
    while write < last and run.clocks[_WRITING] < end:
        tensor = slack.writes[write]
        if slack.made[tensor] < step:
            if run.written[tensor] == NONE and run.state[tensor] != _ABSENT:
                _write(link, run, tensor)
            if write == run.counters[_NEXT_WRITE]:
                run.counters[_NEXT_WRITE] += 1
                last = min(last + 1, slack.found[WRITES])
        write += 1
    _emit(run, COMPUTE, graph.result_start[operation])
    run.clocks[_NOW] = end
    for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
        run.state[tensor] = _RESIDENT


@inner
def _let_go(graph: GraphArrays, run: Run, tensor: int, comes_back: bool) -> None:
    if comes_back and (run.written[tensor] == NONE or run.leaves[tensor] > run.clocks[_NOW]):
        run.state[tensor], run.lingering[run.counters[_NEWEST]] = _LINGERING, tensor
        run.counters[_NEWEST] += 1
        run.counters[_EXTRA] += graph.size[tensor]
    else:
        _free(run, tensor)


@inner
def _make_room(graph: GraphArrays, link: Link, run: Run, room: int, may_wait: bool) -> None:
    """Free lingering tensors, oldest first: those whose time has come, and others until the rest fit."""
    counters = run.counters
    while counters[_OLDEST] < counters[_NEWEST]:
        tensor, now = run.lingering[counters[_OLDEST]], run.clocks[_NOW]
        if run.state[tensor] == _LINGERING:
            is_written = 0 <= run.written[tensor] <= now
            is_in_the_way = counters[_EXTRA] > room and (may_wait or is_written)
            if not (is_in_the_way or (is_written and run.leaves[tensor] <= now)):
                return
            if run.written[tensor] == NONE:
                _write(link, run, tensor)
            counters[_EXTRA] -= graph.size[tensor]
            _free(run, tensor)
        counters[_OLDEST] += 1


@inner
def _start_next_read(link: Link, slack: Slack, run: Run) -> None:
    read, clocks = run.counters[_NEXT_READ], run.clocks
    run.counters[_NEXT_READ] += 1
    if run.issue[read] != NONE:
        tensor = slack.read[read]
        run.issue[read], run.state[tensor] = NONE, _RESIDENT
        end = max(clocks[_NOW], clocks[_READING]) + link.durations.page_in[tensor]
        run.arrives[tensor] = clocks[_READING] = end
        clocks[_WRITING] = end if link.is_shared else clocks[_WRITING]
        _emit(run, PAGE_IN, tensor)


@inner
def _write(link: Link, run: Run, tensor: int) -> None:
    clocks = run.clocks
    end = max(clocks[_NOW], clocks[_WRITING]) + link.durations.page_out[tensor]
    run.written[tensor] = clocks[_WRITING] = end
    run.leaves[tensor] = clocks[_NOW] + link.margin * (end - clocks[_NOW])
    clocks[_READING] = end if link.is_shared else clocks[_READING]
    _emit(run, PAGE_OUT, tensor)


@inner
def _free(run: Run, tensor: int) -> None:
    run.clocks[_NOW] = max(run.clocks[_NOW], run.written[tensor])
    run.state[tensor] = _ABSENT
    _emit(run, FREE, tensor)


@inner
def _emit(run: Run, action: int, tensor: int) -> None:
    at = run.counters[_EMITTED]
    run.steps.actions[at], run.steps.nodes[at] = action, tensor
    run.counters[_EMITTED] += 1
