"""From a tape and its backward pass to a `Graph`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from remat_opt.constraints import Matching, NeverPage
from remat_opt.core.graph import Graph, Node
from remat_opt.torch.tape.backward import Backward
from remat_opt.torch.tape.cells import Name, label
from remat_opt.torch.tape.tape import HELD, Entry, Tape

# Names that no operation can have.
TURN = "<forward ends>"
_HOLD = "<variables held at {}>"

GRADIENTS_STAY = NeverPage(Matching(backward=True))  # they belong to autograd


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    entries: list[Entry]
    groups: list[list[Entry]]  # the entries of each forward node
    ids: list[str]  # by cell
    sizes: list[int]
    outputs: set[int]  # the cells that stay to the end
    sequences: list[int]  # by entry: how many nodes autograd had made since the step began
    backward: Backward
    reread: set[int]
    resident: int  # `fixed_ram`, less the results and gradients in it, which the ledger counts itself


def lower(
    tape: Tape, backward: Backward, name: str, start: int, *, pages: bool, pages_gradients: bool
) -> Lowered:
    """What a plan may page, and paging could not free, is counted in `fixed_ram`."""
    entries, releases = tape.entries, tape.ledger.releases
    ids = [_id(label(x.name), offset) for x in entries for offset in range(x.stop - x.first)]
    needed_until = _needed_until(tape, backward)
    end = len(backward.points)
    outputs = {cell for cell, release in enumerate(releases) if release == HELD}
    outputs |= {cell for cell, point in needed_until.items() if point == end}
    resident = fixed_ram = tape.footprint.total + tape.copies
    sizes, gradient_sizes = list(tape.sizes), list(backward.sizes)
    for table, chosen, may_page in (
        (sizes, outputs, pages),
        (gradient_sizes, backward.stored, pages_gradients),
    ):
        for index in chosen if may_page else ():
            fixed_ram, table[index] = fixed_ram + table[index], 0

    nodes: list[Node] = []
    edges: list[tuple[str, str]] = []
    holds = dict(_holds(tape))
    groups = _groups(tape)
    born = {cell: last for last, group in groups.items() for cell in _results(group)}
    for position, entry in enumerate(entries):
        if position in groups:
            nodes += _operation(groups[position], ids, sizes, outputs, tape.pinned)
            edges += [
                (ids[cell], ids[entry.first]) for x in groups[position] for cell in x.inputs if cell in born
            ]
        if position in holds:
            marker = _HOLD.format(ids[entry.first])
            unborn = {cell for cell in holds[position] if born.get(cell, len(entries)) > position}
            workspace = sum(sizes[cell] for cell in unborn) + (
                0 if entry.call is None else entry.call.workspace
            )
            nodes.append(Node(marker, 0, 0, workspace=workspace, recomputable=False))
            edges += [(ids[cell], marker) for cell in holds[position] if cell not in unborn]

    gradient_ids: dict[int, str] = {}

    def add_backward(
        own: str, point_name: Name | None, seconds: float, workspace: int, makes: list[int]
    ) -> None:
        gradient_ids.update((gradient, _id(own, offset)) for offset, gradient in enumerate(makes))
        extra = {} if point_name is None else {"op": point_name[1], "layer": point_name[0]}
        size, output = (gradient_sizes[makes[0]], makes[0] in backward.stored) if makes else (0, False)
        nodes.append(
            Node(
                own,
                seconds,
                size,
                workspace=workspace,
                backward=True,
                output=output,
                recomputable=False,
                extra=extra,
            )
        )
        nodes.extend(
            Node(
                gradient_ids[x],
                0,
                gradient_sizes[x],
                backward=True,
                output=x in backward.stored,
                produced_by=own,
            )
            for x in makes[1:]
        )

    add_backward(TURN, None, 0, 0, backward.arriving)
    for point in backward.points:
        own = label(point.name)
        add_backward(own, point.name, point.seconds, point.workspace, point.makes)
        edges += [(ids[cell], own) for cell in point.cells] + [(gradient_ids[x], own) for x in point.reads]
    edges += [(ids[cell], label(backward.points[x].name)) for cell, x in needed_until.items() if x < end]
    graph, sequences = (
        Graph(nodes, edges, name=name, fixed_ram=fixed_ram, seconds_per_cost=1.0),
        [x - start for x in tape.sequences],
    )
    return Lowered(
        graph,
        entries,
        [*groups.values()],
        ids,
        tape.sizes,
        outputs,
        sequences,
        backward,
        tape.reread,
        resident,
    )


def _groups(tape: Tape) -> dict[int, list[Entry]]:
    """The entries of each node, by the position of its last.

    An operation in place joins the one that made its operand, if nothing read that one's results in between.
    Apart, the two values of the storage would count twice.
    """
    groups: dict[int, list[Entry]] = {}
    unread: dict[int, int] = {}  # the group of each cell, until one of its cells is read
    for position, entry in enumerate(tape.entries):
        is_free = entry.may_rerun and tape.pinned.isdisjoint(range(entry.first, entry.stop))
        is_simple = len(entry.written) == 1 == entry.stop - entry.first
        earlier = unread.get(entry.written[0]) if is_free and is_simple else None
        if earlier is not None and sum(unread.get(cell) == earlier for cell in entry.inputs) > 1:
            earlier = None
        for group in {unread[cell] for cell in entry.inputs if cell in unread}:
            for cell in _results(groups[group]):
                del unread[cell]
        groups[position] = [entry] if earlier is None else [*groups.pop(earlier), entry]
        if is_free:
            unread |= dict.fromkeys(_results(groups[position]), position)
    return groups


def _results(group: list[Entry]) -> list[int]:
    """The last entry's first."""
    overwritten = {cell for entry in group[1:] for cell in entry.written}
    return [cell for x in reversed(group) for cell in range(x.first, x.stop) if cell not in overwritten]


