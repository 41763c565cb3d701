"""From a tape and its backward pass to a `Graph`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from remat_opt.constraints import Matching, NeverPage
from remat_opt.core.graph import Graph, Node
from remat_opt.torch.planning.records import HELD, Backward, Beside, Entry, Point, Recording
from remat_opt.torch.runtime.slots import label

# Names that no operation can have.
TURN = "<forward ends>"
_HOLD = "<variables held at {}>"

GRADIENTS_STAY = NeverPage(Matching(backward=True))  # they belong to autograd


UNPACKS = "unpacks"  # among a node's `extra`

_RERUN_SECONDS = 4e-5  # of the recorder and the interpreter, for each call
_HOST_SHARE = 0.5  # launches take about this share of the host's time; the model's Python takes the rest


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    recording: Recording
    backward: Backward
    groups: list[list[Entry]]  # the entries of each forward node
    ids: list[str]  # by slot
    outputs: set[int]  # the slots that stay to the end
    beside: Beside


def lower(
    tape: Recording, backward: Backward, name: str, beside: Beside, *, pages: bool, pages_gradients: bool
) -> Lowered:
    """What a plan may page, and paging could not free, is counted in `fixed_ram`."""
    entries, seconds_of = tape.entries, _clock([*tape.entries, *backward.points])
    ids = [_id(label(x.name), offset) for x in entries for offset in range(x.stop - x.first)]
    needed_until = _needed_until(tape, backward)
    end = len(backward.points)
    outputs = {slot for slot, release in enumerate(tape.releases) if release == HELD}
    outputs |= {slot for slot, point in needed_until.items() if point == end}
    fixed_ram = tape.resident + tape.copies + beside.during
    sizes, gradient_sizes = list(tape.sizes), list(backward.sizes)
    kinds = (sizes, outputs, pages), (gradient_sizes, backward.stored, pages_gradients)
    for table, chosen, may_page in kinds:
        for index in chosen if may_page else ():
            fixed_ram, table[index] = fixed_ram + table[index], 0

    nodes: list[Node] = []
    edges: list[tuple[str, str]] = []
    holds, groups = dict(_holds(tape)), _groups(tape)
    born = {slot: last for last, group in groups.items() for slot in _results(group)}
    for position, entry in enumerate(entries):
        if group := groups.get(position):
            seconds = sum(seconds_of(x) + _RERUN_SECONDS * (not x.launch) for x in group)
            nodes += _operation(group, seconds, ids, sizes, outputs, tape.pinned)
            edges += [(ids[slot], ids[entry.first]) for x in group for slot in x.inputs if slot in born]
        if position in holds:
            marker = _HOLD.format(label(entry.name))
            unborn = {slot for slot in holds[position] if born.get(slot, len(entries)) > position}
            workspace = sum(sizes[slot] for slot in unborn) + entry.workspace
            workspace += max(0, beside.before - beside.during)
            nodes.append(Node(marker, 0, 0, workspace=workspace, recomputable=False))
            edges += [(ids[slot], marker) for slot in holds[position] if slot not in unborn]

    gradient_ids: dict[int, str] = {}

    def add_backward(
        own: str, seconds: float, workspace: int, makes: list[int], extra: dict[str, Any]
    ) -> None:
        gradient_ids.update((gradient, _id(own, offset)) for offset, gradient in enumerate(makes))
        first, *others = [
            Node(gradient_ids[x], 0, gradient_sizes[x], backward=True, output=x in backward.stored)
            for x in makes
        ] or [Node(own, 0, 0, backward=True)]
        nodes.append(replace(first, cost_cpu=seconds, workspace=workspace, recomputable=False, extra=extra))
        nodes.extend(replace(x, produced_by=own) for x in others)

    arriving = sum(gradient_sizes[x] for x in backward.arriving)  # they are among the bytes in between
    add_backward(TURN, 0, max(0, beside.between - beside.during - arriving), backward.arriving, {})
    for point in backward.points:
        own, (layer, operator, _) = label(point.name), point.name
        extra = {"op": operator, "layer": layer, UNPACKS: bool(point.slots)}
        add_backward(own, seconds_of(point), point.workspace, point.makes, extra)
        edges += [(ids[slot], own) for slot in point.slots] + [(gradient_ids[x], own) for x in point.reads]
    edges += [(ids[slot], label(backward.points[x].name)) for slot, x in needed_until.items() if x < end]
    graph = Graph(nodes, edges, name=name, fixed_ram=fixed_ram, seconds_per_cost=1.0)
    return Lowered(graph, tape, backward, [*groups.values()], ids, outputs, beside)


def _clock(work: Sequence[Entry | Point]) -> Callable[[Entry | Point], float]:
    """An accelerator's kernels run beside the host, so the slower of the two sets a step's time."""
    if sum(x.launch for x in work) / _HOST_SHARE > sum(x.seconds for x in work):
        return lambda x: max(x.seconds, x.launch)
    return lambda x: x.seconds


def _groups(tape: Recording) -> dict[int, list[Entry]]:
    """The entries of each node, by the position of its last.

    An operation in place joins the one that made its operand, if nothing read that one's results in between.
    Apart, the two values of the storage would count twice.
    """
    groups: dict[int, list[Entry]] = {}
    unread: dict[int, int] = {}  # the group of each slot, until one of its slots is read
    for position, entry in enumerate(tape.entries):
        if entry.first == entry.stop:
            continue
        is_free = entry.may_rerun and tape.pinned.isdisjoint(range(entry.first, entry.stop))
        is_simple = len(entry.written) == 1 == entry.stop - entry.first
        earlier = unread.get(entry.written[0]) if is_free and is_simple else None
        if earlier is not None and sum(unread.get(slot) == earlier for slot in entry.inputs) > 1:
            earlier = None
        for group in {unread[slot] for slot in entry.inputs if slot in unread}:
            for slot in _results(groups[group]):
                del unread[slot]
        groups[position] = [entry] if earlier is None else [*groups.pop(earlier), entry]
        if is_free:
            unread |= dict.fromkeys(_results(groups[position]), position)
    return groups


def _results(group: list[Entry]) -> list[int]:
    """The last entry's first."""
    overwritten = {slot for entry in group[1:] for slot in entry.written}
    return [slot for x in reversed(group) for slot in range(x.first, x.stop) if slot not in overwritten]


