"""Greedy eviction: follow a sequence of runs, and drop tensors whenever RAM would overflow.

The victim has the lowest cost to bring back / (size x distance to its next use). It comes back when
it is next read, by a page-in or by a burst of reruns. Until then the tensors that the burst starts
from are held, so that whatever is needed can always be made again.
"""

from typing import Any, NamedTuple

import numpy as np

from remat_opt._support.clock import is_overdue
from remat_opt._support.jit import inlined, inner, kernel
from remat_opt.core.graph import Bools, Floats, GraphArrays, Ints
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.core.tuning import CAP_PRICES, PINNED_SHARES, TRANSFER_PRICES
from remat_opt.encodings.runs import first_run_positions, given_runs, is_page_in, schedule_from_runs
from remat_opt.encodings.stored import needed_at_end, starting_away, staying
from remat_opt.heuristics.heap import Heap, least_key, new_heap, pop, put

_NEVER = -1
_RAM, _WRITTEN, _WALK, _STORED, _EFFORT, _NOW, _BEGUN, _CURSOR, _RUN, _IN_BURST, _CROWDED = _COUNTERS = range(
    11
)
_PAUSED, _DONE, _THRASHING = range(3)
_MOST_PASSES = 4  # to settle which stored tensors stay between steps
_SPARE_RUNS = 100_000
_SLICE = 50_000  # the effort between looks at the clock, in edges followed


class _Policy(NamedTuple):
    capacity: Ints  # by position in the program, and for the end
    burst_capacity: Ints
    is_kept: Bools
    storage_capacity: int
    storage_sizes: Ints
    rerun_until: Ints  # by operation: the position of the first update of one of its inputs
    rerun_cost: Floats  # by operation; infinite where it may not be rerun
    page_out_cost: Floats  # by tensor; infinite where it may not be paged
    page_in_cost: Floats
    look_back: bool  # count evicted ancestors into a cost, which keeps bursts short


class _State(NamedTuple):
    resident: Bools
    stored: Bools
    paged: Bools  # comes back by a page-in
    next_read: Ints  # the position in the program
    held_for: Ints  # the earliest and the latest burst that may start from it
    held_until: Ints
    pins: Ints  # reads by the runs now under way
    seen: Ints  # by operation: the last walk that met it
    walk: Ints
    burst: Ints
    victims: Heap  # keys are lower bounds on the scores, and are refreshed when popped
    releases: Heap
    counters: Ints
    written: Ints


def greedy_ways(
    problem: Problem, *, recompute: bool = True, paging: bool = False, repairs: bool = False
) -> list[dict[str, Any]]:
    """The options of `evict_greedily` that are worth trying in turn: none wins on every graph.

    A program that it `repairs` has made its own choice of stored tensors.
    """
    ways: list[dict[str, Any]] = [{}, {"look_back": False}, {"forward_only": True}] if recompute else [{}]
    if recompute and paging:  # either alone may keep a limit that the mix breaks
        ways += [
            {"recompute": False},
            *[{"paging": False}] * (problem.graph.stored_bytes <= problem.capacity),
        ]
    if recompute and paging and problem.rules.channels is not None:
        ways = [*({"transfer_price": price} for price in TRANSFER_PRICES), *ways]
    if any(cap.at_most for cap in problem.limits.caps):
        ways += [{"cap_price": price} for price in CAP_PRICES]
    if paging and problem.graph.stored:
        price = float(problem.rules.channels is not None)
        shares = PINNED_SHARES[-1:] if repairs else PINNED_SHARES
        ways += [{"pinned_share": share, "transfer_price": price} for share in shares]
    return [{"recompute": recompute, "paging": paging, **way} for way in ways]


