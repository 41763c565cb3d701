"""Writing each operation of the model's own forward pass on a tape, as it runs."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from remat_opt.torch.costs import Kernel
from remat_opt.torch.tape.calls import Call, Calls
from remat_opt.torch.tape.cells import GIVEN, Block, Cell, Name, Operation, Saved
from remat_opt.torch.tape.changes import checksum
from remat_opt.torch.tape.members import Layer, Members
from remat_opt.torch.tape.operators import Mode, Operator, chosen, flat_results, operator_of, unseen_by_dynamo
from remat_opt.torch.tape.tape import Entry, Tape
from remat_opt.torch.tensors import Layout, is_plain

_VALUES = frozenset(
    {int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_new_tuple = tuple.__new__
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_sequence_number = torch.autograd._get_sequence_nr


class _Arguments(NamedTuple):
    """What one call's arguments turn out to be."""

    tensors: list[torch.Tensor]
    oddities: list[Any]  # whatever could not be passed again


class Recorder(Mode):
    """Before each operation it makes room, so that the step stays under `limit` bytes with `fixed_ram`."""

    def __init__(self, tape: Tape, calls: Calls, members: Members, top: int) -> None:
        super().__init__()
        self._tape, self._calls, self._members, self._top = tape, calls, members, top
        self.counts: dict[tuple[str, str], int] = {}
        self._unit: str | None = None
        self._roots = len(members.roots)
        # Another rank would wait forever for a collective that a rerun hides.
        self._trusts_custom = not members.is_distributed or torch.distributed.get_world_size() == 1
        self.limit: float = math.inf
        self.expected_bytes = 0  # `fixed_ram` at the end of a similar step
        self.margin = 0.0  # for what an unfamiliar step may yet add to `fixed_ram`
        self.may_page = False
        self.is_paused = self.has_gaps = False
        self.saw_other_hooks = False  # such as those of `torch.utils.checkpoint`
        self.examples: dict[Call, list[Cell | None]] = {}  # the weights to measure each new call on

    @unseen_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        if self.is_paused or operator.touches_no_values:
            result = operator.call(*args, **kwargs) if kwargs else operator.call(*args)
            if operator.is_undeclared_view and type(result) is torch.Tensor and not types:
                self._tape.follow(result)
            return result
        if types and operator.defers_to(types):
            return NotImplemented
        layer = self._members.running(sys._getframe(1), self._top)
        if layer is None:
            self.has_gaps = True
            return operator.call(*args, **(kwargs or {}))
        return self._record(operator, layer, args, kwargs or {})

    def _record(self, operator: Operator, layer: Layer, args: Any, kwargs: Mapping[str, Any]) -> Any:
        tape, ledger = self._tape, self._tape.ledger
        if layer.unit != self._unit:
            self._unit = tape.unit = layer.unit
            tape.pin_live_cells()
        if len(self._members.roots) != self._roots:
            self._roots = len(self._members.roots)
            tape.footprint.count_members()
        if (hooks := _top_hooks(False)) is not None and hooks[1] is not Saved.unpack:
            self.saw_other_hooks = True
        tape.poll()
        found = _Arguments([], [])
        described = [x if type(x) in _VALUES else _describe(x, found) for x in args]
        named = {name: _describe(x, found) for name, x in kwargs.items()} if kwargs else {}
        tensors, oddities = found
        key = (operator, *described, *named.items())
        call = self._calls.known.get(key)
        if call is None:
            is_measurable = (
                operator.may_rerun and not oddities and (self._trusts_custom or not operator.is_custom)
            )
            call = self._calls.add(
                key, operator, Kernel(operator.func, described, named) if is_measurable else None
            )

        scratch: Any = ()
        if operator.training_at is not None and args[operator.training_at]:
            scratch = chosen(operator.statistics, args, kwargs)  # a rerun must not update them again
        changed = chosen(operator.written, args, kwargs) if operator.written else ()
        touched: list[tuple[Block, torch.Tensor]] = []
        inputs: list[Cell | None] = []
        may_rerun = call.kernel is not None and operator not in self._calls.unrepeatable
        for tensor in tensors:
            is_changed = bool(changed or scratch) and any(tensor is x for x in (*changed, *scratch))
            cell = tape.read(tensor, touched, is_changed=is_changed)
            inputs.append(None if scratch and is_changed else cell)
            may_rerun = may_rerun and (cell is not None or bool(scratch and is_changed))
        for block, _ in touched:
            may_rerun = may_rerun and not block.is_shared

        count = self.counts[layer.path, operator.name] = self.counts.get((layer.path, operator.name), -1) + 1
        name: Name = (layer.path, operator.name, count)
        if ledger.used() + call.need > self.room - self.margin:
            self._make_room(call)
        if changed and ledger.leaving:  # writes fill the room, and the old value may have to be copied
            ledger.tidy_to(self.room - self.margin - call.need - sum(x.size for x, _ in touched))
        blocks = tape.before_writing([*changed, *scratch]) if changed or scratch else []
        written = [block.cell for block in blocks if block.cell is not None]
        if written:  # an empty `out=` is about to be resized
            may_rerun = may_rerun and not scratch and all(x.operation is not None and x.size for x in written)
        operation = Operation(call, name, described, named, inputs, written) if may_rerun else None
        if operation is not None and (operator.is_random or operator.is_custom):
            operation.seeds = operator.seeds(args, kwargs)
        if not call.is_settled or call.is_scaled:
            self.examples[call] = [x if x is not None and x.index == GIVEN else None for x in inputs]

        result = operator.call(*args, **kwargs)

        first = len(ledger.cells)
        with torch._C._DisableTorchDispatch():
            touched += self._note_results(call, name, operation, blocks, result)
            if operation is not None:
                tape.note_reads(operation.inputs)
            tape.mark(touched, is_shared=operator.communicates)
        if len(ledger.cells) == first:
            tape.add_nothing()
        sources = [x.index for x in (inputs if operation is None else operation.inputs) if x and x.index >= 0]
        entry = (
            name,
            call,
            tuple(sources),
            first,
            len(ledger.cells),
            operation is not None,
            tuple([x.index for x in written]),
        )
        tape.append(_new_tuple(Entry, entry), _sequence_number())
        return result

    @property
    def room(self) -> float:
        return self.limit - max(self._tape.footprint.total, self.expected_bytes)

    def _make_room(self, call: Call) -> None:
        """Dropping is cheap to undo, so it goes by the generous figure. Paging waits for a real need."""
        ledger = self._tape.ledger
        if not ledger.reduce_to(self.room - self.margin - call.need, may_page=False) and self.may_page:
            need = call.need if call.is_settled else min(call.need, 2 * call.footprint)
            ledger.reduce_to(self.limit - self._tape.footprint.total - need, may_page=True)

    def _note_results(
        self, call: Call, name: Name, operation: Operation | None, written: list[Block], result: Any
    ) -> list[tuple[Block, torch.Tensor]]:
        tape = self._tape
        first, fates = len(tape.sizes), tape.guide.get(name, ())
        for count, block in enumerate(written):
            tape.add_version(block, operation, fates[count] if count < len(fates) else None)
        made: list[tuple[Block, torch.Tensor]] = []
        positions, size = [], 0
        for position, tensor in enumerate(
            (result,) if type(result) is torch.Tensor else flat_results(result)
        ):
            if isinstance(tensor, torch.Tensor) and is_plain(tensor):
                count = len(tape.sizes) - first
                cell = tape.add_result(tensor, operation, fates[count] if count < len(fates) else None)
                if cell is not None and cell.block is not None:
                    positions.append(position)
                    made.append((cell.block, tensor))
                    size += cell.size
        if not call.is_settled or size > call.made:
            call.results, call.made = [Layout.of(x) for _, x in made], max(size, call.made)
            call.positions, call.is_single = positions, type(result) is torch.Tensor
            call.need = max(call.need, call.made + call.workspace)
        if operation is not None:
            operation.first, operation.returned = first, positions
            operation.strides = [(x.dtype, x.stride()) for _, x in made]
            if call.operator.is_custom:
                operation.checksums = [checksum(x.untyped_storage()) for _, x in made]
            elif call.operator.ignores_inputs and made:
                self._forget_inputs(operation, Layout.of(made[0][1]))
        return made

    def _forget_inputs(self, operation: Operation, layout: Layout) -> None:
        """Dropout's mask starts as `empty_like` its input, which a rerun should not have to rebuild."""
        args, kwargs = [tuple(layout.shape), layout.strides], {"dtype": layout.dtype, "device": layout.device}
        call = self._calls.blank(operation.call)
        operation.call, operation.args, operation.kwargs, operation.inputs = call, args, kwargs, []


def _describe(x: Any, found: _Arguments) -> Any:
    """An argument as something to hash and to pass again, with a layout in place of each tensor."""
    if isinstance(x, torch.Tensor):
        if is_plain(x):
            found.tensors.append(x)
            return _new_tuple(Layout, (x.dtype, x.shape, x.stride(), x.storage_offset(), x.device))
    elif isinstance(x, list | tuple):
        return tuple([item if type(item) in _VALUES else _describe(item, found) for item in x])
    elif type(x) in _VALUES or type(x) is torch.Generator:
        return x
    found.oddities.append(x)
    return type(x).__name__
