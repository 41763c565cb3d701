"""A sequence of runs laid out in mostly empty slots, with the lifetimes that follow from it.

Each tensor has a sorted list of events: 2 * slot where it is read, and 2 * slot + 1 where it is made.
It is resident from one event to the next if that one is a read, so adding or removing a run changes
a few ranges of the RAM profile. Outputs are read in the last slot, which holds no run.
"""

from typing import NamedTuple

import numpy as np

from remat_opt._support.jit import inner
from remat_opt.core.graph import Floats, GraphArrays, Ints
from remat_opt.heuristics.annealing.excess import BLOCK, Profile, propose, summarise

EMPTY = -1
ADD, REMOVE = np.bool_(True), np.bool_(False)  # Numba compiles a function anew for each plain literal
MOST_EDITS = 96  # in one move
EDITS, SUSPECTS = range(2)  # the counters


class Board(NamedTuple):
    operation_at: Ints  # by slot
    events: Ints
    event_start: Ints  # by tensor, with room to grow up to the next one's start
    event_stop: Ints
    edits: Ints  # of the move being tried: (slot, operation, whether it was added)
    suspects: Ints  # slots whose runs may no longer serve anything
    counters: Ints
    vacancy: float  # taken off the level of an empty slot, so that only runs can overflow
    reserved: (
        Floats  # by operation: the change in what phases take off the room, before and after its first run
    )


def new_board(graph: GraphArrays, runs: Ints, slots: int, widest: int, reserved: Floats) -> Board:
    tensors = len(graph.size)
    events = int((graph.result_stop - graph.result_start + np.diff(graph.input_start))[runs].sum())
    return Board(
        operation_at=np.empty(slots, np.int64),
        events=np.empty(4 * events + 10 * tensors, np.int64),
        event_start=np.empty(tensors + 1, np.int64),
        event_stop=np.empty(tensors, np.int64),
        edits=np.empty((MOST_EDITS, 3), np.int64),
        suspects=np.empty(MOST_EDITS * widest, np.int64),
        counters=np.zeros(2, np.int64),
        vacancy=float(graph.size.sum() + np.abs(reserved).sum()),
        reserved=reserved,
    )