def evict_greedily(
    problem: Problem,
    program: Ints | None = None,
    *,
    recompute: bool = True,
    paging: bool = False,
    look_back: bool = True,
    forward_only: bool = False,
    cap_price: float = 0.0,
    transfer_price: float = 0.0,
    pinned_share: float | None = None,
) -> Schedule | None:
    """Make `program` (the given order by default) fit. Where no victim is left the schedule overflows.

    `forward_only` reruns no backward operation, which saves a tight budget from bursts that overflow.
    `cap_price` makes a step dearer by its share of the constraints' caps.
    `transfer_price` is the share of a transfer's time that it is expected to stall, on channels.
    `pinned_share` of the RAM that no operation needs holds stored tensors throughout. No others then stay
    between steps.
    Returns None when the evictions thrash, or outlast the solve.
    """
    graph, prices, limits = problem.arrays, problem.prices, problem.limits
    program = given_runs(problem) if program is None else program
    tensors, operations, stored = len(graph.size), problem.operation_count, problem.indexed.stored_count
    if transfer_price:
        price = transfer_price * (problem.base_cost or 1) / (problem.graph.base_cost or 1)
        _, writes, reads = problem.durations
        prices = prices._replace(
            page_out=prices.page_out + price * writes, page_in=prices.page_in + price * reads
        )
    # Free operations still cost a little, so that short bursts win ties.
    least = 1e-9 * (problem.base_cost or 1) / operations
    room = problem.storage_capacity
    may_rerun = limits.may_rerun & recompute
    if forward_only:
        may_rerun &= np.array([not node.backward for node in problem.graph.operations])
    surcharge = cap_price * (problem.base_cost or 1) * np.nan_to_num(limits.pressure, posinf=0)
    is_kept = limits.is_kept | _most_read(problem, pinned_share) if pinned_share else limits.is_kept
    page_out_cost = np.where(
        limits.may_page & ~is_kept & paging, prices.page_out + surcharge[operations:], np.inf
    )
    page_out_cost[:stored] = page_out_cost[graph.last_version]  # once one is dropped, that must be written
    policy = _Policy(
        **_by_position(problem, program),
        is_kept=is_kept,
        storage_capacity=int(graph.size.sum()) if room is None else min(room, int(graph.size.sum())),
        storage_sizes=problem.storage_sizes,
        rerun_cost=np.where(may_rerun, prices.compute + least + surcharge[:operations], np.inf),
        page_out_cost=page_out_cost,
        page_in_cost=prices.page_in + least if paging else np.full(tensors, np.inf),
        look_back=look_back,
    )
    if not (paging and stored):
        runs = _made_to_fit(problem, policy, program)
    else:
        away = staying(problem, program) & ~is_kept[:stored] & (pinned_share is not None)
        runs = _made_to_repeat(problem, policy, starting_away(problem, program, away))
    return None if runs is None else schedule_from_runs(problem, runs)


def _most_read(problem: Problem, share: float) -> Bools:
    """By tensor: the versions of the stored tensors that gain most by staying, in a share of the spare RAM.

    Of equals, those used last are chosen, since nothing is left to hide their transfers behind.
    """
    indexed, chosen = problem.indexed, []
    room = share * (problem.capacity - indexed.least_ram)

    def gain(tensor: int) -> tuple[int, int]:
        readers = indexed.readers_of[tensor]
        return len(readers) + (indexed.last_version[tensor] != tensor), readers[-1]

    for tensor in sorted(range(indexed.stored_count), key=gain, reverse=True):
        if indexed.size[tensor] <= room:
            chosen.append(tensor)
            room -= indexed.size[tensor]
    return np.isin(indexed.home, chosen)


def _by_position(problem: Problem, program: Ints) -> dict[str, Any]:
    """The parts of a policy that depend on where the first runs are."""
    limits, indexed = problem.limits, problem.indexed
    first_run_at = first_run_positions(problem, program) if limits.phases or indexed.replaced else program
    capacity, burst_capacity = limits.capacities(problem.capacity, first_run_at, len(program) + 1)
    rerun_until = np.append(first_run_at[: problem.operation_count], [len(program)] * 2)[indexed.rerun_before]
    return {"capacity": capacity, "burst_capacity": burst_capacity, "rerun_until": rerun_until}


def _made_to_repeat(problem: Problem, policy: _Policy, program: Ints) -> Ints | None:
    """A stored tensor stays between steps if it survives until its first read, and again until the end.

    Each pass gives up on those that did not, which leaves their room to the others.
    """
    graph, count = problem.arrays, problem.operation_count
    for _ in range(_MOST_PASSES):
        fitted = _made_to_fit(problem, policy._replace(**_by_position(problem, program)), program)
        if fitted is None:
            return None
        runs, stays = fitted, staying(problem, fitted)
        lost = staying(problem, program) & ~stays
        closing = runs[np.flip(np.logical_and.accumulate(np.flip(is_page_in(problem, runs))))] - count
        late = stays & np.isin(graph.last_version, closing)
        if not (lost.any() or late.any()):
            break
        program = starting_away(problem, program, lost if lost.any() else late)
    return starting_away(problem, runs, late)


