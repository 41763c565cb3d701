"""Bringing dropped cells back, by rerunning what made them."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.tape.calls import Calls
from remat_opt.torch.tape.cells import GIVEN, Cell, Name, Operation, label
from remat_opt.torch.tape.changes import checksum
from remat_opt.torch.tape.ledger import IN_USE, Ledger, use_count
from remat_opt.torch.tape.operators import flat_results
from remat_opt.torch.tensors import Layout


class Rebuilder:
    """`make_room` is asked before each allocation. Cells in `saved` stay as spares once they are rebuilt."""

    def __init__(self, ledger: Ledger, calls: Calls) -> None:
        self._ledger, self._calls = ledger, calls
        self.saved: Container[int] = ()

    def restore(
        self, targets: Sequence[Cell], make_room: Callable[[float], object], *, optional: bool = False
    ) -> None:
        """Hold every target. If `optional`, do nothing where a sharded weight is not gathered yet."""
        operations, needed = self._missing(targets)
        if any(_is_freed(cell) for operation in operations for cell in operation.inputs):
            if optional:
                return
            name = next(label(x.name) for x in operations if any(map(_is_freed, x.inputs)))
            raise TraceError(
                f"{name} must be rerun, and the storage of a weight that it read has been freed. Shard the "
                "model with FSDP, or wrap each sharded part by itself."
            )
        for cell in needed:
            self._ledger.hold(cell, cell.storage())
            cell.pins += 1
        done = 0
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
                for operation in operations:
                    self._rerun(operation, make_room)
                    for cell in _own(operation.inputs):
                        done += 1
                        cell.pins -= 1
                        self.release(cell)
                self._page_in(targets, make_room, 0)
        finally:
            for cell in needed[done:]:
                cell.pins -= 1

    def _missing(self, targets: Sequence[Cell]) -> tuple[list[Operation], list[Cell]]:
        """The reruns in the order of the tape; and what they read, in that order, followed by the targets."""
        found: dict[int, Operation] = {}
        pending: list[tuple[Cell, Name | None]] = [(cell, None) for cell in targets]
        while pending:
            cell, reader = pending.pop()
            storage = cell.storage()
            is_sealed = reader is not None and storage is not None and not _is_freed(cell)
            if is_sealed and cell.seal is not None and cell.seal.is_broken(storage):
                self._calls.caller_changes_results = True
                if cell.operation is None:
                    raise changed_error(reader)
                storage = cell.held = cell.block = cell.seal = None
            if storage is None and cell.page is None:
                operation = cell.operation
                if operation is None:
                    raise changed_error(reader)
                if operation.first not in found:
                    found[operation.first] = operation
                    pending += [(source, operation.name) for source in operation.inputs if source is not None]
        operations = [found[first] for first in sorted(found)]
        return operations, [*(cell for x in operations for cell in _own(x.inputs)), *targets]

    def _page_in(self, cells: Sequence[Cell], make_room: Callable[[float], object], need: float) -> None:
        """Hold the cells, with room for `need` bytes more."""
        for cell in cells:
            cell.pins += IN_USE
        try:
            paged = [cell for cell in dict.fromkeys(cells) if cell.held is None]
            if paged or need:
                make_room(need + sum(cell.size for cell in paged if cell.arrival is None))
            for cell in paged:
                assert cell.page is not None
                self._adopt(cell, (cell.arrival or cell.page.fetch()).wait())
        finally:
            for cell in cells:
                cell.pins -= IN_USE

    def _rerun(self, operation: Operation, make_room: Callable[[float], object]) -> None:
        call, ledger = operation.call, self._ledger
        # An operation in place takes over an input that nothing else will read.
        copied = [cell for cell in operation.written if not self._is_spent(cell, operation)]
        need = call.made + call.workspace + sum(cell.size for cell in copied)
        self._page_in(list(_own(operation.inputs)), make_room, need)
        working = {
            cell: storage.clone() if cell in copied else storage
            for cell in operation.written
            if (storage := cell.held) is not None
        }
        for cell in operation.written:
            if cell not in copied:
                ledger.drop(cell)
                cell.block = None
        storages = iter([None if x is None else working.get(x, x.held) for x in operation.inputs])
        args = [_argument(x, storages) for x in operation.args]
        kwargs = {name: _argument(x, storages) for name, x in operation.kwargs.items()}
        seeds = nullcontext() if operation.seeds is None else operation.seeds.replayed()
        with seeds, torch.set_grad_enabled(operation.has_grad_mode):
            returned = flat_results(call.operator.call(*args, **kwargs))
        made = [returned[position] for position in operation.returned]
        self._verify(operation, made)
        results = [*working.values(), *(tensor.untyped_storage() for tensor in made)]
        for index, storage in enumerate(results, operation.first):
            result = ledger.cells[index]()
            if result is not None and result.storage() is None and result.operation is operation:
                self._adopt(result, storage)
                self.release(result)

    def _is_spent(self, cell: Cell, operation: Operation) -> bool:
        is_last_read = cell.pins == operation.inputs.count(cell) and not cell.is_wanted
        is_ours = cell.held is None or use_count(cell.held._cdata) == 1
        return is_last_read and is_ours and cell.operation is not None

    def _verify(self, operation: Operation, made: list[torch.Tensor]) -> None:
        is_same = [(x.dtype, x.stride()) for x in made] == operation.strides
        if is_same and operation.checksums is not None:
            is_same = all(
                map(torch.equal, (checksum(x.untyped_storage()) for x in made), operation.checksums)
            )
        if not is_same:
            self._calls.unrepeatable.add(operation.call.operator)
            raise other_result_error(operation.name)

    def _adopt(self, cell: Cell, storage: torch.UntypedStorage) -> None:
        ledger = self._ledger
        cell.block = ledger.blocks.get(id(storage)) or ledger.track(storage, storage.device)
        cell.seal = cell.arrival = None
        ledger.hold(cell, storage)

    def release(self, cell: Cell) -> None:
        """Drop it, unless something waits for it or it could not come back."""
        if cell.pins or cell.is_wanted:
            return
        cell.arrival = None
        if cell.held is not None and cell.index not in self._ledger.leaving:
            if cell.index in self.saved:
                self._ledger.spares[cell.index] = None
            elif cell.operation is not None or cell.page is not None:
                self._ledger.drop(cell)


def _argument(described: Any, storages: Iterator[torch.UntypedStorage | None]) -> Any:
    if type(described) is Layout:
        storage = next(storages)
        return described._replace(offset=0).made_up() if storage is None else described.view(storage)
    return [_argument(x, storages) for x in described] if type(described) is tuple else described


def _own(cells: Sequence[Cell | None]) -> Iterator[Cell]:
    return (cell for cell in cells if cell is not None and cell.index != GIVEN)


def _is_freed(cell: Cell | None) -> bool:
    """FSDP frees a weight's storage between its uses."""
    return (
        cell is not None and cell.index == GIVEN and cell.held is not None and cell.held.nbytes() < cell.size
    )


def other_result_error(name: Name) -> TraceError:
    return TraceError(
        f"{label(name)} gave another result when it was rerun, so it depends on more than its arguments. "
        "Run the step again: this wrapper will now keep that operator's results."
    )


def changed_error(reader: Name | None) -> TraceError:
    return TraceError(
        f"{'An operation' if reader is None else label(reader)} must be rerun, and a tensor that it read has "
        "since been modified by an inplace operation. Change it after the backward pass, or change a clone. "
        "An optimizer that steps in a gradient hook is such a change."
    )
