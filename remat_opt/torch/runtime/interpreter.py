"""Carrying out a plan's instructions on a table of slots.

An instruction is only advice. What it needs and does not find is brought back from a page, or by rerunning
the calls that made it, and a slot is dropped only if it could return. So a result never rests on the plan
being right, and a step that leaves its plan goes on at the same table.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.conditions import Conditions
from remat_opt.torch.private.autograd import apply_plainly
from remat_opt.torch.private.tensors import base_of, is_sole_holder
from remat_opt.torch.runtime.slots import (
    COMPUTE,
    GIVEN,
    GONE,
    IN_USE,
    PAGE_IN,
    Call,
    Instruction,
    Slot,
    View,
    built,
    label,
)
from remat_opt.torch.runtime.table import Table
from remat_opt.torch.seals import are_equal, checksum
from remat_opt.torch.tensors import Layout, flat, note_use, pools

_Tensor, _detach = torch.Tensor, torch.Tensor.detach


class Interpreter:
    """Its callers set the neutral conditions. Slots in `spared` stay as spares once they are rebuilt.

    While it trusts the plan, which the simulator has replayed, it neither counts bytes nor makes room.
    """

    def __init__(self, table: Table, *, scope: Any = None, trusts_plan: bool = False) -> None:
        self._table, self._scope, self.trusts_plan = table, scope, trusts_plan
        self.spared: Container[int] = ()
        self.on_distrust: Callable[[], Any] = GONE  # a weak method
        self.forgets = False  # the calls of slots that are never computed again, and so what those read

    def distrust(self) -> None:
        if self.trusts_plan:
            self.trusts_plan = self.forgets = False
            if (notify := self.on_distrust()) is not None:
                notify()
            for slot in self.alive(range(len(self._table.slots))):
                if slot.held is not None:
                    self._table.count(slot)

    def alive(self, numbers: Iterable[int]) -> list[Slot]:
        slots = self._table.slots
        return [slot for number in numbers if (slot := slots[number]()) is not None]

    def follow(self, instructions: Iterable[Instruction]) -> None:
        table, slots, moment = self._table, self._table.slots, object()
        for action, numbers, frees, final in instructions:
            for number in frees:  # before the call, which may then write over them
                if (slot := slots[number]()) is not None:
                    slot.is_wanted = False
            missing = None
            for number in numbers:
                if (slot := slots[number]()) is not None:
                    slot.is_wanted = True
                    missing = slot if slot.held is None else missing
            if action != COMPUTE:
                for slot in self.alive(numbers):
                    self._read_ahead(slot) if action == PAGE_IN else table.write(self.arrived(slot))
            elif missing is not None:
                if self.trusts_plan and missing.call is not None and _is_ready(missing.call, moment):
                    self.run(missing.call)
                else:
                    self.restore(self.alive(numbers), optional=True)
            if frees:
                self.release(frees)
            if self.forgets:
                for number in final:
                    if (slot := slots[number]()) is not None:
                        slot.call = None
            slot = missing = None

    def release(self, numbers: Iterable[int]) -> None:
        slots = self._table.slots
        for number in numbers:
            if (slot := slots[number]()) is not None:
                slot.is_wanted = False
                if self.trusts_plan and slot.page is None and slot.call is not None:
                    slot.held = None
                else:
                    self.drop_if_idle(slot)

    def drop_if_idle(self, slot: Slot) -> None:
        """Unless something waits for it, or it could not come back."""
        if not (slot.pins or slot.is_wanted):
            slot.arrival = None
            if slot.held is not None and slot.number not in self._table.leaving:
                if slot.number in self.spared:
                    self._table.spares[slot.number] = None
                elif slot.can_return:
                    self._table.drop(slot)

    def _read_ahead(self, slot: Slot) -> None:
        """Its memory counts from now. Without a page or without room, it comes back when it is needed."""
        table = self._table
        if table.hold(slot) or slot.page is None or slot.arrival is not None:
            return
        if self.trusts_plan or table.tidy_to(table.room() - slot.size):
            slot.arrival = slot.page[1].fetch()
            table.track(slot.arrival.storage)
            table.arriving[slot.number] = None

    def arrived(self, slot: Slot) -> Slot:
        """Hold a slot that is held or has a page."""
        if slot.held is None:
            assert slot.page is not None
            layout, page = slot.page
            slot.held = layout.view((slot.arrival or page.fetch()).wait())
            slot.seal = slot.arrival = None
            self._table.count(slot)
        return slot

    def restore(self, targets: Sequence[Slot], *, optional: bool = False, holds: bool = True) -> None:
        """Hold every target. If `optional`, do nothing where a sharded weight is not gathered now.

        Unless it `holds` them, the earlier ones may be given up again for the later ones.
        """
        calls, needed = self._missing(targets)
        needed += targets if holds else ()
        if waiting := next((call for call in calls if any(map(_is_freed, call.inputs))), None):
            if optional:
                return
            raise TraceError(
                f"{label(waiting.name)} must be rerun, and a weight that it read has been freed. "
                "Shard the model with FSDP, or wrap each sharded part by itself."
            )
        if len(calls) > 1:
            self.distrust()
        for slot in needed:
            slot.pins += 1
        done = 0
        try:
            for call in calls:
                own = [slot for slot in call.inputs if slot.number != GIVEN]
                copied = sum(x.slot.size for x in call.written if not _is_spent(x.slot, call))
                self._with_room(own, call.need + copied, call)
                for slot in own:
                    done += 1
                    slot.pins -= 1
                    self.drop_if_idle(slot)
            self._with_room(targets if holds else (), 0, None)
        finally:
            for slot in needed[done:]:
                slot.pins -= 1

    def _missing(self, targets: Sequence[Slot]) -> tuple[list[Call], list[Slot]]:
        """The calls to rerun, in the order of the forward pass, and the slots that each reads."""
        found: dict[int, Call] = {}
        pending: list[tuple[Slot, Call | None]] = [(slot, None) for slot in targets]
        while pending:
            slot, reader = pending.pop()
            is_here = slot.held is not None if slot.number == GIVEN else self._table.hold(slot)
            is_sealed = is_here and reader is not None and slot.seal is not None and not _is_freed(slot)
            if is_sealed and slot.seal is not None and slot.seal.is_broken(slot.held, pending):
                if slot.number != GIVEN:
                    self._table.on_change()
                is_here, slot.held, slot.block, slot.seal = False, None, None, None
            if not is_here and slot.page is None:
                if slot.call is None:
                    raise _changed_error(reader)
                if slot.call.numbers[0] not in found:
                    found[slot.call.numbers[0]] = slot.call
                    pending += [(source, slot.call) for source in slot.call.inputs]
        calls = [found[first] for first in sorted(found)]
        return calls, [slot for call in calls for slot in call.inputs if slot.number != GIVEN]

    def _with_room(self, slots: Sequence[Slot], need: int, call: Call | None) -> None:
        """Hold the slots, and run the call with room for the `need` bytes that it allocates."""
        for slot in slots:
            slot.pins += IN_USE
        try:
            need += sum(slot.size for slot in set(slots) if slot.held is None and slot.arrival is None)
            if need and not self.trusts_plan:
                self._table.make_room(need)
            for slot in slots:
                self.arrived(slot)
            if call is not None:
                self.run(call)
        finally:
            for slot in slots:
                slot.pins -= IN_USE

    def run(self, call: Call) -> None:
        """Put its results in those of its slots that are waited for. Its inputs are held."""
        table = self._table
        if pools:
            note_use([x.held for x in call.inputs])
        try:
            outputs = self._outputs(call)
        except torch.OutOfMemoryError:
            if call.written or not self._recover(call):
                raise
            outputs = None  # tried again below, once the traceback no longer holds the first try's tensors
        outputs = self._outputs(call) if outputs is None else outputs
        for number, position in zip(call.numbers, call.positions, strict=True):
            slot = table.slots[number]()
            if slot is None or slot.held is not None or slot.call is None:
                continue
            if slot.is_wanted or slot.pins or number in self.spared:
                tensor: Any = outputs[position] if position < len(outputs) else None
                _verify(call, slot, tensor)
                is_view = type(tensor) is _Tensor and base_of(tensor) is not None  # a second holder
                slot.held, slot.seal, slot.arrival = tensor.data if is_view else tensor, None, None
                if not self.trusts_plan:
                    table.count(slot)
                    self.drop_if_idle(slot)

    def _recover(self, call: Call) -> bool:
        self.distrust()
        for slot in call.inputs:
            slot.pins += IN_USE
        try:
            return self._table.run_short(call.need)
        finally:
            for slot in call.inputs:
                slot.pins -= IN_USE

    def _outputs(self, call: Call) -> Sequence[Any]:
        if call.written:
            return self._outputs_in_place(call)
        args, kwargs = built(call.args, self._scope), call.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, built(list(kwargs.values()), self._scope), strict=True))
        if call.seeds is None and not call.has_history:
            conditions = call.conditions
            result = conditions.run(call.func, args, kwargs) if conditions else call.func(*args, **kwargs)
            return (result,) if type(result) is _Tensor else flat(result)
        with nullcontext() if call.seeds is None else call.seeds.replayed():
            return outputs_of(call.func, args, kwargs, call.conditions, has_history=call.has_history)

    def _outputs_in_place(self, call: Call) -> Sequence[Any]:
        """It takes over a value that nothing else will read, and writes to a copy of any other."""
        originals = {x.slot: None if _is_spent(x.slot, call) else x.slot.held for x in call.written}
        try:
            for slot, original in originals.items():
                if original is None:
                    slot.block = None
                else:
                    slot.held = original.new_empty(0).set_(original.untyped_storage().clone())
            written = {x: writable(x.build(self._scope)) for x in call.written}
            given, count = (*call.args, *call.kwargs.values()), len(call.args)
            values = built([written.get(x, x) if type(x) is View else x for x in given], self._scope)
            args, kwargs = values[:count], dict(zip(call.kwargs, values[count:], strict=True))
            with nullcontext() if call.seeds is None else call.seeds.replayed():
                outputs = outputs_of(call.func, args, kwargs, call.conditions, has_history=call.has_history)
            return [*(x.data for x in written.values()), *outputs]
        finally:
            for slot, original in originals.items():
                slot.held = original


def outputs_of(
    func: Any,
    args: Any,
    kwargs: Any,
    conditions: Conditions | None,
    *,
    has_history: bool,
    note: Any = _detach,
) -> list[Any]:
    """What the call returns, with no history, and then a `note` of each tensor that autograd saves in it."""
    saved: list[Any] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(note(x)), _never_unpacked)
    with hooks if has_history else nullcontext():
        result = func(*args, **kwargs) if conditions is None else conditions.run(func, args, kwargs)
    outputs = [*(x.detach() if isinstance(x, _Tensor) else x for x in flat(result)), *saved]
    saved.clear()  # a node that outlives the call holds the hook
    return outputs


def _never_unpacked(_: None) -> torch.Tensor:
    raise TraceError("A custom function kept part of a rerun's graph. Keep only its results.")


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd refuses a write to a leaf that needs a gradient, so this gives one a history, with no copy."""
    if not tensor.requires_grad:
        return tensor.data  # or it would be a view that was made under no_grad
    with torch.enable_grad():
        return apply_plainly(_Attached, tensor.data, torch.empty(0, device="cpu", requires_grad=True))