def _made_to_fit(problem: Problem, policy: _Policy, program: Ints) -> Ints | None:
    graph, tensors, operations = problem.arrays, len(problem.graph), problem.operation_count
    outputs = np.array(needed_at_end(problem, program), np.int64)
    state = _State(
        resident=np.zeros(tensors, np.bool_),
        stored=np.zeros(tensors, np.bool_),
        paged=np.zeros(tensors, np.bool_),
        next_read=np.full(tensors, _NEVER, np.int64),
        held_for=np.full(tensors, _NEVER, np.int64),
        held_until=np.full(tensors, _NEVER, np.int64),
        pins=np.zeros(tensors, np.int64),
        seen=np.zeros(operations, np.int64),
        walk=np.zeros(operations, np.int64),
        burst=np.zeros(operations, np.int64),
        victims=new_heap(tensors),
        releases=new_heap(tensors),
        counters=np.zeros(len(_COUNTERS), np.int64),
        written=np.empty(8 * len(program) + _SPARE_RUNS, np.int64),
    )
    state.stored[program[program >= operations] - operations] = True
    at_home = np.flatnonzero(state.stored[: len(graph.last_version)])
    state.paged[at_home] = state.stored[graph.last_version[at_home]] = True
    state.next_read[outputs] = len(program)
    state.counters[_STORED] = policy.storage_sizes[state.stored].sum()
    touched = graph.result_stop - graph.result_start + np.diff(graph.input_start)
    later_reads = np.empty(touched[program].sum(), np.int64)
    queue = new_heap(operations)
    while (ending := _follow(graph, policy, state, program, outputs, later_reads, queue)) == _PAUSED:
        if is_overdue():
            break
    return state.written[: state.counters[_WRITTEN]] if ending == _DONE else None


@kernel
def _follow(
    graph: GraphArrays,
    policy: _Policy,
    state: _State,
    program: Ints,
    outputs: Ints,
    later_reads: Ints,
    queue: Heap,
) -> int:
    """Carry on for one slice. Each turn of the loop starts a run, or tries one victim for it."""
    counters = state.counters
    if counters[_BEGUN] == 0:
        _find_later_reads(graph, program, state.next_read, later_reads)
    counters[_EFFORT] = 0
    while counters[_EFFORT] < _SLICE:
        now = counters[_NOW]
        own = program[now] if now < len(program) else _NEVER
        if counters[_BEGUN] == now:
            counters[_BEGUN] += 1
            _queue_burst(graph, state, outputs if own == _NEVER else _inputs(graph, own), queue)
            while least_key(state.releases) <= now:
                _release(graph, state, pop(state.releases), now)
        if not counters[_CROWDED]:
            counters[_IN_BURST] = queue.items[0]
            counters[_RUN] = pop(queue) if counters[_IN_BURST] else own
        run = counters[_RUN]
        needs = outputs if run == _NEVER else _inputs(graph, run)
        if not counters[_CROWDED] and not _start(graph, state, run, needs):
            return _THRASHING
        capacity = policy.burst_capacity[now] if counters[_IN_BURST] else policy.capacity[now]
        counters[_CROWDED] = int(_makes_room(graph, policy, state, run, needs, now, capacity))
        counters[_EFFORT] += 5
        if counters[_CROWDED]:
            continue
        if run == _NEVER:
            return _DONE
        if not counters[_IN_BURST]:
            _note_next_reads(graph, state, run, later_reads)
            counters[_NOW] += 1
        _finish(graph, state, run, now)
    return _PAUSED


@inlined
def _inputs(graph: GraphArrays, run: int) -> Ints:
    return graph.inputs[graph.input_start[run] : graph.input_start[run + 1]]


@inner
def _find_later_reads(graph: GraphArrays, program: Ints, next_read: Ints, later_reads: Ints) -> None:
    """For the results and then the inputs of each run, the next read that the same copy serves."""
    cursor = len(later_reads)
    for position in range(len(program) - 1, -1, -1):
        run = program[position]
        for edge in range(graph.input_start[run + 1] - 1, graph.input_start[run] - 1, -1):
            cursor -= 1
            later_reads[cursor] = next_read[graph.inputs[edge]]
            next_read[graph.inputs[edge]] = position
        for tensor in range(graph.result_stop[run] - 1, graph.result_start[run] - 1, -1):
            cursor -= 1
            later_reads[cursor] = next_read[tensor]
            next_read[tensor] = _NEVER


