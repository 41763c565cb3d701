"""The record of one forward pass: which cell each storage holds, and what has run."""

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from remat_opt.torch.tape.calls import Call
from remat_opt.torch.tape.cells import GIVEN, Block, Cell, Name, Operation, Saved
from remat_opt.torch.tape.changes import Seal, can_mark, checksum, is_marked, mark, unmark, version_counter
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.ledger import Ledger, use_count
from remat_opt.torch.tensors import Layout, bytes_of, is_plain

HELD = 1 << 60  # the release of a cell that outlives the forward pass
_LARGEST_STATE = 2**20
DROP, KEEP, PAGE, KEEP_AND_PAGE = range(4)
Guide = Mapping[Name, Sequence[int]]  # what a plan does with each result of an operation


class Entry(NamedTuple):
    """One operation, with cells as numbers. `call` is None for a write that PyTorch did not make."""

    name: Name
    call: Call | None
    inputs: tuple[int, ...]
    first: int
    stop: int
    may_rerun: bool
    written: tuple[int, ...] = ()


class Tape:
    """It holds the results that `guide` keeps, and as spares the saved ones that it does not know."""

    def __init__(self, ledger: Ledger, footprint: Footprint, guide: Guide, *, keeps_spares: bool) -> None:
        self.ledger, self.footprint, self.guide = ledger, footprint, guide
        self.entries: list[Entry] = []
        self.sizes: list[int] = []  # by cell
        self.sequences: list[int] = []  # by entry: autograd's count of nodes
        self.usage: list[int] = []  # by entry: the bytes held once it had run
        self.pinned: set[int] = set()  # cells that must stay, though their operation could be rerun
        self.reread: set[int] = set()  # cells that a backward pass inside the forward pass read
        self.copies = 0  # bytes of values that were saved from being overwritten
        self.unit: str | None = None
        self.undo: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage | None]] = {}
        self.undo_limit: float = 0  # the largest storage to copy, so that the forward pass can be taken back
        self._keeps_spares = keeps_spares
        self._unguided: set[int] = set()
        self._given: dict[int, Cell] = {}
        self._changing: set[int] = set()  # given storages that the step has written
        self._overwritten: set[int] = set()  # storages that the running operation writes
        self._checksums: dict[int, torch.Tensor] = {}  # of cells that cannot be rebuilt
        self._polled: dict[int, Block] = {}  # held by both the tape and the model
        self._marks = can_mark(ledger.device)

    def append(self, entry: Entry, sequence: int) -> None:
        self.entries.append(entry)
        self.sequences.append(sequence or (self.sequences[-1] if self.sequences else 0))
        self.usage.append(self.ledger.used())
        self.ledger.clock += 1
        self.footprint.count_operation()
        self._overwritten.clear()

    def poll(self) -> None:
        """Notice which of the held cells the model has let go. For the others, their freeing says so."""
        released = [
            block
            for block in self._polled.values()
            if (cell := block.cell) is None or cell.held is None or use_count(cell.held._cdata) == 1
        ]
        for block in released:
            if block.cell is not None and block.cell.held is not None:
                self._unmark(block, None)
                self.ledger.releases[block.cell.index] = self.ledger.clock
                block.cell = None
            del self._polled[block.key]
        if self.ledger.leaving:
            self.ledger.let_go_of_written()

    def read(
        self, tensor: torch.Tensor, touched: list[tuple[Block, torch.Tensor]], *, is_changed: bool
    ) -> Cell | None:
        """The cell of an argument. None for one that was there before the step and is about to change."""
        storage = tensor.untyped_storage()
        block = self.ledger.blocks.get(id(storage))
        if block is not None and block.cell is not None:
            self._unmark(block, tensor)
            touched.append((block, tensor))
            return block.cell
        cell = self._given.get(id(storage))
        if cell is None:
            self.footprint.count_read(tensor, storage, self.unit)
        if is_changed:
            return None
        if cell is None:
            cell = self._given[id(storage)] = Cell(GIVEN, storage.nbytes(), None)
            cell.held, cell.seal = storage, Seal(storage, tensor)
        return cell

    def note_reads(self, inputs: Sequence[Cell | None]) -> None:
        """By an operation that may be rerun."""
        for cell in inputs:
            if cell is not None:
                cell.is_read = True
                if cell.operation is None and cell.index != GIVEN:
                    self._take_checksum(cell)

    def before_writing(self, tensors: Sequence[torch.Tensor]) -> list[Block]:
        """Copy the values that must outlive the write. Returns the step's own blocks among those written."""
        blocks: dict[int, Block] = {}
        self._overwritten = {id(tensor.untyped_storage()) for tensor in tensors}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            block = self.ledger.blocks.get(id(storage))
            if block is None or block.cell is None:
                self._before_writing_given(storage)
            elif block.key not in blocks:
                blocks[block.key], old = block, block.cell
                if old.index in self.ledger.leaving and old.held is not None:
                    self.ledger.write(old)
                self.ledger.drop(old)
                old.block = None
                if old.is_wanted or (old.operation is None and old.is_read and old.page is None):
                    old.block, copy = self._copy(storage)
                    self.ledger.hold(old, copy)
        return list(blocks.values())

    def _before_writing_given(self, storage: torch.UntypedStorage) -> None:
        self._changing.add(id(storage))
        self._copy_given(self._given.pop(id(storage), None))
        if self.undo_limit and id(storage) not in self.undo:
            self.undo[id(storage)] = (
                storage,
                self._copy(storage)[1] if storage.nbytes() <= self.undo_limit else None,
            )

    def _copy_given(self, cell: Cell | None) -> None:
        if cell is not None and cell.is_read and cell.held is not None:
            block, cell.held = self._copy(cell.held)
            cell.seal = None
            self.copies += block.size

    def _copy(self, storage: torch.UntypedStorage) -> tuple[Block, torch.UntypedStorage]:
        copy = storage.clone()
        return self.ledger.track(copy, copy.device), copy

    def add_version(self, block: Block, operation: Operation | None, fate: int | None) -> None:
        """A storage has a new value, and what autograd saved of it now means that value."""
        assert block.cell is not None
        storage = block.storage()
        self.ledger.releases[block.cell.index] = self.ledger.clock
        self.ledger.recount(block, storage)
        cell = self._add_cell(block, storage, operation, fate)
        for reference in block.saved:
            if (saved := reference()) is not None:
                saved.cell = cell
                self._hold_saved(block, storage)

    def add_result(self, tensor: torch.Tensor, operation: Operation | None, fate: int | None) -> Cell | None:
        """None where it is a view of an argument."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self.ledger.blocks or key in self._given or key in self._overwritten:
            return None
        block = self.ledger.track(storage, tensor.device)
        block.tensor = weakref.ref(tensor)
        return self._add_cell(block, storage, operation, fate)

    def recall(
        self, storage: torch.UntypedStorage | None, size: int, operation: Operation | None, *, is_kept: bool
    ) -> Cell:
        """A cell that was made before recording began, and may have gone since."""
        if storage is not None and id(storage) not in self.ledger.blocks:
            return self._add_cell(
                self.ledger.track(storage, storage.device), storage, operation, KEEP if is_kept else DROP
            )
        cell = Cell(len(self.sizes), size, operation)
        self.ledger.cells.append(weakref.ref(cell))
        self.ledger.releases.append(self.ledger.clock + 1)
        self.sizes.append(size)
        return cell

    def add_nothing(self) -> None:
        """An operation with no result still needs a number."""
        self.ledger.cells.append(weakref.ref(Cell(len(self.sizes), 0, None)))
        self.ledger.releases.append(self.ledger.clock)
        self.sizes.append(0)

    def _add_cell(
        self, block: Block, storage: torch.UntypedStorage, operation: Operation | None, fate: int | None
    ) -> Cell:
        ledger = self.ledger
        cell = block.cell = Cell(len(self.sizes), block.size, operation)
        cell.block = block
        ledger.cells.append(weakref.ref(cell))
        ledger.releases.append(HELD)
        self.sizes.append(block.size)
        if fate is None:
            self._unguided.add(cell.index)
        if fate in (PAGE, KEEP_AND_PAGE):
            cell.is_wanted, self._polled[block.key] = fate == KEEP_AND_PAGE, block
            # A kernel or a collective may yet fill what cannot be rerun.
            ledger.send(cell, storage, is_watched=self._marks and operation is not None)
        elif fate == KEEP or operation is None:
            cell.is_wanted = fate == KEEP
            self._hold(block, storage)
        return cell

    def _hold(self, block: Block, storage: torch.UntypedStorage) -> None:
        assert block.cell is not None
        self.ledger.hold(block.cell, storage)
        self._polled[block.key] = block

    def _hold_saved(self, block: Block, storage: torch.UntypedStorage) -> None:
        cell = block.cell
        if cell is not None and cell.held is None and (self._keeps_spares or cell.index in self._unguided):
            self._hold(block, storage)
            self.ledger.spares[cell.index] = None

    def follow(self, view: torch.Tensor) -> None:
        """The model goes on with a view that does not keep its base alive."""
        block = self.ledger.blocks.get(id(view.untyped_storage())) if is_plain(view) else None
        if block is not None:
            block.tensor = weakref.ref(view)

    def mark(self, touched: Sequence[tuple[Block, torch.Tensor]], *, is_shared: bool) -> None:
        """Until the next operation on it, watch each storage for a write from outside."""
        for block, tensor in touched:
            block.is_shared |= is_shared
            if self._marks and not block.is_marked and not block.is_shared and block.size:
                block.is_marked = mark(tensor)

    def _unmark(self, block: Block, tensor: torch.Tensor | None) -> None:
        if block.is_marked:
            block.is_marked = False
            storage = block.storage() if tensor is None else tensor.untyped_storage()
            if tensor is None:
                with torch._C._DisableTorchDispatch():
                    tensor = bytes_of(storage)
            if is_marked(tensor):
                unmark(storage)
            else:
                self._written_from_outside(block, storage)

    def _written_from_outside(self, block: Block, storage: torch.UntypedStorage) -> None:
        """Someone took a pointer, so a rerun may not give what the storage now holds."""
        old = block.cell
        assert old is not None
        block.is_shared = not storage.resizable()  # as `numpy()` leaves it
        self._distrust_page(old)
        if old.operation is None:
            known = self._checksums.get(old.index)
            with torch._C._DisableTorchDispatch():
                if known is None or torch.equal(known, checksum(storage)):
                    return
        old.held = old.block = None
        first = len(self.sizes)
        self.add_version(block, None, None)
        self.append(Entry(("", "outside_write", first), None, (), first, first + 1, False), 0)

    def _distrust_page(self, cell: Cell) -> None:
        """The storage may change, or has changed, in the middle of the write."""
        if cell.index in self.ledger.leaving and cell.page is not None:
            cell.page.wait()
            cell.page = None

    def _take_checksum(self, cell: Cell) -> None:
        if cell.index not in self._checksums and (storage := cell.storage()) is not None:
            self._checksums[cell.index] = checksum(storage)

    def pin_live_cells(self) -> None:
        """What leaves an FSDP unit is kept, so that no rerun needs the weights of another."""
        for block in list(self.ledger.blocks.values()):
            self._unmark(block, None)
            if block.cell is not None and block.cell.operation is not None:
                block.cell.operation = None
                self.pinned.add(block.cell.index)
                self._hold(block, block.storage())

    def pack(self, saved: Saved) -> None:
        """Put a cell in place of the saved tensor, if the step made it."""
        self.ledger.saved.append(weakref.ref(saved))
        tensor = saved.tensor
        if not is_plain(tensor):
            saved.tensor = tensor.detach()
            return
        storage, saved.layout = tensor.untyped_storage(), Layout.of(tensor)
        block = self.ledger.blocks.get(id(storage))
        with torch._C._DisableTorchDispatch():
            if block is None or block.cell is None:
                self.footprint.count_read(tensor, storage, self.unit)
                saved.tensor = tensor if tensor.is_leaf else tensor.detach()
                return
            if block.is_marked and not is_marked(tensor):
                self._unmark(block, tensor)
            saved.tensor = version_counter(tensor)
        saved.cell = block.cell
        block.saved.append(self.ledger.saved[-1])
        self._hold_saved(block, storage)

    def adopt(self, saved: Saved, cell: Cell | None) -> None:
        """A tensor that was saved before recording began. With no cell it cannot be rebuilt, only paged."""
        if cell is not None:
            saved.cell = cell
            self.ledger.saved.append(weakref.ref(saved))
            if cell.block is not None:
                cell.block.saved.append(self.ledger.saved[-1])
            return
        if is_plain(saved.tensor) and not self.footprint.counts(saved.tensor.untyped_storage()):
            first = len(self.sizes)
            if self.add_result(saved.tensor, None, None) is not None:
                self.append(Entry(("", "saved_earlier", first), None, (), first, first + 1, False), 0)
        self.pack(saved)

    def lend(self, cell: Cell) -> None:
        """A backward pass inside the forward pass has unpacked it, so the model holds it again."""
        block = cell.block
        if block is not None and block.cell is None:
            block.cell, self.ledger.releases[cell.index] = cell, HELD
            self._polled[block.key] = block
        self.reread.add(cell.index)

    def close(self) -> list[torch.Tensor]:
        """End the recording. Returns the tensors that outlive it, where it knows them."""
        self.poll()
        if self.unit is not None:
            self.pin_live_cells()
        survivors = []
        for block in list(self.ledger.blocks.values()):
            self._unmark(block, None)
            cell, tensor = block.cell, block.model_tensor()
            if cell is not None:
                survivors += [] if tensor is None else [tensor]
                self._distrust_page(cell)
                if cell.is_read:
                    cell.seal = Seal(block.storage(), tensor)
                    cell.seal.let_go()
            block.cell, block.saved = None, []
        for key, cell in self._given.items():
            # The next forward pass will change it again, as spectral norm does its vectors.
            if key in self._changing and cell.size <= _LARGEST_STATE:
                self._copy_given(cell)
            if cell.seal is not None:
                cell.seal.let_go()
        for table in (self._given, self._polled, self._checksums):
            table.clear()
        return survivors

    def take_back(self) -> bool:
        """Undo the writes to buffers and arguments. False, with nothing done, if one was not copied."""
        if not self.undo_limit or any(copy is None for _, copy in self.undo.values()):
            return False
        for storage, copy in self.undo.values():
            if copy is not None and storage.nbytes() == copy.nbytes():
                storage.copy_(copy)
        return True
