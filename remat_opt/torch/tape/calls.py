"""Running one call by its line: noting it if it may be rerun, and giving slots to what it makes and saves."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from remat_opt.torch.call_rules import options_of, roles_of, with_tensors
from remat_opt.torch.conditions import conditions_now
from remat_opt.torch.generators import Seeds
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import Line
from remat_opt.torch.private.autograd import is_latest_clone, next_sequence_number
from remat_opt.torch.private.modes import unseen_by_dynamo, without_function_modes
from remat_opt.torch.private.tensors import base_of, is_alias_of, is_plain, mark, version_of
from remat_opt.torch.runtime.slots import GONE, MARKED, SHARED, Call, View
from remat_opt.torch.seals import checksum, mark_again, marked, unmarked
from remat_opt.torch.tape.casts import Made, add_casts
from remat_opt.torch.tape.saved import Saved, bytes_kept
from remat_opt.torch.tape.scribe import Scribe
from remat_opt.torch.tape.tape import Tape, Unusual
from remat_opt.torch.tensors import flat, plain_tensors, tensors_in

Keywords = Mapping[str, Any]

_Tensor, _STRIDED, _ref = torch.Tensor, torch.strided, weakref.ref
_AGAIN: Any = object()


class Caller:
    """With a program, a call is only checked against its next line, and most are not noted.

    With none, or once the step has left it, the scribe makes each line. A line is run alike either way.
    """

    def __init__(self, tape: Tape, scribe: Scribe, follower: Any, program: Program | None) -> None:
        self._tape, self._table, self._scribe, self._follower = tape, tape.table, scribe, follower
        self._lines, self._position, self._room = program and program.lines, 0, tape.table.room()
        self._storages, self._stream = tape.table.storages, scribe.stream
        self.on_departure: Callable[[], None] | None = None
        self.pending: list[Saved] | None = None  # saved inside the running call
        self._needs_all = False  # of those, and not only the ones that get a slot
        self.is_below = False  # calls are now operators, below autograd
        self._most_bytes: Iterator[int] = iter(program.most_bytes if program else ())
        if program is not None:
            self._known = program.lowered.recording
            tape.is_following, tape.fates, tape.trusted = True, program.fates, program.saved_as_they_are
            self._slotted, self._sizes = program.slotted, self._known.sizes
            tape.depart = self.depart
            self._is_wary = self._stream is not None or bool(program.directions.paged)

    def depart(self) -> None:
        if self._lines:
            lines, self._lines, self._most_bytes = self._lines[: self._position], None, iter(())
            with without_function_modes():
                self._scribe.resume(lines)
            self._tape.is_following = False
            if self.on_departure is not None:
                self.on_departure()

    def end(self) -> None:
        if self._lines:
            line = self._lines[self._position]
            is_held = any(self._storages.get(x, GONE)() is not None for x in line.let_go)
            if line.func or is_held:
                self.depart()
            else:
                self._table.skip_to(len(self._sizes))

    def line_for(self, key: Any, func: Any, args: Any, kwargs: Keywords) -> Line:
        """`key` is the function, or the class of a custom one.

        A step takes no more memory than its program if no value is larger, and none lives for longer.
        """
        if self._lines:
            line = self._lines[self._position]
            options = line.options
            if line.func is key and (options == options_of(args, kwargs) if options else not kwargs):
                for number in line.let_go:
                    if self._storages.get(number, GONE)() is not None:
                        break
                else:
                    if not self._is_wary or self._may_go_on(line):
                        self._position += 1
                        return line
            self.depart()
        self._table.let_go_of_written()
        return self._scribe.line_for(key, func, args, kwargs, is_below=self.is_below)

    def _may_go_on(self, line: Line) -> bool:
        table = self._table
        if table.leaving:
            table.let_go_of_written()
        has_room = not table.leaving or table.tidy_to(self._room - line.need)
        return has_room and self._scribe.is_on_its_stream()

    def run_bare(self, line: Line, func: Any, args: Any, kwargs: Keywords) -> Any:
        """Most calls of a known step take this path. All that it keeps is a weak reference."""
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
            if (number := line.result) < 0:
                if (args and result is args[0]) or _new_bytes(result, args, self._table.device) <= line.need:
                    return result
            elif isinstance(result, _Tensor) and result.layout is _STRIDED:
                storage = result.untyped_storage()
                if storage.nbytes() <= self._sizes[number]:
                    self._storages[number] = _ref(storage)
                    return result
        except torch.OutOfMemoryError:
            self.depart()
            if not self._table.run_short(line.need):
                raise
            result = _AGAIN  # tried again below, once no traceback holds the first try's tensors
        result = func(*args, **kwargs) if result is _AGAIN else result
        self.depart()
        for tensor in plain_tensors(result):
            self._tape.slot_of(tensor)
        return result

    def run_plain(self, line: Line, func: Any, args: Any, kwargs: Keywords) -> Any:
        """A bare call whose result then gets a slot."""
        tape = self._tape
        pending: list[Saved] = []
        self.pending = pending
        try:
            result = self.run_bare(line, func, args, kwargs)
        except BaseException:
            self._let_go(pending)
            raise
        finally:
            self.pending = None
        if args and isinstance(args[0], _Tensor) and self._lines and is_alias_of(result, args[0]):
            self.depart()
        call = self._note(line, func, args, kwargs) if line.is_noted and self._lines else None
        if self._lines:
            self._table.skip_to(number := line.result)
            slot = tape.add(result)
            if call is not None:
                call.numbers = (number,)
                if call.conditions and call.conditions.modes:
                    self._attach(call, line, [(slot, result)])
                elif slot.block is not None and mark(result):
                    slot.call, slot.block.watch = call, MARKED
            if fate := tape.fates[number]:
                tape.apply(slot, result, fate)
        for saved in pending:
            self._save(saved)
        return result

    def run(self, line: Line, func: Any, args: Any, kwargs: Keywords) -> Any:
        traits, tape, slots, is_noted = line.traits, self._tape, self._table.slots, line.is_noted
        call = seeds = None
        if self._lines is not None:
            self._table.skip_to(line.first)
        written: Sequence[tuple[Any, torch.Tensor]] = ()
        tensors = plain_tensors((*args, *kwargs.values()))
        if traits.written:
            call, is_noted = self._note(line, func, args, kwargs) if is_noted else None, False
            written = [(tape.before_writing(tensors[i]), tensors[i]) for i in traits.written]
        watched = unmarked(tensors) if traits.takes_pointers else marked(tensors)
        read = (x for i, x in enumerate(tensors) if i not in traits.written and not x.is_inference())
        versions = [(x, version_of(x)) for x in read] if traits.is_custom else ()
        if traits.draws:
            generator = next((x for x in (*args, *kwargs.values()) if type(x) is torch.Generator), None)
            seeds = Seeds(self._table.device, generator, everything=traits.draws_elsewhere)
        pending: list[Saved] = []
        self.pending, self._needs_all = pending, True
        try:
            try:
                result = func(*args, **kwargs) if kwargs else func(*args)
            except torch.OutOfMemoryError:
                self.depart()
                if written or not traits.may_rerun or not self._table.run_short(self._scribe.need_of(line)):
                    raise
                result = _AGAIN  # tried again below, once no traceback holds the first try's tensors
            if result is _AGAIN:
                self._let_go(pending)
                if seeds is not None:
                    seeds.restore()
                result = func(*args, **kwargs)
        except BaseException:
            self._let_go(pending)
            raise
        finally:
            self.pending, self._needs_all = None, False
        is_foreseen = not line.roles or line.roles == roles_of(tensors)
        if self._lines and (len(tape.saved) != line.saved or len(slots) != line.first):
            is_foreseen = False
        if moved := [x.untyped_storage() for x, old in versions if version_of(x) != old]:
            is_foreseen = traits.may_rerun = False  # its trial saw no write, so the marks must tell of it
            watched = [x for x in watched if x.untyped_storage() not in moved]
        if watched:
            traits.takes_pointers |= mark_again(watched)
        if not is_foreseen:  # the line's traits are another call's
            self.depart()
            is_noted, call = False, None

        made: Made = []
        if traits.casts and is_foreseen and not written:
            made = add_casts(tape, line, tensors, pending)
            args, kwargs = with_tensors(args, kwargs, iter(tensors)) if is_noted else (args, kwargs)
        if is_noted:
            call = self._note(line, func, args, kwargs)
        first, casts = len(slots), len(made)
        positions, kept = self._add_outputs(line, call, (args, kwargs), written, result, pending, made)
        if call is not None:
            call.numbers, call.positions, call.seeds = range(first, len(slots)), positions, seeds
            self._attach(call, line, made[casts:] if casts else made)
        for tensor in kept:
            made.append((tape.add(tensor), tensor))
        if self._lines is not None:
            sizes = self._sizes
            for slot, _ in made:
                if slot.number >= line.stop or slot.size > sizes[slot.number]:
                    self.depart()
            if len(slots) != line.stop:
                self.depart()
        if self._lines is None:
            number = next((slot.number for slot, tensor in made if tensor is result), -1)
            self._scribe.write(line, call, [slot for slot, _ in made], casts, len(kept), number)
        for slot, tensor in made:
            if fate := tape.fates[slot.number]:
                tape.apply(slot, tensor, fate)
            elif slot.call is not None:  # a write holds its result for what was saved of the old value
                slot.held = None
        for saved in pending:
            self._save(saved)
        return result

    WAYS = (run, run_plain, run_bare)  # by a line's `way`

    def _note(self, line: Line, func: Any, args: Any, kwargs: Keywords) -> Call | None:
        traits, tape, call, has_grad = line.traits, self._tape, Call(), torch.is_grad_enabled()
        has_history = traits.needs_history
        if traits.is_composite and has_grad and not self.is_below:
            for x in args:  # whether `linear` folds a batch into one product then depends on requires_grad
                has_history = has_history or (isinstance(x, _Tensor) and not x.is_contiguous())
        inputs = call.inputs = []
        try:
            if not traits.may_rerun:  # a rerun has differed since the program was made
                raise Unusual
            as_views = has_history or bool(traits.written)
            call.args = tape.described(args, inputs, as_views, has_history)
            if kwargs:
                values = tape.described(kwargs.values(), inputs, as_views, has_history)
                call.kwargs = dict(zip(kwargs, values, strict=True))
        except (Unusual, NotImplementedError):  # the latter from a tensor with no storage
            self.depart()
            return None
        call.func, call.name, call.need, call.seconds = func, line.name, line.need, line.seconds
        has_grad = has_grad and (has_history or self.is_below)  # some operators return more with it
        call.conditions = conditions_now(self._table.device, has_grad, traits.switches)
        call.has_history = has_history
        if traits.written:
            views = [x for x in flat([*call.args, *call.kwargs.values()]) if isinstance(x, View)]
            tensors = plain_tensors((*args, *kwargs.values()))
            simple = [x for x in (*args, *kwargs.values()) if isinstance(x, _Tensor)]
            changed = {id(tensors[i]) for i in traits.written}
            call.written = [view for x, view in zip(simple, views, strict=True) if id(x) in changed]
        return call

    def _add_outputs(
        self, line: Line, call: Call | None, given: Any, written: Any, result: Any, pending: Any, made: Made
    ) -> tuple[list[int], list[torch.Tensor]]:
        """Give a slot to each new value. Returns their positions, and values that no rerun would give."""
        tape, table, traits, (args, kwargs) = self._tape, self._table, line.traits, given
        positions, kept = [], []
        for position, (block, tensor) in enumerate(written):
            if block is not None:
                made.append((tape.new_version(block, tensor, is_shared=traits.communicates), tensor))
                positions.append(position)
        outputs = [result] if type(result) is _Tensor else list(flat(result))
        stop = len(written) + len(outputs) + (len(pending) if call is None or call.has_history else 0)
        if self._lines is None or not traits.may_rerun or traits.is_custom:
            old = [x.untyped_storage() for x in plain_tensors((*args, *kwargs.values()))]
            context = getattr(outputs[0], "grad_fn", None) if outputs and traits.is_custom else None
            inner = [*(x.tensor for x in pending), *tensors_in(getattr(context, "__dict__", ()))]
            outputs = [x if isinstance(x, _Tensor) and is_plain(x) else None for x in outputs]
            outputs += [x if is_plain(x) and not tape.footprint.counts(x) else None for x in inner]
            stop = min(stop, len(written) + len(outputs) - len(inner) + len(pending))
        else:
            old = [args[0].untyped_storage()] if args and isinstance(args[0], _Tensor) else []
            slots = self._known.saved_slots
            outputs += [
                x.tensor if x.ordinal < len(slots) and slots[x.ordinal] >= line.first else None
                for x in pending
            ]
        for position, tensor in enumerate(outputs, len(written)):
            if isinstance(tensor, _Tensor):
                storage = tensor.untyped_storage()
                if id(storage) in table.blocks or storage in old or tensor.device != table.device:
                    continue
                if position >= stop or position in traits.varying:
                    old.append(storage)
                    kept.append(tensor)
                else:
                    made.append((tape.add(tensor), tensor))
                    positions.append(position)
        return positions, kept

    def _attach(self, call: Call, line: Line, made: Made) -> None:
        """Each slot is marked, so that a write which no call makes is not lost in a rerun."""
        traits, modes = line.traits, call.conditions and call.conditions.modes
        is_foreign = traits.is_custom or (modes and modes.may_change_values)
        if is_foreign and (self._lines is None or self._stream is None):  # a known step must not wait
            call.checksums, call.on_mismatch = [checksum(x) for _, x in made], traits.forbid
        for position, (slot, tensor) in zip(call.positions, made, strict=True):
            block = slot.block
            if block and block.watch != SHARED and position not in traits.varying and mark(tensor):
                slot.call, block.watch = call, MARKED

    @unseen_by_dynamo
    def pack(self, tensor: torch.Tensor) -> Saved:
        """Inside a call it only takes note, since the call's results have no slots yet."""
        saved = Saved()
        saved.sequence, saved.follower = next_sequence_number(), self._follower
        self._tape.saved.append(_ref(saved))
        whole = tensor if (base := base_of(tensor)) is None else base
        if whole.numel() * whole.itemsize <= next(self._most_bytes, -1) and not self._needs_all:
            saved.counter = saved.tensor = tensor if whole.is_leaf else tensor.detach()
            saved.version = version_of(tensor)
            return saved
        saved.tensor, saved.counter, saved.ordinal = tensor, None, len(self._tape.saved) - 1
        if base is None and is_latest_clone(tensor):  # of what a write in place replaces, for the node before
            saved.sequence -= 1
        if self.pending is not None:
            self.pending.append(saved)
        else:
            self._scribe.note_thread()
            with without_function_modes():
                self._save(saved)
        return saved

    def _save(self, saved: Saved) -> None:
        tape, tensor = self._tape, saved.tensor
        if self._lines:
            ordinal, most = saved.ordinal, self._known.saved_bytes
            if ordinal >= len(most) or bytes_kept(tensor) > most[ordinal]:
                self.depart()
            elif not self._slotted[ordinal]:
                return tape.save(saved, None)
        slot = tape.slot_of(tensor) if is_plain(tensor) else None
        if not self._lines:
            self._scribe.note_saved(saved.ordinal, tensor, slot)
        tape.save(saved, slot)

    def _let_go(self, pending: list[Saved]) -> None:
        """Of a call that failed. Its results, as they are, would make a cycle with their nodes."""
        while pending:
            self._tape.save(pending.pop(), None)


def _new_bytes(result: Any, args: Sequence[Any], device: torch.device) -> int:
    """Of the results on the device that are no views of an argument."""
    made = [x for x in plain_tensors(result) if x.device == device]
    return sum(x.nbytes for x in made if not any(is_alias_of(x, y) for y in plain_tensors(args)))
