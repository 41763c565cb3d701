"""The slots of one step: counting the bytes that it holds, and giving some up when room is short."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.private.tensors import is_marked, is_sole_holder, strongly
from remat_opt.torch.runtime.paging import Pager
from remat_opt.torch.runtime.slots import GONE, IN_USE, MARKED, UNMARKED, Block, Slot
from remat_opt.torch.tensors import Layout, bytes_of

AMPLE = 10  # with room for so many times what is known to be needed, no care is taken of the unknown
_AFTER_A_SHORTAGE = 0.95  # of what the device has refused


class Table:
    """`live` counts every storage that the step made and that is still allocated, whoever holds it.

    `capacity` is the budget less `fixed_ram`. `gradients` is the part of it that autograd's own tensors take.
    """

    def __init__(self, device: torch.device, pager: Pager) -> None:
        self.device, self.pager = device, pager
        self.live = self.gradients = 0
        self.capacity: float = math.inf
        self.ceiling: float = math.inf  # on the capacity, once the device has run out
        self.on_shortage: Callable[[float], None] = lambda ceiling: None
        self.on_change: Callable[[], None] = lambda: None  # the caller has written to a result of the step
        self.on_claim: Callable[[float], None] | None = None  # told the bytes that it is about to hold
        self.reclaimable = 0  # beyond the capacity, from paged state, once nothing else can be given up
        self.may_page = False  # as a last resort
        self.excess: float = 0  # the most by which room could not be made
        self.paged = 0  # bytes written for want of anything else to give up
        self.slots: list[Callable[[], Any]] = []  # by number, weakly
        self.sizes: list[int] = []
        self.blocks: dict[int, Block] = {}  # by the id of the storage
        self.storages: dict[int, Callable[[], Any]] = {}  # by slot, weakly, even for values with no block
        self.spares: dict[int, None] = {}  # slots held only while there is room, oldest first
        self.leaving: dict[int, None] = {}  # slots held until their page is written, oldest first
        self.arriving: dict[int, None] = {}  # slots whose page is read ahead; it may list some that are here
        self.releases: dict[int, int] = {}  # by slot: the `clock` when the model let go of it
        self.clock = 0
        self.peers: weakref.WeakSet[Table] = weakref.WeakSet()  # of steps under the same budget
        self.inputs = 0  # the bytes of the step's own arguments, for its peers to count
        self.beside: Callable[[], int] = int  # the bytes that the budget covers outside all steps
        self.slack = 0  # left free if that can be done
        self.is_waiting = True  # for its backward pass
        self.stored_gradients = (-1, 0)  # the backward pass that makes them, and their bytes
        self._held: dict[int, None] = {}  # may list slots that have since been dropped
        self._on_free, self._is_padded = self._freed, device.type == "cuda"

    def track(self, storage: torch.UntypedStorage) -> Block:
        block = Block(storage, self._on_free)
        block.slot, block.tensor, block.watch = None, GONE, UNMARKED
        size = storage.nbytes()
        block.size = size = block_bytes(size, self.device) if self._is_padded else size
        block.key = key = id(storage)
        self.blocks[key] = block
        self.live += size
        return block

    def add(self, block: Block) -> Slot:
        """A slot for the block's present value."""
        slot = block.slot = Slot()
        slot.number, slot.size, slot.block = len(self.slots), block.size, block
        self.slots.append(weakref.ref(slot))
        self.sizes.append(block.size)
        self.storages[slot.number] = block
        return slot

    def skip_to(self, number: int) -> None:
        """Leave out the numbers of values that the table was not told of."""
        if count := number - len(self.slots):
            self.slots += [GONE] * count
            self.sizes += [0] * count

    def _freed(self, block: Block) -> None:
        self.live -= block.size
        del self.blocks[block.key]
        if block.slot is not None:
            self.releases[block.slot.number] = self.clock
            block.slot = None

    def hold(self, slot: Slot, tensor: torch.Tensor | None = None) -> bool:
        """With no tensor, take it from whoever still has its storage. Returns whether it is now held."""
        if tensor is None and slot.held is None:
            storage = None if slot.block is None else strongly(slot.block())
            if storage is None:
                return False
            tensor = bytes_of(storage) if slot.layout is None else slot.layout.view(storage)
        if tensor is not None:
            slot.held = tensor
        self._held[slot.number] = None
        return True

    def count(self, slot: Slot) -> None:
        """A value that the interpreter has put in place."""
        storage = slot.held.untyped_storage()
        slot.block = self.blocks.get(id(storage)) or self.track(storage)
        self._held[slot.number] = None

    def drop(self, slot: Slot) -> None:
        """A write keeps the storage alive, so this waits for it."""
        if slot.page is not None:
            slot.page[1].wait()
        slot.held = None

    def write(self, slot: Slot) -> bool:
        """Begin its page, if it has none. False where the caller has changed the value."""
        if (block := slot.block) is not None and block.slot is slot and block.watch == MARKED:
            if not is_marked(slot.held):
                return False
            block.watch = UNMARKED  # the transfer's pointer is no write
        if slot.page is None and not (slot.seal is not None and slot.seal.is_broken(slot.held)):
            slot.page = Layout.of(slot.held), self.pager.write(slot.held.untyped_storage())
        return slot.page is not None

    def let_go_of_written(self) -> None:
        for slot in self._in_flight():
            if slot.page is not None and slot.page[1].is_written:
                self._leave(slot)

    def _in_flight(self) -> list[Slot]:
        """The leaving slots that are being written. A write begins only when nobody else could change one."""
        found = []
        for number in list(self.leaving):
            slot = self.slots[number]()
            if slot is None or slot.held is None:
                del self.leaving[number]
            elif slot.page is not None or is_sole_holder(slot.held):
                if self.write(slot):
                    found.append(slot)
                else:
                    del self.leaving[number]
        return found

    def _leave(self, slot: Slot) -> None:
        assert slot.page is not None
        slot.page[1].wait()
        del self.leaving[slot.number]
        if not slot.is_wanted and not slot.pins:
            slot.held = None

    def used(self) -> int:
        """With what the peers hold, and the rest of the program."""
        own = self.live + self.beside()
        return (
            own + sum(x.live + x.inputs for x in self.peers if x.live or x.is_waiting) if self.peers else own
        )

    def room(self) -> float:
        return min(self.capacity, self.ceiling) - self.gradients - self.slack

    def make_room(self, need: float) -> None:
        limit = self.room() - need
        if self.used() > limit and not self.reduce_to(limit, may_page=self.may_page):
            self.excess = max(
                self.excess, self.used() + need + self.gradients - self.capacity - self.reclaimable
            )
        self.claim(need)

    def claim(self, need: float) -> None:
        """Paged state has the room that the step leaves, and now gives way."""
        if self.on_claim is not None:
            held = self.used() + self.gradients + self.slack
            self.on_claim(min(held + need, self.capacity + self.reclaimable, self.ceiling))

    def run_short(self, need: float) -> bool:
        """The device has refused `need` bytes. Give up all that can return; False if that was nothing."""
        before = self.used()
        self.ceiling = min(self.ceiling, _AFTER_A_SHORTAGE * (before + self.gradients + need))
        self.on_shortage(self.ceiling)
        self.reduce_to(-math.inf, may_page=False)
        self.reduce_to(before - max(need, 1), may_page=True)
        return self.used() < before

    def tidy_to(self, limit: float) -> bool:
        """Drop spares, then wait for writes, which spoils no plan. Returns whether that was enough."""
        tables = [self, *self.peers]
        for table in tables:
            for number in list(table.spares):
                if self.used() <= limit:
                    return True
                slot = table.slots[number]()
                if slot is None or slot.is_wanted or slot.held is None or not slot.can_return:
                    del table.spares[number]
                elif _frees_memory(slot):
                    table.drop(slot)
                    del table.spares[number]
        for table in tables:
            for slot in table._in_flight():
                if self.used() <= limit:
                    return True
                if not slot.is_wanted:
                    table._leave(slot)
        return self.used() <= limit

    def reduce_to(self, limit: float, *, may_page: bool) -> bool:
        """Tidy, give up reads, drop what can be rebuilt, the least useful first, and page, until it fits."""
        if self.tidy_to(limit):
            return True
        tables = [*self.peers, self]  # a peer's backward pass comes later
        for table in tables:
            for number in reversed(list(table.arriving)):  # the latest is needed last
                if self.used() <= limit:
                    return True
                if (slot := table.slots[number]()) is None or slot.pins < IN_USE:
                    del table.arriving[number]
                    if slot is not None:
                        slot.arrival = None
        for table in tables:
            for slot in sorted((x for x in table._idle_slots() if x.can_return), key=table._worth):
                if self.used() <= limit:
                    return True
                table.drop(slot)
        for table in tables if may_page else ():
            for slot in table._idle_slots(waiting=True):
                if self.used() <= limit:
                    return True
                is_new = slot.page is None
                if table.write(slot):
                    self.paged += slot.size * is_new
                    table.drop(slot)
        return self.used() <= limit

    def _idle_slots(self, *, waiting: bool = False) -> Iterator[Slot]:
        """Oldest first. `waiting` adds those that a rerun under way will read, but not at once."""
        for number in sorted(self._held):
            slot = self.slots[number]()
            if slot is None or slot.held is None:
                del self._held[number]
            elif _frees_memory(slot, waiting):
                yield slot

    def _worth(self, slot: Slot) -> float:
        """The greedy rule: cost over size and time until it is read, which is longest for the oldest."""
        seconds = 0.0 if slot.call is None else slot.call.seconds
        return seconds / (slot.size * (len(self.slots) - slot.number)) if slot.is_wanted else -math.inf


def _frees_memory(slot: Slot, waiting: bool = False) -> bool:
    return slot.size > 0 and slot.pins < (IN_USE if waiting else 1) and is_sole_holder(slot.held)
