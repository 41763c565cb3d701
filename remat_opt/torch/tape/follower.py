"""Following a plan through the backward pass, and keeping the budget where the step has left the plan."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from remat_opt._support.units import format_bytes
from remat_opt.torch.costs import Cost
from remat_opt.torch.planning import logger, warn
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.calls import Calls
from remat_opt.torch.tape.cells import Cell
from remat_opt.torch.tape.directions import Directions, Stop
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.gradients import NodeCall, Observer
from remat_opt.torch.tape.ledger import IN_USE, Ledger
from remat_opt.torch.tape.rebuilding import Rebuilder

_CAUTION = 5  # an unseen node gets room for this many of its largest tensor


class Follower:
    """`capacity` is the budget less `fixed_ram`."""

    def __init__(
        self, ledger: Ledger, calls: Calls, footprint: Footprint, directions: Directions, capacity: float
    ) -> None:
        self._ledger, self._calls, self._footprint, self._directions = ledger, calls, footprint, directions
        self._capacity = capacity
        self._rebuilder = Rebuilder(ledger, calls)
        self._position = -1
        self._gradients = 0  # the bytes of those alive now
        self._others = 0  # of gradients that other steps have stored since this one began
        self._observer: Observer | None = None
        self._warned = False

    def begin(self) -> None:
        """Hold what the plan keeps. If some of that is gone, the rest stays as spares, to save reruns."""
        ledger, directions = self._ledger, self._directions
        cells = self._cells(range(len(ledger.cells)))
        for cell in cells:
            cell.is_wanted = cell.index in directions.kept
            storage = cell.storage() if cell.is_wanted or cell.index in directions.paged else None
            if cell.index in directions.paged and cell.page is None and storage is not None:
                ledger.send(cell, storage)
            if cell.is_wanted:
                ledger.hold(cell, storage)
            if storage is None and (cell.is_wanted or (cell.index in directions.paged and cell.page is None)):
                self._rebuilder.saved = directions.saved
        for cell in cells:
            self._rebuilder.release(cell)

    def attach(self, graph: AutogradGraph) -> None:
        for number, position in self._directions.positions.items():
            if number is not None and (node := graph.nodes.get(number)) is not None:
                node.register_prehook(partial(self._reach, position))
                if self._directions.stops[position].unknown is not None:
                    node.register_hook(self._leave)

    def attach_late(self, start: int) -> None:
        """In the backward pass, to the running node and those that it leads to."""
        graph, node = AutogradGraph(start, (), ()), torch._C._current_autograd_node()
        graph.walk([node])
        self.attach(graph)
        if (position := self._directions.positions.get(graph.number(node))) is not None:
            self._reach(position, None)

    def restore(self, cell: Cell) -> torch.UntypedStorage:
        """For a node that the plan did not expect."""
        self._rebuilder.saved = self._directions.saved
        self._rebuilder.restore([cell], self._make_room)
        self._ledger.spares[cell.index] = None
        return cell.held

    def _reach(self, position: int, _: Any) -> None:
        stops, rebuilder = self._directions.stops, self._rebuilder
        if position != self._position + 1 or position == 0:
            self._jump_to(position)
        else:
            self._free(stops[position - 1].frees)
        self._position, stop = position, stops[position]
        self._gradients = stop.in_flight + max(stop.stored, self._others)
        if self._ledger.leaving:
            self._ledger.let_go_of_written()
        for makes, frees, is_page_in in stop.reruns:
            if is_page_in:
                self._read_ahead(self._want(makes, True))
                continue
            spent, results = self._want(frees, False), self._want(makes, True)
            rebuilder.restore(results, self._make_room, optional=True)
            for cell in spent:
                rebuilder.release(cell)
        cells = self._cells(stop.reads)
        if any(cell.held is None for cell in cells):
            rebuilder.restore(cells, self._make_room)
        if self._ledger.used() + self._gradients + stop.need > self._capacity or stop.unknown is not None:
            self._prepare(stop, cells)

    def _read_ahead(self, cells: list[Cell]) -> None:
        """One that has no page, or finds no room, is brought back when it is needed."""
        ledger = self._ledger
        for cell in cells:
            if (storage := cell.storage()) is not None:
                ledger.hold(cell, storage)
            elif cell.page is not None and cell.arrival is None:
                limit = self._capacity - self._gradients - cell.size
                if ledger.tidy_to(limit):
                    ledger.read_ahead(cell)

    def _prepare(self, stop: Stop, cells: list[Cell]) -> None:
        for cell in cells:
            cell.pins += IN_USE
        try:
            self._make_room(stop.need)
            if stop.unknown is not None:
                self._observe(stop.unknown)
        finally:
            for cell in cells:
                cell.pins -= IN_USE

    def _jump_to(self, position: int) -> None:
        """Start a backward pass, or pass over the nodes that it does not run."""
        directions, task = self._directions, torch._C._current_graph_task_id()
        if position <= self._position:  # a second pass, after retain_graph=True
            self._want(range(len(self._ledger.cells)), False)
            self._want(directions.kept, True)
            self._rebuilder.saved, self._position = directions.saved, -1
        if self._position < 0:
            self._ledger.stored_gradients = (task, directions.stored)
            pending = [
                size for peer in self._ledger.peers for call, size in [peer.stored_gradients] if call == task
            ]
            if self._ledger.is_shared and not self._footprint.is_sharded:
                self._others = max([0, *pending]) + max(
                    0, self._footprint.existing_gradients() - self._footprint.gradients
                )
            self._ledger.is_spent = is_last_pass()
            warn_of_new_graph()
            self._warned |= torch.is_grad_enabled()  # an excess is then that graph's, which no budget covers
        for skipped in range(max(self._position, 0), position):
            for makes, frees, _ in directions.stops[skipped].reruns if skipped > self._position else ():
                self._want(makes, True)
                self._free(frees)
            self._free(directions.stops[skipped].frees)

    def _make_room(self, need: float) -> None:
        ledger = self._ledger
        limit = self._capacity - self._gradients - need
        if ledger.used() > limit:
            paged = ledger.paged
            if not ledger.reduce_to(limit, may_page=True):
                self._warn_of_excess(ledger.used() - limit)
            if ledger.paged and not paged:
                logger.info("A step has left its plan, and pages saved tensors to keep the budget")

    def _observe(self, call: NodeCall) -> None:
        table, signature = self._calls.table, call.signature
        assert table is not None
        seen = signature.scaled(table.family(signature.family))
        need = _CAUTION * max(call.sizes) if seen is None else seen.workspace + sum(seen.sizes)
        self._ledger.reduce_to(self._capacity - self._gradients - need, may_page=False)
        room = self._capacity - self._gradients - self._ledger.used()

        def report(cost: Cost) -> None:
            if seen is None:
                table.add(signature.family, signature.dimensions, cost)
                table.save()
            if cost.workspace + sum(cost.sizes) > room:
                self._warn_of_excess(cost.workspace + sum(cost.sizes) - room)

        self._observer = Observer(call, report)
        torch._C._push_on_torch_dispatch_stack(self._observer)  # the engine removes it if the node fails

    def _leave(self, made: Sequence[torch.Tensor | None], incoming: Sequence[torch.Tensor | None]) -> None:
        observer, self._observer = self._observer, None
        if observer is not None:
            torch._C._pop_torch_dispatch_stack(None)
            observer.finish(made, incoming)

    def _cells(self, indices: Iterable[int]) -> list[Cell]:
        references = self._ledger.cells
        return [cell for index in indices if (cell := references[index]()) is not None]

    def _want(self, indices: Iterable[int], is_wanted: bool) -> list[Cell]:
        cells = self._cells(indices)
        for cell in cells:
            cell.is_wanted = is_wanted
        return cells

    def _free(self, indices: Iterable[int]) -> None:
        for cell in self._want(indices, False):
            self._rebuilder.release(cell)

    def _warn_of_excess(self, excess: float) -> None:
        cause = ", with the other forward passes that it covers" if self._ledger.peers else ""
        self._warn(f"A backward pass goes {format_bytes(excess)} over its budget{cause}. Raise the budget.")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)


def is_last_pass() -> bool:
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def warn_of_new_graph() -> None:
    if torch.is_grad_enabled():
        warn(
            "create_graph=True builds a graph that the budget does not cover. To cover it, wrap a function "
            "that takes this gradient and returns the whole loss."
        )
