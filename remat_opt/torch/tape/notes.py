"""What a step that follows a routine keeps for its reruns, and running them."""

import weakref
from typing import Any, NamedTuple

import torch

from remat_opt.torch.generators import Seeds
from remat_opt.torch.tape.cells import GIVEN
from remat_opt.torch.tape.changes import Seal
from remat_opt.torch.tape.operators import Operator, flat_results, operator_of
from remat_opt.torch.tape.rebuilding import changed_error, other_result_error
from remat_opt.torch.tape.routine import Line
from remat_opt.torch.tensors import Layout

SCRATCH = GIVEN - 1
EMPTY = operator_of(torch.ops.aten.empty_strided.default)


class Note(NamedTuple):
    """A call, with a tuple for each tensor among its arguments.

    That is (cell, dtype, shape, strides, offset), (GIVEN, tensor, seal) or (SCRATCH, layout).
    """

    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    has_grad_mode: bool
    seeds: Seeds | None
    strides: list[tuple[torch.dtype, tuple[int, ...]]]  # of its results


class Notes:
    """Lists go by cell."""

    def __init__(self, cells: int) -> None:
        self.position = 0  # the lines that have run
        self.is_in_backward = False
        self.notes: dict[int, Note] = {}  # by line
        self.held: list[Any] = [None] * cells
        self.sizes = [0] * cells
        self.storages: list[weakref.ref[torch.UntypedStorage] | None] = [None] * cells
        self.cells: dict[int, int] = {}  # by the id of a storage, which may since have gone
        self.successors: dict[int, int] = {}
        self.given: dict[int, Seal] = {}  # by the id of a storage
        self.seals: dict[int, Seal] = {}  # by cell

    def view(self, cell: int, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> torch.Tensor:
        held = self.held[cell]
        if held.dtype is dtype:
            return held.as_strided(shape, strides, offset)
        return Layout(dtype, shape, strides, offset, held.device).view(held.untyped_storage())

    def rerun(self, number: int, line: Line, makes: list[int], spent: list[int]) -> None:
        operator, described, named, has_grad_mode, seeds, strides = self.notes[number]
        held, entry = self.held, line.entry
        originals = [held[cell] for cell in entry.written] if entry.written else ()
        for cell in entry.written:
            if cell not in spent:
                held[cell] = held[cell].new_empty(0).set_(held[cell].untyped_storage().clone())
        args = [self._value(x, line) if type(x) in (tuple, list) else x for x in described]
        kwargs = {name: self._value(x, line) for name, x in named.items()} if named else named
        torch._C._set_grad_enabled(has_grad_mode)
        try:
            if seeds is None:
                result = operator.call(*args, **kwargs)
            else:
                with seeds.replayed():
                    result = operator.call(*args, **kwargs)
        finally:
            torch._C._set_grad_enabled(False)
        for new, (old, original) in enumerate(zip(entry.written, originals, strict=True), entry.first):
            if new in makes:
                held[new] = held[old]
            held[old] = original
        for (position, cell, _, _), expected in zip(line.results, strides, strict=True):
            if cell in makes:
                tensor = held[cell] = result if position is None else flat_results(result)[position]
                if (tensor.dtype, tensor.stride()) != expected:
                    raise other_result_error(entry.name)
        for cell in spent:
            held[cell] = None

    def _value(self, x: Any, line: Line) -> Any:
        if type(x) is not tuple:
            return [self._value(item, line) for item in x] if type(x) is list else x
        if x[0] >= 0:
            return self.view(*x)
        if x[0] == SCRATCH:
            return x[1].made_up()
        if x[2].is_broken(x[1].untyped_storage()):
            raise changed_error(line.entry.name)
        return x[1]
