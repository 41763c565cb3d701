"""Making the line for a call that no program foresees, and writing down what it did, for the planner."""

import math
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Number
from typing import Any

import torch

from remat_opt._support.heap import return_freed_memory, trim
from remat_opt.core.graph.roofline import LAUNCH_SECONDS, estimate_seconds
from remat_opt.torch.call_rules import Arguments, options_of, roles_of
from remat_opt.torch.costs import Cost
from remat_opt.torch.devices import counts_real_ram, note_stream
from remat_opt.torch.planning.records import DROP, HELD, SPARE, Entry, Line, Recording
from remat_opt.torch.private.allocator import stream_reader
from remat_opt.torch.private.autograd import next_sequence_number, top_hooks
from remat_opt.torch.private.modes import Modes, is_capturing_a_frame
from remat_opt.torch.private.operators import operator_of
from remat_opt.torch.runtime.slots import GIVEN, Call, Name, Slot
from remat_opt.torch.tape.catalog import NO_COST, UNPRICED, Catalog, Priced
from remat_opt.torch.tape.members import Layer, Members
from remat_opt.torch.tape.saved import Saved, bytes_kept
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tape.traits import Traits
from remat_opt.torch.tape.trial import Trial
from remat_opt.torch.tensors import plain_tensors

# Where the model holds more values than this, as a long recurrence does, they are looked over less often.
_MANY_SHARED = 128
_CALLS_PER_TRIM = 250
_HEAP_SHARE = 32  # once a step holds this part of its budget, a fragmented heap could matter
# DDP's, FSDP's or Dynamo's own call, which is not recorded.
_OF_A_LIBRARY = Line(None, UNPRICED.traits, None, ("", "", 0))


