"""Running a step by a routine. Each operation is checked against it, and only those to be rerun are noted.

This is the path that most steps take, so it trades tidiness for few calls.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from remat_opt.torch.devices import block_bytes
from remat_opt.torch.tape.cells import Saved, owned, saving_node
from remat_opt.torch.tape.changes import Seal, version_counter
from remat_opt.torch.tape.follower import is_last_pass
from remat_opt.torch.tape.ledger import use_count
from remat_opt.torch.tape.notes import EMPTY, GIVEN, SCRATCH, Note, Notes
from remat_opt.torch.tape.operators import KNOWN, Mode, chosen, flat_results, operator_of, unseen_by_dynamo
from remat_opt.torch.tape.recall import recall
from remat_opt.torch.tape.routine import Line, Routine
from remat_opt.torch.tape.shortcut import Shortcut
from remat_opt.torch.tape.step import Step
from remat_opt.torch.tensors import Layout, is_plain

_Tensor = torch.Tensor
_HAS_TENSORS = (torch.Tensor, list)
_new_tuple = tuple.__new__
_UNCHANGED = torch.empty(0, device="cpu")  # its version stays as it is


class _Departure(Exception):
    """The step is not the routine's."""


class _Mode(Mode):
    def __init__(self, repeat: "Repeat") -> None:
        super().__init__()
        self.repeat = repeat

    @unseen_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, repeat = KNOWN.get(id(func)) or operator_of(func), self.repeat
        if (step := repeat.step) is None:
            if operator.touches_no_values:
                return operator.call(*args, **kwargs)
            if types and operator.defers_to(types):
                return NotImplemented
            try:
                line, note = repeat.before(operator, args, kwargs)
            except _Departure:
                step = repeat.depart()
            else:
                result = operator.call(*args, **kwargs)
                if not repeat.after(line, note, result):
                    repeat.depart()
                return result
        return step.recorder.__torch_dispatch__(func, types, args, kwargs)