@inner
def _queue_burst(graph: GraphArrays, state: _State, needs: Ints, queue: Heap) -> None:
    """Queue the reruns that `needs` takes, and pin all that is read."""
    count = visited = 0
    while True:
        for tensor in needs:
            state.pins[tensor] += 1
            operation = graph.producer[tensor]
            if not state.resident[tensor] and not state.paged[tensor] and queue.place[operation] == 0:
                put(queue, operation, float(operation))
                state.burst[count] = operation
                count += 1
        if visited == count:
            return
        needs = _inputs(graph, state.burst[visited])
        visited += 1


@inner
def _note_next_reads(graph: GraphArrays, state: _State, run: int, later_reads: Ints) -> None:
    for tensor in range(graph.result_start[run], graph.result_stop[run]):
        state.next_read[tensor] = later_reads[state.counters[_CURSOR]]
        state.counters[_CURSOR] += 1
    for tensor in _inputs(graph, run):
        state.next_read[tensor] = later_reads[state.counters[_CURSOR]]
        state.counters[_CURSOR] += 1


@inner
def _start(graph: GraphArrays, state: _State, run: int, needs: Ints) -> bool:
    """Write a run down after the page-ins that it needs. False when thrashing."""
    counters = state.counters
    if counters[_WRITTEN] + len(needs) >= len(state.written):
        return False
    counters[_EFFORT] += 3 * len(needs)
    for tensor in needs:
        if not state.resident[tensor]:
            _admit(graph, state, tensor)
            state.written[counters[_WRITTEN]] = len(graph.recomputable) + tensor
            counters[_WRITTEN] += 1
    if run != _NEVER:
        state.written[counters[_WRITTEN]] = run
        counters[_WRITTEN] += 1
        for tensor in range(graph.result_start[run], graph.result_stop[run]):
            state.pins[tensor] += 1
            if not state.resident[tensor]:
                _admit(graph, state, tensor)
    return True


@inner
def _makes_room(
    graph: GraphArrays, policy: _Policy, state: _State, run: int, needs: Ints, now: int, capacity: int
) -> bool:
    """Try one victim. False once the run fits, or none is left."""
    start = stop = extra = 0
    if run != _NEVER:
        start, stop, extra = graph.result_start[run], graph.result_stop[run], graph.workspace[run]
    if state.counters[_RAM] + extra <= capacity:
        return False
    if not state.victims.items[0]:
        return _page_pinned(graph, policy, state, needs, start, stop)
    _try_victim(graph, policy, state, pop(state.victims), now)
    return True


@inner
def _admit(graph: GraphArrays, state: _State, tensor: int) -> None:
    state.resident[tensor] = True
    state.counters[_RAM] += graph.size[tensor]


@inner
def _drop(graph: GraphArrays, state: _State, tensor: int) -> None:
    state.resident[tensor] = False
    state.counters[_RAM] -= graph.size[tensor]


@inner
def _finish(graph: GraphArrays, state: _State, run: int, now: int) -> None:
    for tensor in _inputs(graph, run):
        state.pins[tensor] -= 1
        _release(graph, state, tensor, now)
    for tensor in range(graph.result_start[run], graph.result_stop[run]):
        state.pins[tensor] -= 1
        _release(graph, state, tensor, now)


@inner
def _release(graph: GraphArrays, state: _State, tensor: int, now: int) -> None:
    """Free a tensor that nothing waits for, or else make it a candidate victim."""
    if state.resident[tensor] and state.pins[tensor] == 0 and graph.size[tensor] > 0:
        if state.next_read[tensor] == _NEVER and state.held_until[tensor] <= now:
            _drop(graph, state, tensor)
        else:
            put(state.victims, tensor, 0.0)


