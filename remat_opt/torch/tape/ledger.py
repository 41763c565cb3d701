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

    def reduce_to(self, limit: float, *, may_page: bool) -> bool:
        """Drop what can be rebuilt, the least useful first, then page. Returns whether that was enough."""
        ledgers = [self, *self.peers]
        for ledger in ledgers:
            for index in list(ledger.spares):
                if self.used() <= limit:
                    return True
                cell = ledger.cells[index]()
                if cell is None or cell.is_wanted or cell.held is None or not _can_return(cell):
                    del ledger.spares[index]
                elif _frees_memory(cell):
                    cell.held = None
                    del ledger.spares[index]
        for ledger in reversed(ledgers):  # a peer's backward pass comes later
            for cell in sorted(filter(_can_return, ledger._idle_cells()), key=ledger._worth):
                if self.used() <= limit:
                    return True
                cell.held = None
        for ledger in reversed(ledgers) if may_page else ():
            for cell in ledger._idle_cells(waiting=True):
                if self.used() <= limit:
                    return True
                assert cell.held is not None
                if cell.page is None:
                    cell.page = ledger.pager.write(cell.held)
                    self.paged += cell.size
                cell.held = None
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