@inner
def spread(
    graph: GraphArrays,
    board: Board,
    profile: Profile,
    runs: Ints,
    count: int,
    capacity: int,
    group: int,
    phase: int,
) -> bool:
    """Lay the runs out in evenly spaced groups. False if the board has become too small for them.

    The gap before a large group has room for a whole burst, which must not overlap the runs before it.
    """
    end, tensors = len(board.operation_at) - 1, len(graph.size)
    if 2 * count > end or not _reserve_events(graph, board, runs, count):
        return False
    level = profile.level
    for slot in range(end + 1):
        board.operation_at[slot], level[slot] = EMPTY, 0.0
    for index in range(count):
        first = max(index - (index + phase) % group, 0)
        last = min(index - (index + phase) % group + group, count) - 1
        slot, operation = (
            (first + last + 1) * end // (2 * count) + index - (first + last + 1) // 2,
            runs[index],
        )
        board.operation_at[slot] = operation
        level[slot] += board.vacancy + graph.workspace[operation]
        level[slot + 1] -= board.vacancy + graph.workspace[operation]
        for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
            _append(graph, board, profile, graph.inputs[edge], 2 * slot)
        for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
            _append(graph, board, profile, tensor, 2 * slot + 1)
        if first_slot(graph, board, operation) == slot:
            level[slot] += board.reserved[operation, 0]
            level[slot + 1] += board.reserved[operation, 1]
    for tensor in range(tensors):
        if graph.output[tensor]:
            _append(graph, board, profile, tensor, 2 * end)
    level[0] -= board.vacancy + capacity
    for slot in range(end):
        level[slot + 1] += level[slot]
    profile.total[0] = 0.0
    for block in range((end + 1) // BLOCK):
        profile.lift[block] = profile.excess[block] = 0.0
        summarise(profile, block)
    return True


@inner
def _reserve_events(graph: GraphArrays, board: Board, runs: Ints, count: int) -> bool:
    used = board.event_stop
    for tensor in range(len(used)):
        used[tensor] = 0
    for index in range(count):
        for edge in range(graph.input_start[runs[index]], graph.input_start[runs[index] + 1]):
            used[graph.inputs[edge]] += 1
        for tensor in range(graph.result_start[runs[index]], graph.result_stop[runs[index]]):
            used[tensor] += 1
    board.event_start[0] = 0
    for tensor in range(len(used)):
        board.event_start[tensor + 1] = board.event_start[tensor] + 2 * used[tensor] + 8
        board.event_stop[tensor] = board.event_start[tensor]
    return board.event_start[len(used)] <= len(board.events)


@inner
def _append(graph: GraphArrays, board: Board, profile: Profile, tensor: int, event: int) -> None:
    place = board.event_stop[tensor]
    board.events[place], board.event_stop[tensor] = event, place + 1
    since = event >> 1 if event & 1 else (board.events[place - 1] >> 1) + 1
    profile.level[since] += graph.size[tensor]
    profile.level[(event >> 1) + 1] -= graph.size[tensor]


@inner
def gather(board: Board, runs: Ints) -> int:
    """Write the runs out in order, and return their number."""
    count = 0
    for operation in board.operation_at:
        if operation != EMPTY:
            runs[count] = operation
            count += 1
    return count


@inner
def place_of(board: Board, tensor: int, slot: int) -> int:
    """Where the tensor's first event at or after a slot is, or its `event_stop`."""
    place, stop = board.event_start[tensor], board.event_stop[tensor]
    while place < stop and board.events[place] < 2 * slot:
        place += 1
    return place


@inner
def is_read(board: Board, tensor: int, place: int) -> bool:
    return place < board.event_stop[tensor] and not board.events[place] & 1


@inner
def first_slot(graph: GraphArrays, board: Board, operation: int) -> int:
    return board.events[board.event_start[graph.result_start[operation]]] >> 1


@inner
def has_room(graph: GraphArrays, board: Board, operation: int) -> bool:
    """Whether a run of the operation can be added within this move."""
    room = board.counters[EDITS] < MOST_EDITS // 2
    for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
        room &= board.event_stop[graph.inputs[edge]] < board.event_start[graph.inputs[edge] + 1]
    for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
        room &= board.event_stop[tensor] < board.event_start[tensor + 1]
    return room


@inner
def edit(
    graph: GraphArrays, board: Board, profile: Profile, slot: int, operation: int, adding: np.bool_
) -> None:
    """Add or remove a run, propose what that does to RAM, and note the runs that it may make useless."""
    count = board.counters[EDITS]
    board.edits[count, 0], board.edits[count, 1], board.edits[count, 2] = slot, operation, int(adding)
    board.counters[EDITS] = count + 1
    board.operation_at[slot] = operation if adding else EMPTY
    sign = 1.0 if adding else -1.0
    own = board.vacancy + graph.workspace[operation]
    reads = graph.input_start[operation + 1] - graph.input_start[operation]
    for index in range(reads + graph.result_stop[operation] - graph.result_start[operation]):
        makes = index >= reads
        tensor = (
            graph.result_start[operation] + index - reads
            if makes
            else graph.inputs[graph.input_start[operation] + index]
        )
        place, size = _toggle(board, tensor, 2 * slot + int(makes), bool(adding)), float(graph.size[tensor])
        read_next = is_read(board, tensor, place + int(adding))
        if makes and not read_next:
            own += size
        if place > board.event_start[tensor]:
            previous = board.events[place - 1]
            if makes and read_next:
                propose(profile, (previous >> 1) + 1, slot, -sign * size)
            elif not makes and not read_next:
                propose(profile, (previous >> 1) + 1, slot + 1, sign * size)
            if previous & 1 and makes == adding:
                board.suspects[board.counters[SUSPECTS]] = previous >> 1
                board.counters[SUSPECTS] += 1
    propose(profile, slot, slot + 1, sign * own)


@inner
def undo(graph: GraphArrays, board: Board) -> None:
    for index in range(board.counters[EDITS] - 1, -1, -1):
        slot, operation, adding = board.edits[index, 0], board.edits[index, 1], board.edits[index, 2] == 0
        board.operation_at[slot] = operation if adding else EMPTY
        for edge in range(graph.input_start[operation], graph.input_start[operation + 1]):
            _toggle(board, graph.inputs[edge], 2 * slot, adding)
        for tensor in range(graph.result_start[operation], graph.result_stop[operation]):
            _toggle(board, tensor, 2 * slot + 1, adding)


@inner
def _toggle(board: Board, tensor: int, event: int, adding: bool) -> int:
    """Insert or delete an event, and return its place."""
    events, place = board.events, board.event_stop[tensor]
    if adding:
        while place > board.event_start[tensor] and events[place - 1] > event:
            events[place] = events[place - 1]
            place -= 1
        events[place] = event
        board.event_stop[tensor] += 1
        return place
    place -= 1
    board.event_stop[tensor] = place
    carried = events[place]
    while carried != event:
        place -= 1
        carried, events[place] = events[place], carried
    return place
