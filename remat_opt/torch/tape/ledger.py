"""Counting the bytes that a step holds, and giving some up when room is short."""

import math
import weakref
from collections.abc import Iterator

import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.paging import Pager
from remat_opt.torch.tape.cells import Block, Cell, Saved

use_count = torch._C._storage_Use_Count


class Ledger:
    """`live` counts every storage that the step made and that is still allocated, whoever holds it."""

    def __init__(self, device: torch.device, pager: Pager) -> None:
        self.device, self.pager = device, pager
        self.live = 0
        self.paged = 0  # bytes written for want of anything else to give up
        self.blocks: dict[int, Block] = {}  # by the id of the storage
        self.cells: list[weakref.ref[Cell]] = []
        self.saved: list[weakref.ref[Saved]] = []
        self.spares: dict[int, None] = {}  # cells held only while there is room, oldest first
        self.leaving: dict[int, None] = {}  # cells held until their page is written, oldest first
        self.arriving: dict[int, None] = {}  # cells whose page is read ahead; it may list some that are here
        self.releases: list[int] = []  # by cell: how many operations had run when the model let go of it
        self.clock = 0  # operations so far
        self.peers: weakref.WeakSet[Ledger] = weakref.WeakSet()  # of steps under the same budget
        self.inputs = 0  # the bytes of the step's own arguments, for its peers to count
        self.stored_gradients = (-1, 0)  # the backward call that made them, and their bytes
        self.peak = 0  # by its plan
        self.is_shared = False  # the budget is absolute, so that other steps come under it
        self.is_spent = False  # its last backward pass has begun
        self._held: dict[int, None] = {}  # may list cells that have since been dropped
        self._on_free = self._freed

    @property
    def is_finished(self) -> bool:
        return self.is_spent or not any(saved() is not None for saved in reversed(self.saved))

    def track(self, storage: torch.UntypedStorage, device: torch.device) -> Block:
        block = Block(storage, self._on_free)
        block.key, block.cell, block.tensor, block.saved = id(storage), None, None, []
        block.is_marked = block.is_shared = False
        block.size = block_bytes(storage.nbytes(), device) if device == self.device else 0
        self.blocks[block.key] = block
        self.live += block.size
        return block

    def recount(self, block: Block, storage: torch.UntypedStorage) -> None:
        """An operation in place may have resized it."""
        size = block_bytes(storage.nbytes(), self.device) if storage.device == self.device else 0
        self.live, block.size = self.live + size - block.size, size

    def hold(self, cell: Cell, storage: torch.UntypedStorage | None) -> None:
        cell.held = storage
        self._held[cell.index] = None

    def drop(self, cell: Cell) -> None:
        """A write keeps the storage alive, so this waits for it."""
        if cell.page is not None:
            cell.page.wait()
        cell.held = None

    def send(self, cell: Cell, storage: torch.UntypedStorage, *, is_watched: bool = False) -> None:
        """Page it out. Unless a change to the storage would be seen, that waits until it is ours alone."""
        self.hold(cell, storage)
        self.leaving[cell.index] = None
        if is_watched or use_count(storage._cdata) == 1:
            self.write(cell)

    def write(self, cell: Cell) -> bool:
        """Begin its page, if it has none. False where the caller has changed the value."""
        assert cell.held is not None
        if cell.page is None and not (cell.seal is not None and cell.seal.is_broken(cell.held)):
            cell.page = self.pager.write(cell.held)
        return cell.page is not None

    def let_go_of_written(self) -> None:
        for cell in self._in_flight():
            if cell.page is not None and cell.page.is_written:
                self._leave(cell)

    def _in_flight(self) -> list[Cell]:
        """The leaving cells that are ours alone, all of which are now being written."""
        found = []
        for index in list(self.leaving):
            cell = self.cells[index]()
            if cell is None or cell.held is None:
                del self.leaving[index]
            elif use_count(cell.held._cdata) == 1 and (cell.block is None or cell.block.cell is None):
                if self.write(cell):
                    found.append(cell)
                else:
                    del self.leaving[index]
        return found

    def _leave(self, cell: Cell) -> None:
        assert cell.page is not None
        cell.page.wait()
        del self.leaving[cell.index]
        if not cell.is_wanted and not cell.pins:
            cell.held = None

    def read_ahead(self, cell: Cell) -> None:
        """The memory counts from now, and nothing sees it until the read has been waited for."""
        assert cell.page is not None
        cell.arrival = cell.page.fetch()
        self.track(cell.arrival.storage, cell.arrival.storage.device)
        self.arriving[cell.index] = None

    def _freed(self, block: Block) -> None:
        self.live -= block.size
        del self.blocks[block.key]
        if block.cell is not None:
            self.releases[block.cell.index] = self.clock
            block.cell = None

    def used(self) -> int:
        """With what the peers hold."""
        return (
            self.live + sum(peer.live + peer.inputs for peer in self.peers if peer.live)
            if self.peers
            else self.live
        )

    def tidy_to(self, limit: float) -> bool:
        """Drop spares, then wait for writes, which spoils no plan. Returns whether that was enough."""
        ledgers = [self, *self.peers]
        for ledger in ledgers:
            for index in list(ledger.spares):
                if self.used() <= limit:
                    return True
                cell = ledger.cells[index]()
                if cell is None or cell.is_wanted or cell.held is None or not _can_return(cell):
                    del ledger.spares[index]
                elif _frees_memory(cell):
                    ledger.drop(cell)
                    del ledger.spares[index]
        for ledger in ledgers:
            for cell in ledger._in_flight():
                if self.used() <= limit:
                    return True
                if not cell.is_wanted:
                    ledger._leave(cell)
        return self.used() <= limit

    def reduce_to(self, limit: float, *, may_page: bool) -> bool:
        """Tidy, give up reads, drop what can be rebuilt, the least useful first, and page, until it fits."""
        if self.tidy_to(limit):
            return True
        ledgers = [self, *self.peers]
        for ledger in reversed(ledgers):
            for index in reversed(list(ledger.arriving)):  # the latest is needed last
                if self.used() <= limit:
                    return True
                if (cell := ledger.cells[index]()) is None or cell.pins < IN_USE:
                    del ledger.arriving[index]
                    if cell is not None:
                        cell.arrival = None
        for ledger in reversed(ledgers):  # a peer's backward pass comes later
            for cell in sorted(filter(_can_return, ledger._idle_cells()), key=ledger._worth):
                if self.used() <= limit:
                    return True
                ledger.drop(cell)
        for ledger in reversed(ledgers) if may_page else ():
            for cell in ledger._idle_cells(waiting=True):
                if self.used() <= limit:
                    return True
                is_new = cell.page is None
                if ledger.write(cell):
                    self.paged += cell.size * is_new
                    ledger.drop(cell)
        return self.used() <= limit

    def _idle_cells(self, *, waiting: bool = False) -> Iterator[Cell]:
        """Oldest first. `waiting` adds those that a rerun under way will read, but not at once."""
        for index in sorted(self._held):
            cell = self.cells[index]()
            if cell is None or cell.held is None:
                del self._held[index]
            elif _frees_memory(cell, waiting):
                yield cell

    def _worth(self, cell: Cell) -> float:
        """The greedy rule: cost over size and time until it is read, which is longest for the oldest."""
        seconds = 0.0 if cell.operation is None else cell.operation.call.seconds
        return -math.inf if not cell.is_wanted else seconds / (cell.size * (len(self.cells) - cell.index))


IN_USE = 1 << 20  # a pin by the running operation; a lesser one is by an operation that waits


def _frees_memory(cell: Cell, waiting: bool = False) -> bool:
    assert cell.held is not None
    return cell.size > 0 and cell.pins < (IN_USE if waiting else 1) and use_count(cell.held._cdata) == 1


def _can_return(cell: Cell) -> bool:
    return cell.operation is not None or cell.page is not None
