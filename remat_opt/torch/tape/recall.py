"""Writing the whole tape after the fact, for a step that has left its routine."""

from collections.abc import Sequence
from typing import Any

import torch

from remat_opt.torch.tape.cells import GIVEN, Cell, Operation, Saved, owned
from remat_opt.torch.tape.notes import EMPTY, SCRATCH, Note, Notes
from remat_opt.torch.tape.routine import Line, Routine
from remat_opt.torch.tape.step import Step
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tensors import Layout


def recall(step: Step, routine: Routine, notes: Notes, saved: Sequence[Saved]) -> None:
    """An operation with no note cannot be rerun, so its results can only be kept or paged."""
    tape = step.tape
    cells: list[Cell] = []
    # Inside an operation, `detach` would otherwise give a tensor with a version of its own.
    versions = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with torch._C._DisableTorchDispatch(), versions:
        for number, line in enumerate(routine.lines[: notes.position]):
            note = notes.notes.get(number)
            operation = None if note is None else _operation(step, line, note, cells)
            for index in range(line.entry.first, line.entry.stop):
                held, reference = notes.held[index], notes.storages[index]
                storage = owned(reference and reference()) if held is None else held.untyped_storage()
                # What NumPy shares may have changed; and the backward pass has freed what would rebuild it.
                is_fixed = storage is not None and (notes.is_in_backward or not storage.resizable())
                cells.append(
                    tape.recall(
                        storage, notes.sizes[index], None if is_fixed else operation, is_kept=held is not None
                    )
                )
            entry = line.entry._replace(may_rerun=operation is not None)
            tape.append(entry, step.start + routine.lowered.sequences[number])
            tape.usage[-1] = 0  # that moment has passed, within the routine's capacity
            step.recorder.counts[entry.name[:2]] = entry.name[2]
        for each in saved:
            index = routine.packs[each.ordinal].cell
            while index in notes.successors:
                index = notes.successors[index]
            step.adopt(each, None if index < 0 else cells[index])


def _operation(step: Step, line: Line, note: Note, cells: list[Cell]) -> Operation:
    entry = line.entry
    inputs: list[Cell | None] = []
    assert entry.call is not None
    call = step.calls.blank(entry.call) if note.operator is EMPTY else entry.call
    device = step.tape.ledger.device
    args = [_described(x, step.tape, cells, inputs, device) for x in note.args]
    kwargs = {name: _described(x, step.tape, cells, inputs, device) for name, x in note.kwargs.items()}
    operation = Operation(call, entry.name, args, kwargs, inputs, [cells[old] for old in entry.written])
    operation.has_grad_mode, operation.seeds, operation.strides = note.has_grad_mode, note.seeds, note.strides
    operation.first, operation.returned = entry.first, [position or 0 for position, *_ in line.results]
    step.tape.note_reads(inputs)
    return operation


def _described(x: Any, tape: Tape, cells: list[Cell], inputs: list[Cell | None], device: torch.device) -> Any:
    if type(x) is list:
        return tuple([_described(item, tape, cells, inputs, device) for item in x])
    if type(x) is not tuple:
        return x
    if x[0] == SCRATCH:
        inputs.append(None)
        return x[1]
    if x[0] == GIVEN:
        cell = tape.read(x[1], [], is_changed=False)
        assert cell is not None
        cell.seal = x[2]
        inputs.append(cell)
        return Layout.of(x[1])
    inputs.append(cells[x[0]])
    return Layout._make((*x[1:], device))