class Repeat(Shortcut):
    """No tensor may be larger than the routine's, and no more than `capacity` bytes may be alive."""

    def __init__(
        self,
        routine: Routine,
        capacity: int,
        device: torch.device,
        new_step: Callable[[], Step],
        on_departure: Callable[[], None],
    ) -> None:
        super().__init__(routine.peak, new_step, on_departure)
        self._routine, self._capacity, self._device = routine, capacity, device
        self._notes = Notes(len(routine.lowered.sizes))
        self._is_padded = device.type == "cuda"
        self._live = 0
        self._dead: list[weakref.ref[torch.UntypedStorage]] = []
        self._on_free = self._dead.append
        self._sizes: dict[int, int] = {}  # by the id of a reference
        self._witnesses: dict[int, weakref.ref[torch.Tensor]] = {}
        self._mode: _Mode | None = None
        self._stop = -1
        self._waiting: dict[int, list[tuple[weakref.ref[Saved], int]]] = {}  # with their cells, by stop

    def begin(self) -> None:
        self._mode = _Mode(self)
        self._mode.__enter__()

    def before(self, operator: Any, args: Any, kwargs: Any) -> tuple[Line, Note | None]:
        notes, lines, dead = self._notes, self._routine.lines, self._dead
        while dead:
            self._live -= self._sizes.pop(id(dead.pop()))
        if notes.position == len(lines):
            raise _Departure
        line = lines[notes.position]
        if line.func is not operator.func or self._live + line.need > self._capacity:
            raise _Departure
        scratch: Any = ()
        if line.writes:
            if operator.training_at is not None and args[operator.training_at]:
                scratch = chosen(operator.statistics, args, kwargs)
            written = [self._written_cell(x) for x in (*chosen(operator.written, args, kwargs), *scratch)]
            if tuple(dict.fromkeys([cell for cell in written if cell >= 0])) != line.entry.written:
                raise _Departure
        note = self._note(line, operator, args, kwargs, scratch) if line.is_rerun else None
        if line.writes:
            self._overwrite(line)
        return line, note

    def _cell_of(self, tensor: torch.Tensor) -> int:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # it has none
            raise _Departure from None
        cell = self._notes.cells.get(id(storage), GIVEN)
        reference = None if cell == GIVEN else self._notes.storages[cell]
        if reference is None or id(reference()) != id(storage):
            return GIVEN
        if tensor.is_neg() or tensor.is_conj() or not storage.resizable():  # as `numpy()` leaves it
            raise _Departure
        return cell

    def _written_cell(self, tensor: torch.Tensor) -> int:
        if id(tensor.untyped_storage()) in self._notes.given:
            raise _Departure
        return self._cell_of(tensor)

    def _note(self, line: Line, operator: Any, args: Any, kwargs: Any, scratch: Any) -> Note:
        cells: list[int] = []
        if operator.ignores_inputs:
            return Note(EMPTY, [], {}, False, None, [])
        described = [self._use(x, cells, scratch) if isinstance(x, _HAS_TENSORS) else x for x in args]
        named = {name: self._use(x, cells, scratch) for name, x in kwargs.items()} if kwargs else kwargs
        if tuple(cells) != line.entry.inputs:
            raise _Departure
        seeds = operator.seeds(args, kwargs) if operator.is_random else None
        return _new_tuple(Note, (operator, described, named, torch.is_grad_enabled(), seeds, []))

    def _use(self, x: Any, cells: list[int], scratch: Any) -> Any:
        if not isinstance(x, _Tensor):
            return [self._use(item, cells, scratch) for item in x] if type(x) is list else x
        if scratch and any(x is each for each in scratch):
            return SCRATCH, Layout.of(x)
        cell = self._cell_of(x)
        if cell != GIVEN:
            cells.append(cell)
            if cell in self._routine.survivors:
                self._witnesses[cell] = weakref.ref(x if x._base is None else x._base)
            return cell, x.dtype, x.shape, x.stride(), x.storage_offset()
        if not is_plain(x):
            raise _Departure
        storage = x.untyped_storage()
        seal = self._notes.given.get(id(storage)) or self._notes.given.setdefault(
            id(storage), Seal(storage, x)
        )
        return GIVEN, x.detach(), seal

    def _overwrite(self, line: Line) -> None:
        notes = self._notes
        for new, old in enumerate(line.entry.written, line.entry.first):
            reference = notes.storages[new] = notes.storages[old]
            assert reference is not None
            storage, notes.storages[old] = owned(reference()), None
            notes.cells[id(storage)], notes.successors[old], notes.sizes[new] = new, new, notes.sizes[old]
            if new in self._routine.kept:
                notes.held[new] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            if (kept := notes.held[old]) is not None:
                notes.held[old] = kept.new_empty(0).set_(storage.clone())
                notes.storages[old] = self._track(notes.held[old].untyped_storage(), notes.sizes[old])

    def after(self, line: Line, note: Note | None, result: Any) -> bool:
        """Returns whether the results are as small as the routine's."""
        notes, is_within = self._notes, True
        for position, cell, most, is_kept in line.results:
            tensor = (
                result if position is None else (*flat_results(result), *[None] * (position + 1))[position]
            )
            if tensor is None:
                is_within, note = False, None
                continue
            storage = tensor.untyped_storage()
            size = storage.nbytes() if most else 0
            if self._is_padded:
                size = block_bytes(size, self._device)
            is_within = is_within and size <= most
            reference = notes.storages[cell] = weakref.ref(storage, self._on_free)
            notes.cells[id(storage)] = cell
            notes.sizes[cell] = self._sizes[id(reference)] = size
            self._live += size
            if is_kept:
                notes.held[cell] = tensor.detach()
            if note is not None:
                note.strides.append((tensor.dtype, tensor.stride()))
                if note.operator is EMPTY:
                    note.args.extend((list(tensor.shape), list(tensor.stride())))
                    note.kwargs.update(dtype=tensor.dtype, device=tensor.device)
        if note is not None:
            notes.notes[notes.position] = note
        notes.position += 1
        return is_within

    def _track(self, storage: torch.UntypedStorage, size: int) -> "weakref.ref[torch.UntypedStorage]":
        reference = weakref.ref(storage, self._on_free)
        self._sizes[id(reference)] = size
        self._live += size
        return reference

    @unseen_by_dynamo
    def pack(self, tensor: torch.Tensor) -> Saved:
        if self.step is not None:
            return self.step.pack(tensor)
        packs, count = self._routine.packs, len(self._saved)
        try:
            size, cell, last_cell, stop, may_be_result, may_change = packs[count]
            if tensor.numel() * tensor.element_size() > size or (cell >= 0 and self._cell_of(tensor) != cell):
                raise _Departure
        except (_Departure, IndexError):
            return self.depart().pack(tensor)
        if cell >= 0 and not may_change:
            stand_in = _UNCHANGED
        elif cell < 0 and (
            not may_be_result or tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)
        ):
            stand_in = tensor
        else:
            with torch._C._DisableTorchDispatch():
                stand_in = tensor.detach() if cell < 0 else version_counter(tensor)
        # Not the routine's node: the operation that saves it may yet turn out to be another.
        saved = Saved(stand_in, self, count, saving_node())
        self._saved.append(weakref.ref(saved))
        if cell >= 0:
            saved.layout = _new_tuple(
                Layout, (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device)
            )
            self._waiting.setdefault(stop, []).append((self._saved[-1], last_cell))
        return saved

    def depart(self) -> Step:
        """In the forward pass. The mode stays, and passes each operation on to the step."""
        self.step = self._as_step()
        self.step.begin(enters_mode=False)
        return self.step

    def _finish_forward(self) -> None:
        mode, self._mode = self._mode, None
        assert mode is not None
        mode.__exit__(None, None, None)
        if self.step is not None:
            self.step.close()
            return
        notes, routine = self._notes, self._routine
        live = self._live - sum(self._sizes[id(reference)] for reference in self._dead)
        if (
            (notes.position, len(self._saved)) != (len(routine.lines), len(routine.packs))
            or live > routine.bytes_at_end
            or not all(_is_ours_alone(notes.held[cell]) for cell in routine.private)
        ):
            self.step = self._as_step()
            self.step.close()
            return
        for cell in routine.survivors & routine.kept:
            notes.seals[cell] = Seal(notes.held[cell].untyped_storage(), owned(self._witnesses[cell]()))
        for seal in (*notes.given.values(), *notes.seals.values()):
            seal.let_go()

    @unseen_by_dynamo
    def unpack(self, saved: Saved) -> torch.Tensor:
        stop = self._routine.packs[saved.ordinal].stop
        if stop != self._stop and (stop >= 0 or saved.layout is not None) and not self._advance(stop):
            if self._mode is not None:
                self.depart()
            else:
                self.hand_over()
            return saved.owner.unpack(saved)
        return saved.tensor if saved.layout is None else saved.rebuilt

    def _advance(self, position: int) -> bool:
        """Do what the plan does before a node. False where the backward pass is not the plan's."""
        notes = self._notes
        if self._mode is not None or position != self._stop + 1 or not is_last_pass():
            return False
        if position == 0 and any(
            x.is_broken(notes.held[cell].untyped_storage()) for cell, x in notes.seals.items()
        ):
            return False
        self._stop, self._is_spent, notes.is_in_backward = position, True, True
        reruns, frees = self._routine.stops[position]
        if reruns:
            with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
                for number, makes, spent in reruns:
                    notes.rerun(number, self._routine.lines[number], makes, spent)
        for reference, cell in self._waiting.pop(position, ()):
            if (saved := reference()) is not None:
                assert saved.layout is not None
                saved.rebuilt = notes.view(cell, *saved.layout[:4])
        for cell in frees:
            notes.held[cell] = None
        return True

    def _as_step(self) -> Step:
        self._on_departure()
        step = self._new_step()
        saved = [x for reference in self._saved if (x := reference()) is not None]
        recall(step, self._routine, self._notes, saved)
        self._saved, self._notes = [], Notes(0)
        return step

    def hand_over(self) -> None:
        seals = self._notes.seals
        step = self._as_step()
        step.close()
        for index, seal in seals.items():
            if (cell := step.tape.ledger.cells[index]()) is not None:
                cell.seal = seal
        step.follow_late(self._routine.directions, self._capacity)


def _is_ours_alone(tensor: torch.Tensor | None) -> bool:
    storage = None if tensor is None else tensor.untyped_storage()
    return storage is None or use_count(storage._cdata) <= 2  # the tensor, and the storage's Python object