@inner
def _try_victim(graph: GraphArrays, policy: _Policy, state: _State, tensor: int, now: int) -> None:
    """Evict the tensor if its score is still the lowest, and otherwise put it back under that score."""
    if not state.resident[tensor] or state.pins[tensor]:
        return
    if policy.is_kept[tensor] and state.next_read[tensor] != _NEVER:
        return
    returns = state.held_until[tensor] if state.next_read[tensor] == _NEVER else state.next_read[tensor]
    next_use = min(returns, state.held_for[tensor]) if state.held_for[tensor] > now else returns
    relief = float(graph.size[tensor]) * max(next_use - now, 1)
    rival = least_key(state.victims) * relief
    paging = _paging_cost(graph, policy, state, tensor)
    # Looking a few times past the rival keeps a costly tensor from being scored again and again.
    rerunning = _burst_cost(graph, policy, state, tensor, min(paging, 4 * rival))
    cost = min(paging, rerunning)
    if cost == np.inf:
        return
    if cost > rival * 1.001:
        put(state.victims, tensor, cost / relief)
    elif paging <= rerunning:
        _page_out(graph, policy, state, tensor)
    else:
        state.paged[tensor] = False
        _hold_ancestors(graph, state, tensor, now, returns)
        _drop(graph, state, tensor)


@inner
def _paging_cost(graph: GraphArrays, policy: _Policy, state: _State, tensor: int) -> float:
    if state.stored[tensor]:
        return policy.page_in_cost[tensor]
    if state.counters[_STORED] + policy.storage_sizes[tensor] > policy.storage_capacity:
        return np.inf
    return policy.page_out_cost[tensor] + policy.page_in_cost[tensor]


@inner
def _page_out(graph: GraphArrays, policy: _Policy, state: _State, tensor: int) -> None:
    if not state.stored[tensor]:
        state.counters[_STORED] += policy.storage_sizes[tensor]
    if tensor < len(graph.last_version):
        state.stored[graph.last_version[tensor]] = True
    state.stored[tensor] = state.paged[tensor] = True
    _drop(graph, state, tensor)


@inner
def _page_pinned(
    graph: GraphArrays, policy: _Policy, state: _State, needs: Ints, start: int, stop: int
) -> bool:
    """As a last resort, page out a tensor that only a later run of this burst reads."""
    if policy.page_in_cost[0] == np.inf:
        return False
    state.counters[_EFFORT] += len(graph.size)
    for tensor in range(len(graph.size)):
        if state.resident[tensor] and graph.size[tensor] and not start <= tensor < stop:
            in_use = False
            for need in needs:
                in_use |= need == tensor
            if not in_use and _paging_cost(graph, policy, state, tensor) < np.inf:
                _page_out(graph, policy, state, tensor)
                return True
    return False


@inner
def _start_walk(graph: GraphArrays, state: _State, tensor: int) -> int:
    state.counters[_WALK] += 1
    state.walk[0] = graph.producer[tensor]
    return 1


@inner
def _walk_to(graph: GraphArrays, state: _State, tensor: int, pending: int) -> int:
    operation = graph.producer[tensor]
    if state.seen[operation] == state.counters[_WALK]:
        return pending
    state.seen[operation] = state.counters[_WALK]
    state.walk[pending] = operation
    return pending + 1


@inner
def _burst_cost(graph: GraphArrays, policy: _Policy, state: _State, tensor: int, limit: float) -> float:
    """The cost of making a tensor again; the walk stops once that passes `limit`."""
    cost, pending = 0.0, _start_walk(graph, state, tensor)
    needed_until = max(state.next_read[tensor], state.held_until[tensor])
    while pending and cost <= limit and cost < np.inf:
        pending -= 1
        operation = state.walk[pending]
        cost += policy.rerun_cost[operation] if needed_until <= policy.rerun_until[operation] else np.inf
        state.counters[_EFFORT] += 1 + graph.input_start[operation + 1] - graph.input_start[operation]
        for source in _inputs(graph, operation):
            if state.resident[source] or (state.next_read[source] != _NEVER and not policy.look_back):
                continue
            if state.paged[source]:
                cost += policy.page_in_cost[source]
            else:
                pending = _walk_to(graph, state, source, pending)
    return cost


@inner
def _hold_ancestors(graph: GraphArrays, state: _State, tensor: int, now: int, until: int) -> None:
    pending = _start_walk(graph, state, tensor)
    while pending:
        pending -= 1
        for source in _inputs(graph, state.walk[pending]):
            state.counters[_EFFORT] += 1
            if state.resident[source] or state.paged[source] or state.next_read[source] != _NEVER:
                if not now < state.held_for[source] < until:
                    state.held_for[source] = until
                if until > state.held_until[source]:
                    state.held_until[source] = until
                    put(state.releases, source, float(until))
            else:
                pending = _walk_to(graph, state, source, pending)