def _is_ready(call: Call, moment: object) -> bool:
    for slot in call.inputs:  # a generator would cost more than the test
        if slot.held is None or (slot.seal is not None and slot.seal.is_broken(slot.held, moment)):
            return False
    return True


def _is_spent(slot: Slot, call: Call) -> bool:
    is_last_read = slot.pins % IN_USE <= call.inputs.count(slot) and not slot.is_wanted
    is_own = slot.page is None and (slot.held is None or is_sole_holder(slot.held))
    return is_last_read and slot.call is not None and is_own


def _is_freed(slot: Slot) -> bool:
    """FSDP frees a weight's storage between its uses."""
    held = slot.held
    is_given = slot.number == GIVEN and held is not None
    return is_given and not held.untyped_storage().nbytes() and held.numel() > 0


def _verify(call: Call, slot: Slot, tensor: Any) -> None:
    layout = slot.layout
    is_alike = layout is None or (tensor is not None and Layout.of(tensor) == layout)
    if is_alike and call.checksums:
        is_alike = are_equal(checksum(tensor), call.checksums[slot.number - call.numbers[0]])
    if not is_alike:
        call.on_mismatch()
        raise TraceError(
            f"{label(call.name)} gave another result when it was rerun, so it depends on more than its "
            "arguments. Run the step again: this wrapper will now keep its results."
        )


def _changed_error(reader: Call | None) -> TraceError:
    return TraceError(
        f"{label(reader.name) if reader else 'An operation'} must be rerun, and a tensor that it read has "
        "since been modified by an inplace operation. Change it after the backward pass, or change a clone. "
        "An optimizer that steps in a gradient hook is such a change."
    )
