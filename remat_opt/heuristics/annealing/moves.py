"""The annealer's moves. Each edits the board and leaves a valid sequence, which may overflow."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from remat_opt._support.jit import inner
from remat_opt.core.graph import GraphArrays, Ints
from remat_opt.heuristics.annealing.board import (
    ADD,
    EDITS,
    EMPTY,
    MOST_EDITS,
    REMOVE,
    SUSPECTS,
    Board,
    edit,
    first_slot,
    has_room,
    is_read,
    place_of,
)
from remat_opt.heuristics.annealing.excess import Profile
from remat_opt.heuristics.chance import uniform

_NONE = -1
_REPEAT = -2.0  # as a chain's eagerness: rerun just the ancestors that this move removed


class Mover(NamedTuple):
    random: NDArray[np.uint64]  # the generator's state, as an array of one
    reorder: bool
    grouping: float  # how often the runs are laid out in groups
    earlier: Ints  # by operation: the one whose first run must come before its own, or -1
    later: Ints
    outputs: Ints
    pending: Ints  # the operations that a chain has yet to place


@inner
def _below(mover: Mover, count: int) -> int:
    return int(uniform(mover.random) * count)


@inner
def _nearby(mover: Mover, slot: int, slots: int) -> int:
    """A slot at a distance of any order of magnitude."""
    distance = int(2 * (slots / 2) ** (uniform(mover.random) ** 1.5))
    return min(max(slot + (distance if uniform(mover.random) < 0.5 else -distance), 0), slots - 1)


@inner
def try_move(graph: GraphArrays, board: Board, profile: Profile, mover: Mover) -> None:
    """Make a random move; it may turn out to edit nothing."""
    slots = len(board.operation_at)
    board.counters[EDITS] = board.counters[SUSPECTS] = profile.changes[0] = 0
    kind, slot = uniform(mover.random), _below(mover, slots)
    if mover.reorder and uniform(mover.random) < 0.7:
        _shift(graph, board, profile, mover, _run_from(board, slot))
    elif kind < 0.3:
        _rerun_for(graph, board, profile, mover, _run_from(board, slot))
    else:
        slot = _rerun_from(graph, board, mover, slot)
        if slot == _NONE:
            return
        if kind < 0.5:
            _shift(graph, board, profile, mover, slot)
        else:
            operation = board.operation_at[slot]
            edit(graph, board, profile, slot, operation, REMOVE)
            _sweep(graph, board, profile, mover)
            if kind < 0.65:
                _rerun_for(graph, board, profile, mover, _run_from(board, _nearby(mover, slot, slots)))
            elif kind < 0.8:
                _place_chain(graph, board, profile, mover, operation, _nearby(mover, slot, slots), _REPEAT)
    _sweep(graph, board, profile, mover)


@inner
def _run_from(board: Board, slot: int) -> int:
    """The first slot from here on that holds a run, or the last slot."""
    while slot < len(board.operation_at) - 1 and board.operation_at[slot] == EMPTY:
        slot += 1
    return slot


@inner
def _rerun_from(graph: GraphArrays, board: Board, mover: Mover, slot: int) -> int:
    """The slot of a random rerun, if a few tries find one."""
    for _ in range(48):
        operation = board.operation_at[slot]
        if operation != EMPTY and first_slot(graph, board, operation) != slot:
            return slot
        slot = _below(mover, len(board.operation_at))
    return _NONE


@inner
def _rerun_for(graph: GraphArrays, board: Board, profile: Profile, mover: Mover, reader: int) -> None:
    """Rerun one of a run's inputs, so that it need not be resident since its last use."""
    operation = board.operation_at[reader]
    is_end = operation == EMPTY
    count = len(mover.outputs) if is_end else graph.input_start[operation + 1] - graph.input_start[operation]
    best, since, relief = _NONE, 0, 0.0
    for _ in range(min(count, 1 + _below(mover, 4))):
        index = _below(mover, count)
        tensor = mover.outputs[index] if is_end else graph.inputs[graph.input_start[operation] + index]
        last_use = board.events[place_of(board, tensor, reader) - 1] >> 1
        idle = float(graph.size[tensor]) * (reader - _run_from(board, last_use + 1))
        if idle > relief and graph.recomputable[graph.producer[tensor]]:
            best, since, relief = tensor, last_use, idle
    if best != _NONE:
        slot = reader if uniform(mover.random) < 0.6 else reader - _below(mover, reader - since)
        eagerness = 2 * uniform(mover.random) - 0.7
        _place_chain(graph, board, profile, mover, graph.producer[best], slot, eagerness)