class Scribe:
    """Before each call it makes room, so that the step stays under `limit` bytes with `fixed_ram`.

    `guide` has the fates of a similar step's slots.
    """

    def __init__(
        self, tape: Tape, catalog: Catalog, members: Members, guide: Mapping[Name, list[int]]
    ) -> None:
        self._tape, self._table, self._catalog, self._members = tape, tape.table, catalog, members
        self._guide = guide
        self.top = 0  # the id of the frame that calls the model
        self._layer: Layer | None = None
        self.recording = Recording()
        self.sequences: list[int] = []  # by entry: autograd's count of nodes once it had run
        self.limit: float = math.inf
        self.is_limit_firm = False  # it is a budget in bytes, and no guess at a share
        self.expected_bytes = 0  # `fixed_ram` at the end of a similar step
        self.margin = 0.0  # for what an unfamiliar step may yet add to `fixed_ram`
        self.keeps_spares = False  # even those that the guide drops
        self._peak = 0
        self._has_scalars = False  # the latest line makes tensors of plain numbers
        self.stream = stream_reader(tape.table.device)
        self.own_stream = self.stream and self.stream()
        self.has_other_threads, self._thread = False, threading.get_ident()
        self._counts: dict[tuple[str, str], int] = {}
        self._roots = len(members.roots)
        self._priced = UNPRICED  # of the latest line
        self._has_resumed = self._is_short = False
        self._calls, self._may_look = 0, True
        self._is_aside = False  # the latest line runs on another stream
        self._fates: dict[int, int] = {}
        tape.fates = self._fates  # type: ignore[assignment]

    def resume(self, followed: Sequence[Line]) -> None:
        """The step has left its program after these lines."""
        self._counts = {line.name[:2]: line.name[2] for line in followed}
        self._fates.update(enumerate(self._tape.fates[: len(self._table.slots)]))
        self._tape.fates = self._fates  # type: ignore[assignment]
        self._tape.catch_up()
        self._has_resumed = True
        self._priced = UNPRICED

    @property
    def peak(self) -> int:
        """The most that the forward pass has held, beyond `fixed_ram`."""
        return self._peak - self._tape.footprint.late

    def set_capacity(self) -> None:
        self._table.capacity = self.limit - max(self._tape.footprint.total, self.expected_bytes)

    def capacity(self) -> float:
        return self.limit - self._tape.footprint.total if self.is_limit_firm else math.inf

    def is_following(self) -> bool:
        return self._tape.is_following

    def running_layer(self) -> Layer | None:
        return None if self._tape.is_following else self._members.running(sys._getframe(1), self.top)

    @contextmanager
    def in_layer(self, layer: Layer | None) -> Iterator[None]:
        """For a call that was put off, and belongs to the layer that made it."""
        self._layer = layer
        try:
            yield
        finally:
            self._layer = None

    def byte_price(self) -> float:
        """The seconds that the calls so far took for each byte that they made."""
        return sum(x.seconds for x in self.recording.entries) / max(1, sum(self._table.sizes))

    def make_all_room(self) -> None:
        self._make_room(math.inf)

    def is_in_a_library(self) -> bool:
        return self._members.is_distributed and self._members.running(sys._getframe(1), self.top) is None

    def need_of(self, line: Line) -> float:
        return line.need if line.need < math.inf else sum(self._priced.cost.sizes)

    def is_on_its_stream(self) -> bool:
        return self.stream is None or self.stream() == self.own_stream

    def note_thread(self) -> None:
        self.has_other_threads |= threading.get_ident() != self._thread

    def line_for(self, key: Any, func: Any, args: Any, kwargs: Mapping[str, Any], *, is_below: bool) -> Line:
        if is_capturing_a_frame():
            return _OF_A_LIBRARY
        layer, tape = self._layer or self._members.running(sys._getframe(2), self.top), self._tape
        if layer is None:
            self.recording.is_regular = False
            return _OF_A_LIBRARY
        self._enter(layer)
        arguments = Arguments(args, kwargs)
        slots = [tape.slot_of(x) for x in arguments.tensors]
        self.set_capacity()
        self._priced = priced = self._price(key, func, arguments, slots, is_below)
        traits, options = priced.traits, options_of(args, kwargs)
        is_arithmetic = key is func and not traits.is_composite  # so a number is only an operand
        has_flags = any(type(x) is bool or (isinstance(x, Number) and not is_arithmetic) for x in args)
        line = Line(key, traits, options if kwargs or has_flags else None, (layer.path, "", 0))
        line.clock, line.reads = self._table.clock, [x.number for x in slots if x is not None]
        if traits.is_opened:
            self.recording.lines.append(line)
            return line
        self._has_scalars = any(isinstance(x, Number) for x in (*args, *kwargs.values()))
        self._is_aside = not self.is_on_its_stream()
        if self._is_aside:
            self.set_aside(slots)
            for stream in (self.own_stream, self.stream()) if self.stream and traits.is_composite else ():
                note_stream(self._table.device, stream)
        line.roles = roles_of(arguments.tensors) if traits.casts else None
        for position in traits.cached_casts:
            tape.footprint.count_cast(arguments.tensors[position])
        self._make_room(priced.need)
        if _HEAP_SHARE * self._table.live > self.limit and counts_real_ram(self._table.device, self.limit):
            return_freed_memory(int(self.limit))
        written = [slot for i in traits.written if (slot := slots[i]) is not None]
        line.is_noted = (
            traits.may_rerun
            and not self._is_aside
            and (traits.has_results or bool(written))
            and all(slot.call is not None for slot in written)
            # Selective checkpointing's mode counts on seeing each operator just twice.
            and not (self.recording.has_other_hooks and Modes.of_the_caller().dispatch)
        )
        line.name, line.first = self._name(layer.path, traits.name), len(self._table.slots)
        line.seconds, line.need = priced.cost.seconds, priced.need
        return line

    def _enter(self, layer: Layer) -> None:
        tape = self._tape
        self._calls += 1
        self._may_look = self._calls % (1 + tape.shared_count // _MANY_SHARED) == 0
        if self._calls % _CALLS_PER_TRIM == 0 and self._table.device.type == "cpu":
            trim()  # autograd's small nodes pin the holes that dropped tensors leave
        if self._may_look:
            tape.poll()
        if layer.unit != tape.unit:
            tape.unit = layer.unit
            tape.pin_live_slots()
        if len(self._members.roots) != self._roots:
            self._roots = len(self._members.roots)
            tape.footprint.count_members()
            if self.is_limit_firm:
                tape.footprint.page_if_over(self.limit, is_trained=False)
        if (hooks := top_hooks()) is not None and hooks[1] is not Saved.unpack:
            self.recording.has_other_hooks = True

    def _price(self, key: Any, func: Any, arguments: Arguments, slots: list[Any], is_below: bool) -> Priced:
        is_own = [slot is not None for slot in slots]
        priced = self._catalog.price(key, func, arguments, is_own, self._make_room, is_below=is_below)
        if is_below and priced.traits.is_opened:  # nothing is finer than an operator, so its schema has to do
            operator, tensors = operator_of(func), arguments.tensors
            changed = plain_tensors(operator.written(*arguments.given))
            traits = Traits(operator.name, str(func), may_rerun=False, communicates=operator.communicates)
            firsts = {id(x.untyped_storage()): i for i, x in enumerate(tensors) if id(x) in map(id, changed)}
            traits.written, traits.takes_pointers = sorted(firsts.values()), True
            return Priced(traits, NO_COST, 0 if changed else sum(x.nbytes for x in tensors))
        return priced

    def _make_room(self, need: float, trial: Trial | None = None) -> None:
        """Dropping is cheap to undo, so it goes by the generous figure. Paging waits for a real need."""
        table = self._table
        limit = table.room() - self.margin - need
        table.claim(need + self.margin)
        if self._is_short and not self._may_look and trial is None:
            return
        self._is_short = table.used() > limit and not table.reduce_to(limit, may_page=False)
        if self._is_short and table.may_page:
            if trial is None:
                real = min(
                    need if need < math.inf else 0,
                    2 * (sum(self._priced.cost.sizes) + self._priced.cost.workspace),
                )
            else:  # what a step saved before it left its program cannot be rebuilt
                real = min(need, trial.likely_bytes()) if self._has_resumed else 0
            table.reduce_to(min(self.limit - self._tape.footprint.total, table.ceiling) - real, may_page=True)

    def set_aside(self, slots: Sequence[Slot | None]) -> None:
        """What another stream makes or reads stays put, since a rerun would not wait for that stream."""
        self.recording.is_regular = False
        for slot in filter(None, slots):
            self._tape.pin(slot, may_page=False)

    def _name(self, layer: str, operator: str) -> Name:
        count = self._counts[layer, operator] = self._counts.get((layer, operator), -1) + 1
        return layer, operator, count

    def write(
        self, line: Line, call: Call | None, slots: list[Slot], casts: int, kept: int, result: int
    ) -> None:
        """Its slots begin with so many `casts`, and end with so many values that are `kept` in any case."""
        priced, traits, layer, end = self._priced, line.traits, line.name[0], len(slots) - kept
        for slot in slots[:casts]:
            seconds = LAUNCH_SECONDS + estimate_seconds(0, 3 * slot.size)
            cost = Cost(seconds, 0, [], launch=priced.cost.launch / 2)
            self._enter_slots(self._name(layer, "_to_copy"), [slot], slot.call, "aten._to_copy.default", cost)
        cost = priced.cost._replace(workspace=priced.cost.workspace + sum(x.size for x in slots[end:]))
        if slots or cost.workspace:
            self._enter_slots(line.name, slots[casts:end], call, traits.kernels, cost)
        if kept:
            name = self._name(layer, f"{traits.name}_state")
            self._enter_slots(name, slots[end:], None, traits.kernels, NO_COST)
        if self._is_aside:
            self.set_aside(slots)
        made = sum(priced.cost.sizes) if traits.written else sum(slot.size for slot in slots)
        need = made + priced.cost.workspace
        if priced is not UNPRICED:
            priced.need = need
        if call is not None:
            call.need = need
        if self._has_scalars or "," in traits.kernels:
            self._tape.footprint.count_scalar()
        self._peak = max(self._peak, self._table.used() + priced.cost.workspace + self._tape.footprint.late)
        line = replace(line, need=need, stop=len(self._table.slots), saved=len(self._tape.saved))
        line.result, line.noted_casts = result, [x.number for x in slots[:casts]]
        self.recording.lines.append(line)

    def _enter_slots(
        self, name: Name, slots: list[Slot], call: Call | None, kernels: str, cost: Cost
    ) -> None:
        first = slots[0].number if slots else self._entered
        self._enter_unseen(first)
        may_rerun = call is not None and all(slot.call is call for slot in slots)
        reads, writes = (call.inputs, call.written) if call is not None and may_rerun else ((), ())
        inputs = tuple([x.number for x in reads if x.number != GIVEN])
        written = tuple([x.slot.number for x in writes if x.slot.number != GIVEN])
        fates = self._guide.get(name, ())
        for offset, slot in enumerate(slots):
            slot.call = call if may_rerun else None
            fate = fates[offset] if offset < len(fates) else SPARE
            self._fates[slot.number] = SPARE if fate == DROP and self.keeps_spares else fate
        figures = kernels, cost.seconds, cost.launch, cost.workspace
        self._append(Entry(name, first, first + len(slots), *figures, inputs, written, may_rerun))

    @property
    def _entered(self) -> int:
        return self.recording.entries[-1].stop if self.recording.entries else 0

    def _enter_unseen(self, stop: int) -> None:
        if self._entered < stop:
            self.recording.is_regular = False
            self._append(Entry(self._name("", "unseen"), self._entered, stop))

    def _append(self, entry: Entry) -> None:
        self.recording.entries.append(entry)
        self.sequences.append(next_sequence_number())
        self._table.clock += 1

    def note_saved(self, ordinal: int, tensor: torch.Tensor, slot: Slot | None) -> None:
        recording = self.recording
        number = GIVEN if slot is None else slot.number
        for values, value in ((recording.saved_slots, number), (recording.saved_bytes, bytes_kept(tensor))):
            values += [GIVEN] * (ordinal + 1 - len(values))
            values[ordinal] = value

    def finish(self) -> Recording:
        """Once the tape is closed."""
        recording, table, tape = self.recording, self._table, self._tape
        self._enter_unseen(len(table.slots))
        recording.sizes, recording.pinned = table.sizes, tape.pinned
        recording.releases = [table.releases.get(slot, HELD) for slot in range(len(table.slots))]
        recording.resident, recording.copies = tape.footprint.total, tape.copies
        recording.is_regular &= not recording.reread
        return recording