def _operation(
    group: list[Entry], seconds: float, ids: list[str], sizes: list[int], outputs: set[int], pinned: set[int]
) -> list[Node]:
    first, *others = results = _results(group)
    node = Node(
        ids[first],
        seconds,
        sizes[first],
        workspace=max(x.workspace for x in group),
        output=first in outputs,
        recomputable=group[-1].may_rerun and outputs.isdisjoint(results) and pinned.isdisjoint(results),
        extra={"op": ", ".join(x.kernels for x in group), "layer": group[-1].name[0]},
    )
    return [node, *(Node(ids[x], 0, sizes[x], output=x in outputs, produced_by=node.id) for x in others)]


def _id(operation: str, offset: int) -> str:
    return f"{operation}.{offset}" if offset else operation


def _needed_until(tape: Recording, backward: Backward) -> dict[int, int]:
    """The tape holds a slot that it cannot rebuild until the last point that could need a rerun from it."""
    last = [-1] * len(tape.sizes)
    for position, slots in enumerate([*(point.slots for point in backward.points), backward.unreached]):
        for slot in slots:
            last[slot] = position
    found = {}
    for entry in reversed(tape.entries):
        for slot in range(entry.first, entry.stop):
            if last[slot] >= 0 and (not entry.may_rerun or slot in tape.pinned):
                found[slot] = last[slot]
            elif last[slot] >= 0:
                for source in entry.inputs:
                    last[source] = max(last[source], last[slot])
    return found


def _holds(tape: Recording) -> Iterator[tuple[int, list[int]]]:
    """What the model's own variables hold, at each operation where no later one has as much held.

    Whatever a plan keeps only grows in the forward pass, so at the others RAM is no higher.
    """
    entries, releases = tape.entries, tape.releases
    change = [0] * (len(entries) + 1)
    for position, entry in enumerate(entries):
        for slot in range(entry.first, entry.stop):
            change[position] += tape.sizes[slot]
            change[min(max(releases[slot], position + 1), len(entries))] -= tape.sizes[slot]
    most = 0
    for position, held in reversed(list(enumerate(accumulate(change[:-1])))):
        entry = entries[position]
        held += entry.workspace
        if held > most:
            most = held
            earlier = [slot for slot in range(entry.first) if position < releases[slot] < HELD]
            yield position, [*earlier, *range(entry.first, entry.stop)]


def is_marker(node: object) -> bool:
    return str(node).startswith("<")


def is_tape_plan(steps: Iterable[Sequence[object]]) -> bool:
    return any(step[-1] == TURN for step in steps)