def _operation(
    group: list[Entry], ids: list[str], sizes: list[int], outputs: set[int], pinned: set[int]
) -> list[Node]:
    first, *others = results = _results(group)
    calls = [entry.call for entry in group if entry.call is not None]
    node = Node(
        ids[first],
        sum(call.seconds for call in calls),
        sizes[first],
        workspace=max((call.workspace for call in calls), default=0),
        output=first in outputs,
        recomputable=group[-1].may_rerun and outputs.isdisjoint(results) and pinned.isdisjoint(results),
        extra={"op": ", ".join(str(call.operator.func) for call in calls), "layer": group[-1].name[0]},
    )
    return [node, *(Node(ids[x], 0, sizes[x], output=x in outputs, produced_by=node.id) for x in others)]


def _id(operation: str, offset: int) -> str:
    return f"{operation}.{offset}" if offset else operation


def _needed_until(tape: Tape, backward: Backward) -> dict[int, int]:
    """The tape holds a cell that it cannot rebuild until the last point that could need a rerun from it."""
    last = [-1] * len(tape.sizes)
    for position, cells in enumerate([*(point.cells for point in backward.points), backward.unreached]):
        for cell in cells:
            last[cell] = position
    found = {}
    for entry in reversed(tape.entries):
        for cell in range(entry.first, entry.stop):
            if last[cell] >= 0 and (not entry.may_rerun or cell in tape.pinned):
                found[cell] = last[cell]
            elif last[cell] >= 0:
                for source in entry.inputs:
                    last[source] = max(last[source], last[cell])
    return found


def _holds(tape: Tape) -> Iterator[tuple[int, list[int]]]:
    """What the model's own variables hold, at each operation where no later one has as much held.

    Whatever a plan keeps only grows in the forward pass, so at the others RAM is no higher.
    """
    entries, releases = tape.entries, tape.ledger.releases
    change = [0] * (len(entries) + 1)
    for position, entry in enumerate(entries):
        for cell in range(entry.first, entry.stop):
            change[position] += tape.sizes[cell]
            change[min(max(releases[cell], position + 1), len(entries))] -= tape.sizes[cell]
    most = 0
    for position, held in reversed(list(enumerate(accumulate(change[:-1])))):
        entry = entries[position]
        held += 0 if entry.call is None else entry.call.workspace
        if held > most:
            most = held
            earlier = [cell for cell in range(entry.first) if position < releases[cell] < HELD]
            yield position, [*earlier, *range(entry.first, entry.stop)]


def is_marker(node: object) -> bool:
    return str(node).startswith("<")


def is_tape_plan(steps: Iterable[Sequence[object]]) -> bool:
    return any(step[-1] == TURN for step in steps)