@inner
def _place_chain(
    graph: GraphArrays,
    board: Board,
    profile: Profile,
    mover: Mover,
    operation: int,
    slot: int,
    eagerness: float,
) -> None:
    """Rerun an operation before a slot, and before that some of the ancestors that are not resident there."""
    pending, count = mover.pending, 1
    pending[0] = operation
    # Long chains are dear to try, so a chain of k reruns is allowed about 2 times in k.
    spare = (
        len(pending) - 1
        if eagerness == _REPEAT
        else min(int(2 / (uniform(mover.random) + 0.01)) - 1, len(pending) - 1)
    )
    while count:
        count -= 1
        operation = pending[count]  # the latest in the given order, so readers are placed first
        slot -= 1
        while slot >= 0 and board.operation_at[slot] != EMPTY:
            slot -= 1
        if slot <= first_slot(graph, board, operation) or not has_room(graph, board, operation):
            return
        for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
            tensor = graph.inputs[edge]
            parent = graph.producer[tensor]
            if is_read(board, tensor, place_of(board, tensor, slot)) or not graph.recomputable[parent]:
                continue
            wanted = (
                _was_removed(board, parent) if eagerness == _REPEAT else uniform(mover.random) < eagerness
            )
            if wanted and spare:
                count, spare = _insert_sorted(pending, count, parent), spare - 1
        edit(graph, board, profile, slot, operation, ADD)


@inner
def _was_removed(board: Board, operation: int) -> bool:
    found = False
    for index in range(board.counters[EDITS]):
        found |= board.edits[index, 1] == operation and board.edits[index, 2] == 0
    return found


@inner
def _insert_sorted(items: Ints, count: int, item: int) -> int:
    place = 0
    while place < count and items[place] < item:
        place += 1
    if place < count and items[place] == item:
        return count
    for index in range(count, place, -1):
        items[index] = items[index - 1]
    items[place] = item
    return count + 1


@inner
def _shift(graph: GraphArrays, board: Board, profile: Profile, mover: Mover, slot: int) -> None:
    """Move a run between the runs that make its inputs and those that read its results."""
    operation, end = board.operation_at[slot], len(board.operation_at) - 1
    if operation == EMPTY or not has_room(graph, board, operation):
        return
    low, high = -1, end
    for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
        place = place_of(board, graph.inputs[edge], slot) - 1
        while not board.events[place] & 1:
            place -= 1
        low = max(low, board.events[place] >> 1)
    for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
        place = place_of(board, tensor, slot)
        if place > board.event_start[tensor]:
            low = max(low, board.events[place - 1] >> 1)
        if place + 1 < board.event_stop[tensor]:
            high = min(high, board.events[place + 1] >> 1)
    if mover.earlier[operation] != _NONE:
        low = max(low, first_slot(graph, board, mover.earlier[operation]))
    if mover.later[operation] != _NONE:
        high = min(high, first_slot(graph, board, mover.later[operation]))

    choice = uniform(mover.random)
    target = (
        low + 1 if choice < 0.15 else high - 1 if choice < 0.3 else low + 1 + _below(mover, high - low - 1)
    )
    step = 1 if target < slot else -1
    while target != slot and board.operation_at[target] != EMPTY:
        target += step
    if target != slot:
        edit(graph, board, profile, target, operation, ADD)  # first, so that every read stays served
        edit(graph, board, profile, slot, operation, REMOVE)


@inner
def _sweep(graph: GraphArrays, board: Board, profile: Profile, mover: Mover) -> None:
    """Remove the runs that no longer serve anything, and then those that only served them."""
    while board.counters[SUSPECTS] and board.counters[EDITS] < MOST_EDITS:
        board.counters[SUSPECTS] -= 1
        slot = board.suspects[board.counters[SUSPECTS]]
        operation = board.operation_at[slot]
        if operation == EMPTY:
            continue
        serves, runs_again = False, False
        for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
            place = place_of(board, tensor, slot) + 1
            serves |= is_read(board, tensor, place)
            runs_again |= place < board.event_stop[tensor]
        if not serves and (first_slot(graph, board, operation) != slot or (mover.reorder and runs_again)):
            edit(graph, board, profile, slot, operation, REMOVE)
