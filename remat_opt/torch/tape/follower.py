"""Serving autograd's backward pass: before a node unpacks, the interpreter does what the plan has for it."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from remat_opt._support.units import format_bytes
from remat_opt.torch.conditions import neutral
from remat_opt.torch.devices import can_allocate
from remat_opt.torch.messages import logger, warn
from remat_opt.torch.planning.directions import Directions, Stop
from remat_opt.torch.planning.program import Program
from remat_opt.torch.planning.records import Beside
from remat_opt.torch.private.allocator import stream_reader
from remat_opt.torch.private.autograd import keeps_graph, running_pass
from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.runtime.interpreter import Interpreter
from remat_opt.torch.runtime.slots import IN_USE, Slot
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.seals import Seal
from remat_opt.torch.tape.footprint import Footprint
from remat_opt.torch.tape.saved import Saved
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tensors import bytes_of

_NONE = Directions(set(), set(), set(), [], {}, 0, 0)
_REMEDY = "Raise the budget, or put that code in a wrapped function, where it is planned too."


class Follower:
    """All that saved tensors hold of their step. Autograd's nodes hold it, so it must hold none of them."""

    def __init__(self, table: Table, footprint: Footprint, *, is_shared: bool) -> None:
        """The budget `is_shared` where it is absolute, so that other steps come under it."""
        self.table, self.interpreter, self.footprint = table, Interpreter(table), footprint
        self.saved: list[weakref.ref[Saved]] = []
        self.is_waiting = True  # for its last backward pass
        self.stand_in: Callable[[Saved], torch.Tensor] | None = None  # it unpacks until there is a plan
        self.peak = 0  # by its plan, beyond `fixed_ram`
        self.peers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._program: Program | None = None  # while the step keeps to it, and the table knows only a part
        self._is_shared, self._directions, self._last = is_shared, _NONE, -1
        self._stream = stream_reader(table.device)
        self._own_stream = self._stream and self._stream()
        self._pass, self._position = -1, -1
        self._others = 0  # bytes of gradients that other steps have stored since this one began
        self._has_warned = False
        self.allowed = Beside()  # by its program
        self.seen = [0, 0, 0]  # the same three figures, as they turn out

    @property
    def is_finished(self) -> bool:
        """A last backward pass that failed half way still holds tensors, and is not finished."""
        if not self.is_waiting and self._position >= self._last:
            return True
        return not any(saved() is not None for saved in self.saved)

    def trust(self, program: Program) -> None:
        """After a forward pass that has kept to the program."""
        self._program, self._directions, self._last = program, program.directions, program.previous_stops[-1]
        self.table.may_page, self.interpreter.on_distrust = True, weakref.WeakMethod(self.catch_up)

    def catch_up(self) -> None:
        """From here on the table counts all that the step holds, and can evict it."""
        if (program := self._program) is not None:
            self._program, self._last = None, len(self._directions.stops) - 1
            tape = Tape(self.table, self.footprint, self.saved)
            self.interpreter.distrust()
            with unrecorded():
                self.table.skip_to(len(program.fates))
                tape.catch_up()
                for block in self.table.blocks.values():
                    block.slot = None

    def make_room_beside(self, need: int, *, is_sure: bool) -> None:
        """For code between its two passes. A `need` that is only a guess is not remembered."""
        table = self.table
        self.seen[1] = max(self.seen[1], table.beside() + need * is_sure)
        if self._program is not None and table.beside() + need <= self.allowed.between:
            return
        may_page = self._program is not None  # what it has not noted cannot be rebuilt
        for follower in (self, *self.peers):
            follower.catch_up()
        with unrecorded():
            table.make_room(need) if is_sure else table.reduce_to(table.room() - need, may_page=may_page)
        table.claim(need)

    def report_beside(self) -> None:
        """As the backward pass begins. With none, what came after the call was no part of a step."""
        if self.table.excess > 0 and not self._has_warned:
            self._has_warned, excess = True, format_bytes(int(self.table.excess))
            warn(f"With the code between its passes, a step goes {excess} over its budget. {_REMEDY}")

    def direct(self, directions: Directions) -> None:
        """Bring about what a plan expects of a forward pass that did not follow it."""
        self._directions, self._last = directions, len(directions.stops) - 1
        self.table.may_page, self.table.excess = True, 0
        table, interpreter = self.table, self.interpreter
        slots = interpreter.alive(range(len(table.slots)))
        for slot in slots:
            slot.is_wanted = slot.number in directions.kept
            if slot.number in directions.paged and slot.page is None and table.hold(slot):
                table.leaving[slot.number] = None
            is_lost = slot.number in directions.paged and slot.page is None and slot.held is None
            if is_lost or (slot.is_wanted and not table.hold(slot)):
                interpreter.spared = directions.saved  # to save reruns, while there is room
        for slot in slots:
            interpreter.drop_if_idle(slot)

    def rebuild_kept(self) -> None:
        """What a first step has dropped comes back now, while no gradient takes room."""
        missing = [x for x in self.interpreter.alive(self._directions.kept) if x.held is None and not x.page]
        with neutral():
            self.interpreter.restore([x for x in missing if x.call is not None], optional=True, holds=False)
        self.table.make_room(self._directions.first_need)
        self.table.excess = 0  # the backward pass reports its own

    def watch_unknown(self, nodes: Sequence[Any], observer: Callable[[Stop, Table], Any]) -> None:
        """`observer` begins to count what a node allocates, and returns the way to end that."""
        for position, stop in enumerate(self._directions.stops):
            if stop.unknown is not None:
                ends: list[Any] = []
                nodes[stop.rank].register_prehook(partial(self._before_unknown, position, observer, ends))
                nodes[stop.rank].register_hook(partial(self._after_unknown, ends))

    def _before_unknown(self, position: int, observer: Any, ends: list[Any], _: Any) -> None:
        self._notice_pass()
        if self._is_on_its_stream():
            self._reach(position)
        ends[:] = [observer(self._directions.stops[position], self.table)]

    def _after_unknown(self, ends: list[Any], made: Any, incoming: Any) -> None:
        if ends:
            self.table.excess = max(self.table.excess, ends.pop()(made, incoming))
            self._report()

    def unpack(self, saved: Saved) -> torch.Tensor:
        if self.stand_in is not None:
            return self.stand_in(saved)
        if self.is_waiting:
            self._notice_pass()
        if saved.slot is None:
            return saved.tensor
        position = self._directions.stop_of.get(saved.ordinal, self._position)
        is_due = saved.tensor is None and position != self._position and running_pass() >= 0
        if is_due and (self._stream is None or self._is_on_its_stream()):
            self._reach(position)
        return self.restored(saved) if saved.tensor is None else saved.tensor

    def restored(self, saved: Saved) -> torch.Tensor:
        """For a node that the plan does not expect now."""
        slot, interpreter = saved.slot, self.interpreter
        assert slot is not None
        if slot.held is None:
            interpreter.distrust()
            interpreter.spared = self._directions.saved or range(len(self.table.slots))
            with neutral():
                interpreter.restore([slot])
            self.table.spares[slot.number] = None
            self._report()
        return _view(saved, slot)

    def _is_on_its_stream(self) -> bool:
        return self._stream is None or self._stream() == self._own_stream

    def _notice_pass(self) -> None:
        if not self.is_waiting or (current := running_pass()) in (-1, self._pass):
            return
        table, interpreter, directions = self.table, self.interpreter, self._directions
        if self._pass >= 0:  # a further pass, after retain_graph=True
            for slot in interpreter.alive(range(len(table.slots))):
                slot.is_wanted = slot.number in directions.kept
            interpreter.spared = directions.saved
        self._pass, self._position, self.is_waiting = current, -1, keeps_graph()
        table.stored_gradients, table.is_waiting = (current, directions.stored), self.is_waiting
        if self._is_shared and not self.footprint.is_sharded and (table.peers or self._program is None):
            pending = [x.stored_gradients[1] for x in table.peers if x.stored_gradients[0] == current]
            stored = self.footprint.existing_gradients() - self.footprint.gradients
            self._others = max(pending, default=0) + max(0, stored)
        self.seen[2] = table.beside()
        is_crowded = self.seen[2] > self.allowed.during
        if torch.is_grad_enabled():
            self._has_warned = True  # an excess is then that graph's, which no budget covers
            warn(
                "create_graph=True builds a graph that the budget does not cover. To cover it, wrap a "
                "function that takes this gradient and returns the whole loss."
            )
        elif self._program is not None and not (self.is_waiting or self.peers or is_crowded):
            interpreter.trusts_plan = interpreter.forgets = True
        fits = (
            self._program is not None and self._program.fits_as_it_is and not (self.is_waiting or is_crowded)
        )
        if not (interpreter.trusts_plan or fits):
            for follower in (self, *self.peers):
                follower.catch_up()

    def _reach(self, position: int) -> None:
        table, interpreter, stop = self.table, self.interpreter, self._directions.stops[position]
        if table.leaving:
            table.let_go_of_written()
        previous = position - 1 if self._program is None else self._program.previous_stops[position]
        if previous != self._position or table.leaving or self.is_waiting:
            self.catch_up()
            self._pass_over(position)
        self._position, table.gradients = (
            position,
            stop.in_flight + max(stop.stored, self._others) + self._for_peers(),
        )
        if stop.instructions:
            with neutral():
                interpreter.follow(stop.instructions)
        saved, is_plain = [], self._stream is None and interpreter.trusts_plan and not stop.is_custom
        for ordinal in stop.saved:
            if (each := self.saved[ordinal]()) is not None and each.slot is not None:
                saved.append(each)
                is_plain = is_plain and each.slot.held is not None
        if not is_plain:
            self._prepare(stop, [x.slot for x in saved if x.slot is not None])
        if not self.is_waiting:  # the node's own references now free each tensor on time
            for each in saved:
                each.tensor = _view(each, each.slot)
            interpreter.release(stop.frees)

    def _for_peers(self) -> int:
        """The gradients that have arrived for steps whose turn comes later in this pass."""
        if not self.peers:
            return 0
        waiting = (x._directions.stops for x in self.peers if x.table.is_waiting and not x.is_finished)
        return sum(stops[0].in_flight for stops in waiting if stops)

    def _prepare(self, stop: Stop, slots: list[Slot]) -> None:
        table, interpreter, paged = self.table, self.interpreter, self.table.paged
        if any(slot.held is None for slot in slots):
            with neutral():
                interpreter.restore(slots)
        need = max(stop.need, stop.later_need - (0 if self.is_waiting else stop.freed))
        for slot in slots:
            slot.pins += IN_USE
        try:
            if not interpreter.trusts_plan:
                table.make_room(need)
            if not can_allocate(need, stop.largest, table.device):  # a node cannot be tried again
                interpreter.distrust()
                table.run_short(need)
        finally:
            for slot in slots:
                slot.pins -= IN_USE
        for slot in slots if stop.is_custom else ():  # it may write to what it has saved
            if slot.page is not None:
                slot.page[1].wait()
            if slot.is_read and not (interpreter.trusts_plan and slot.number in stop.frees):
                slot.seal = slot.seal or Seal(bytes_of(slot.held.untyped_storage()))
        if table.paged and not paged:
            logger.info("A step has left its plan, and pages saved tensors to keep the budget")
        self._report()

    def _pass_over(self, position: int) -> None:
        """The nodes that this backward pass does not run."""
        stops, interpreter = self._directions.stops, self.interpreter
        for skipped in range(max(self._position, 0), position):
            for _, slots, frees, _ in stops[skipped].instructions if skipped > self._position else ():
                for slot in interpreter.alive(slots):
                    slot.is_wanted = True
                interpreter.release(frees)
            interpreter.release(stops[skipped].frees)

    def _report(self) -> None:
        if self.table.excess > 0 and not self._has_warned and running_pass() >= 0 and self.stand_in is None:
            self._has_warned = True
            cause = ", with the other forward passes that it covers" if self.table.peers else ""
            excess = format_bytes(self.table.excess)
            warn(f"A backward pass goes {excess} over its budget{cause}. Raise the budget.")


def _view(saved: Saved, slot: Any) -> torch.Tensor:
    layout = saved.layout
    return slot.held if layout is None or layout is slot.layout else layout.view_of(slot.held)
