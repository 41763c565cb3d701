"""The values of one forward pass: which slot each storage holds, as calls read, write and save them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.planning.records import KEEP, KEEP_AND_PAGE, PAGE, SPARE
from remat_opt.torch.private.autograd import next_sequence_number
from remat_opt.torch.private.tensors import (
    is_marked,
    is_plain,
    is_sole_holder,
    mark,
    strongly,
    version_counter,
    version_of,
    whole_of,
)
from remat_opt.torch.runtime.slots import GONE, IN_USE, MARKED, SHARED, UNMARKED, Block, Several, Slot, View
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.seals import LARGEST_COPY, Seal, is_better_copied, unmarked
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.saved import Saved
from remat_opt.torch.tensors import Layout, bytes_of, span_of

_Tensor, _Parameter, _ref = torch.Tensor, torch.nn.Parameter, weakref.ref


class Unusual(Exception):
    """An argument that the step's program had no cause to expect."""


class Tape:
    """A tensor that the step did not make is *given*. A read of one gets a slot of its own, with a seal."""

    def __init__(self, table: Table, footprint: Footprint, saved: list["weakref.ref[Saved]"]) -> None:
        self.table, self.footprint, self.saved = table, footprint, saved
        self.is_following = False  # a program vouches for what the step reads, so that is not counted again
        self.depart: Callable[[], None] = GONE  # from the program, which did not foresee a write
        self.fates: Sequence[int] = []  # by slot
        self.trusted: Container[int] = ()  # slots that autograd holds as they are, and the caller does not
        self.pinned: set[int] = set()  # slots that must stay, though their call could be rerun
        self.copies = 0  # bytes of given values that were saved from being overwritten
        self.first_node = next_sequence_number()
        self.unit: str | None = None  # of FSDP
        self.undo: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage | None]] = {}
        self.undo_limit: float = 0  # the largest storage to copy, so that the forward pass can be taken back
        self._given: defaultdict[int, list[weakref.ref[Slot]]] = defaultdict(list)  # by the id of a storage
        self._changing: set[int] = set()  # given storages that the step has written
        self._weights: dict[tuple[int, int], weakref.ref[Slot]] = {}  # one slot serves all reads of each
        self._snapshots: dict[tuple[int, Layout], weakref.ref[Slot]] = {}
        self._layouts: dict[Layout, Layout] = {}
        self._polled: dict[int, Block] = {}  # held by both the tape and the model

    def described(
        self, arguments: Iterable[Any], inputs: list[Slot], as_views: bool, grads: bool
    ) -> list[Any]:
        """Arguments for a rerun. With `grads`, a view needs a gradient if its tensor does now."""
        found: list[Any] = []
        blocks = self.table.blocks
        for x in arguments:
            if isinstance(x, _Tensor):
                block = blocks.get(id(x.untyped_storage()))
                if block is not None and block.watch == MARKED and block.tensor() is x and is_marked(x):
                    slot, is_whole = block.slot, True
                else:
                    slot, is_whole = self._slot_to_read(x)
                assert slot is not None
                if slot.call is None and slot.held is None:
                    self.hold(slot, x)
                slot.is_read = True
                inputs.append(slot)
                if as_views or not is_whole:
                    layout = slot.layout if is_whole and slot.layout else Layout.of(x)
                    found.append(View(slot, layout, grads and x.requires_grad))
                else:
                    found.append(slot)
            elif type(x) is list or (type(x) is tuple and any(isinstance(y, _Tensor | list) for y in x)):
                found.append(Several(type(x), self.described(x, inputs, as_views, grads)))
            elif type(x) is np.ndarray:  # which may change unseen
                raise Unusual
            else:
                found.append(x)
        return found

    def _slot_to_read(self, tensor: torch.Tensor) -> tuple[Slot, bool]:
        """With whether the tensor is laid out as the slot holds it."""
        if type(tensor) is not _Parameter and not is_plain(tensor):
            raise Unusual
        slot = self.slot_of(tensor)
        block = None if slot is None else slot.block
        if slot is None or block is None or block.watch == SHARED:
            return self._given_slot(tensor, is_shared=slot is not None), True
        if block.watch == UNMARKED:
            slot.seal = None if self.is_following or slot.call else Seal(bytes_of(tensor.untyped_storage()))
            block.watch = MARKED if is_marked(tensor) or mark(tensor) else UNMARKED
        return slot, block.tensor() is tensor

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        """Of its present value, which is a new one after work that was not seen. None if it is given."""
        block = self.table.blocks.get(id(tensor.untyped_storage()))
        if block is None:
            if self.is_following or self.footprint.counts(tensor):
                return None
            if whole_of(tensor).grad_fn is not None and tensor.device == self.table.device:
                return self.add(tensor)
            self.footprint.count_read(tensor, self.unit)
            return None
        if block.watch == MARKED and block.slot is not None and not is_marked(tensor):
            if block.slot.seal is None or block.slot.seal.is_broken(tensor):
                self.depart()
                self._retire(block, tensor, is_intact=False)
                self.new_version(block, tensor)
            block.watch = UNMARKED if tensor.untyped_storage().resizable() else SHARED
        return block.slot

    def _given_slot(self, tensor: torch.Tensor, *, is_shared: bool) -> Slot:
        is_weight = type(tensor) is _Parameter or isinstance(whole_of(tensor), _Parameter)
        key = id(tensor.untyped_storage())
        if (slot := self._weights.get((key, id(tensor)), GONE)()) is not None:
            return slot
        if is_shared or is_better_copied(tensor, is_weight=is_weight):
            return self._snapshot(tensor)
        slot = Slot()
        slot.held = tensor.data
        slot.seal = None if is_weight and self.unit is not None else Seal(tensor)  # FSDP writes its own anew
        self._given[key].append(reference := _ref(slot))
        if type(tensor) is _Parameter:
            self._weights[key, id(tensor)] = reference
        return slot

    def _snapshot(self, tensor: torch.Tensor) -> Slot:
        """A copy of a tensor that may change unseen. It serves again for as long as the two are equal."""
        key, span = (id(tensor.untyped_storage()), Layout.of(tensor)), span_of(tensor)
        slot = self._snapshots.get(key, GONE)() if tensor.is_cpu else None
        if slot is None or not torch.equal(span_of(slot.held).view(torch.uint8), span.view(torch.uint8)):
            self._snapshots[key] = _ref(slot := Slot())
            slot.held = self._counted(span.clone()).as_strided(tensor.shape, tensor.stride())
            slot.layout = Layout.of(slot.held)
        return slot

    def _counted(self, copy: torch.Tensor, *, is_given: bool = True) -> torch.Tensor:
        if copy.device == self.table.device:
            self.copies += self.table.track(copy.untyped_storage()).size * is_given
        return copy

    def add(self, tensor: torch.Tensor, block: Block | None = None) -> Slot:
        block = block or self.table.track(tensor.untyped_storage())
        slot = self.table.add(block)
        slot.layout, block.tensor = self._layout_of(tensor), _ref(tensor)
        return slot

    def _layout_of(self, tensor: torch.Tensor) -> Layout:
        """Equal ones are one object, of which a long loop has few."""
        layout = Layout.of(tensor)
        return self._layouts.setdefault(layout, layout)

    def apply(self, slot: Slot, tensor: torch.Tensor, fate: int) -> None:
        if fate != SPARE:
            slot.is_wanted = fate in (KEEP, KEEP_AND_PAGE)
            self.hold(slot, tensor)
            if fate in (PAGE, KEEP_AND_PAGE):
                self.table.leaving[slot.number] = None

    def hold(self, slot: Slot, tensor: torch.Tensor) -> None:
        """`tensor` is any on its storage."""
        block, layout = slot.block, slot.layout
        assert block is not None
        is_whole = layout is None or block.tensor() is tensor
        self.table.hold(slot, tensor.data if is_whole or layout is None else layout.view_of(tensor.data).data)
        self._polled[block.key] = block

    @property
    def shared_count(self) -> int:
        return len(self._polled)

    def poll(self) -> None:
        """Notice which of the held slots the model has let go. For the others, their freeing says so."""
        for block in list(self._polled.values()):
            slot = block.slot
            if slot is not None and slot.held is not None:
                if not is_sole_holder(slot.held):
                    continue
                self._unmark(block, slot.held)
                assert block.slot is not None
                self.table.releases[block.slot.number], block.slot = self.table.clock, None
            del self._polled[block.key]

    def before_writing(self, tensor: torch.Tensor) -> Block | None:
        """Copy the value if it must outlive the write. Returns its block, where the step made it."""
        storage = tensor.untyped_storage()
        slot = self.slot_of(tensor)
        if slot is not None and (block := slot.block) is not None:
            self._retire(block, tensor, is_intact=True)
            return block
        self._changing.add(id(storage))
        if id(storage) in self._given:
            self._weights.clear()
        self._copy_given(storage)
        unmarked([tensor])
        if self.undo_limit and id(storage) not in self.undo:
            is_small = storage.nbytes() <= self.undo_limit
            copy = self._counted(bytes_of(storage).clone(), is_given=False) if is_small else None
            self.undo[id(storage)] = storage, None if copy is None else copy.untyped_storage()
        return None

    def _copy_given(self, storage: torch.UntypedStorage) -> None:
        readers = [x for each in self._given.pop(id(storage), ()) if (x := each()) is not None]
        readers = [x for x in readers if x.seal is None or not x.seal.is_broken(x.held)]
        copy = self._counted(bytes_of(storage).clone()) if readers else None
        for slot in readers:
            slot.held, slot.seal = Layout.of(slot.held).view_of(copy), None

    def _retire(self, block: Block, tensor: torch.Tensor, *, is_intact: bool) -> None:
        """The block is about to get another value or, unless `is_intact`, has got one."""
        old, storage = block.slot, tensor.untyped_storage()
        assert old is not None
        must_stay = old.is_wanted or old.number in self.table.leaving or (old.call is None and old.is_read)
        self.table.releases[old.number], old.held, old.block, old.seal = self.table.clock, None, None, None
        unmarked([tensor])
        if must_stay and is_intact:
            self.table.make_room(old.size)
            copy = bytes_of(storage).clone()
            old.held = copy if old.layout is None else old.layout.view_of(copy).data
            self.table.count(old)

    def new_version(self, block: Block, tensor: torch.Tensor, *, is_shared: bool = False) -> Slot:
        """After a write. What autograd saved of the storage now means its new value, as in eager."""
        old, table = block.slot, self.table
        size = block_bytes(tensor.untyped_storage().nbytes(), table.device)  # an `out=` may have grown
        table.live, block.size = table.live + size - block.size, size
        slot = self.add(tensor, block)
        block.watch = SHARED if is_shared or block.watch == SHARED else UNMARKED
        for saved in self._saved_of(old):
            saved.slot, slot.saved = slot, (*slot.saved, _ref(saved))
            self._count_versions(saved, tensor)
            if slot.held is None:
                self.hold(slot, tensor)
                table.spares[slot.number] = None
        return slot

    def _saved_of(self, slot: Slot | None) -> list[Saved]:
        return [x for each in (slot.saved if slot else ()) if (x := each()) is not None and x.slot is slot]

    def _count_versions(self, saved: Saved, otherwise: torch.Tensor | None) -> None:
        base = strongly(saved.base())
        if base is None and otherwise is not None and version_of(otherwise) - saved.version in (0, 1):
            base = otherwise  # the model has gone on with a detached alias, which has the same counter
        if saved.counter is None and base is not None:
            saved.counter = version_counter(base)

    def expose(self, tensor: torch.Tensor, *, is_shared: bool) -> None:
        """The model is about to get a pointer. For a weight, which is large, its seal has to do."""
        if isinstance(whole_of(tensor), _Parameter) and tensor.nbytes > LARGEST_COPY:
            return self._weights.clear()
        block = self.table.blocks.get(id(tensor.untyped_storage()))
        if block is not None:
            self.depart()
        if (block is None or block.watch != SHARED) and (block := self.before_writing(tensor)) is not None:
            self.new_version(block, tensor, is_shared=is_shared)
            block.tensor = GONE

    def forget_layout(self, tensor: torch.Tensor) -> None:
        """Its shape or its storage is about to change."""
        self._weights.clear()
        if (block := self.table.blocks.get(id(tensor.untyped_storage()))) is not None:
            self._unmark(block, tensor)
            block.tensor = GONE

    def _unmark(self, block: Block, tensor: torch.Tensor) -> None:
        """A last look for a write that was not seen."""
        if block.watch == MARKED and self.slot_of(tensor) and unmarked([tensor]):
            block.watch = UNMARKED

    def pin(self, slot: Slot, *, may_page: bool) -> None:
        """From now on it is never rebuilt."""
        if slot.block is not None and self.table.hold(slot):
            self._polled[slot.block.key] = slot.block
            self.pinned.update([slot.number] * (slot.call is not None))
            slot.call, slot.pins = None, slot.pins if may_page else IN_USE

    def pin_live_slots(self) -> None:
        """What leaves an FSDP unit is kept, so that no rerun needs the weights of another."""
        for block in list(self.table.blocks.values()):
            if block.slot is not None:
                self.pin(block.slot, may_page=True)

    def save(self, saved: Saved, slot: Slot | None) -> None:
        """Put the slot in place of a tensor that autograd saves."""
        tensor = saved.tensor
        saved.version = version_of(tensor)
        if slot is None:
            # Holding a result as it is would make a cycle with its node.
            saved.counter = saved.tensor = tensor if whole_of(tensor).is_leaf else tensor.detach()
            return
        assert slot.block is not None
        saved.slot, saved.tensor, saved.base = slot, None, _ref(whole_of(tensor))
        saved.layout = slot.layout if slot.block.tensor() is tensor else self._layout_of(tensor)
        slot.saved = (*slot.saved, self.saved[saved.ordinal])
        if slot.held is None and (slot.call is None or self.fates[slot.number] == SPARE):
            self.hold(slot, tensor)
            self.table.spares[slot.number] = None

    def catch_up(self) -> None:
        """Count what bare calls have made, and what autograd holds as it is. That can only be paged."""
        table = self.table
        for reference in table.slots:  # once the tape is closed, blocks no longer name their slots
            if (slot := reference()) is not None and slot.block is not None and slot.held is not None:
                slot.block.slot = slot.block.slot or slot
        for reference in list(table.storages.values()):
            if (storage := strongly(reference())) is not None and id(storage) not in table.blocks:
                self.add(bytes_of(storage))
        for ordinal, reference in enumerate(self.saved):
            saved = reference()
            if saved is None or saved.slot is not None or saved.counter is None:
                continue
            saved.ordinal, tensor, version = ordinal, saved.tensor, saved.version
            is_given = not is_plain(tensor) or isinstance(whole_of(tensor), _Parameter)
            is_given = is_given or self.footprint.counts(tensor)
            if not is_given and tensor.device == table.device:
                block = table.blocks.get(id(tensor.untyped_storage()))
                self.save(saved, (block and block.slot) or self.add(tensor, block))
                saved.counter, saved.version = version_counter(tensor), version

    def lend(self, slot: Slot) -> None:
        """A backward pass inside the forward pass has unpacked it, so the model holds it again."""
        block = slot.block
        if block is not None and block.slot is slot:
            self._unmark(block, slot.held)
        elif block is not None and block.slot is None:
            block.slot, block.tensor, block.watch, self._polled[block.key] = slot, GONE, UNMARKED, block
            self.table.releases.pop(slot.number, None)

    def close(self) -> tuple[list[torch.Tensor], set[int]]:
        """End the forward pass. Returns the tensors that outlive it, where it knows them, and their slots."""
        if self.unit is not None:
            self.pin_live_slots()
        survivors, slots = [], set()
        for block in list(self.table.blocks.values()):
            slot = block.slot
            if slot is None:
                continue
            if slot.held is not None and is_sole_holder(slot.held):
                self._unmark(block, slot.held)
                self.table.releases.setdefault(slot.number, self.table.clock)
            elif slot.number in self.trusted and slot.held is not None:
                self._unmark(block, slot.held)
            elif (storage := strongly(block())) is not None:
                tensor = strongly(block.tensor())
                survivors += [] if tensor is None else [tensor]
                slots.add(slot.number)
                self._seal(block, bytes_of(storage))
            block.slot = None
        for key in self._changing & self._given.keys():
            # The next forward pass will change it again, as spectral norm does its vectors.
            slot = next(filter(None, (each() for each in self._given[key])), None)
            if slot is not None and (storage := slot.held.untyped_storage()).nbytes() <= LARGEST_COPY:
                self._copy_given(storage)
        for table in (self._given, self._polled):
            table.clear()
        return survivors, slots

    def _seal(self, block: Block, tensor: torch.Tensor) -> None:
        """The caller can reach a value that outlives the forward pass."""
        self._unmark(block, tensor)
        slot = block.slot
        assert slot is not None
        for saved in self._saved_of(slot):
            self._count_versions(saved, None)
        if slot.is_read and slot.layout is not None:  # a cast stays in autocast's cache, out of reach
            slot.seal = Seal(tensor)

    @property
    def can_be_taken_back(self) -> bool:
        return self.undo_limit > 0 and all(copy is not None for _, copy in self.undo.values())

    def take_back(self) -> bool:
        """Undo the writes to buffers and arguments. False, with nothing done, if one was not copied."""
        if not self.can_be_taken_back:
            return False
        for storage, copy in self.undo.values():
            if copy is not None and storage.nbytes() == copy.nbytes():
                storage.copy_(copy)
        return True
