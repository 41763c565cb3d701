"""Autocast's casts inside a call. Each gets a slot and a call of its own, to return without the product."""

from collections.abc import Sequence

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.planning.records import Line
from remat_opt.torch.private.autograd import sequence_number
from remat_opt.torch.private.tensors import whole_of
from remat_opt.torch.runtime.slots import Call, Slot
from remat_opt.torch.tape.saved import Saved
from remat_opt.torch.tape.tape import Tape

Made = list[tuple[Slot, torch.Tensor]]


def add_casts(tape: Tape, line: Line, tensors: list[torch.Tensor], saved: Sequence[Saved]) -> Made:
    """Returns the new slots. Each cast that the call has `saved` takes its source's place in `tensors`."""
    table, made = tape.table, []
    for ordinal, (position, dtype) in line.traits.casts.items():
        source, cast = tensors[position], saved[ordinal].tensor if ordinal < len(saved) else None
        if cast is None or source.dtype == dtype or (cast.dtype, cast.device) != (dtype, table.device):
            continue
        if id(storage := cast.untyped_storage()) not in table.blocks:
            call = Call()
            if not tape.is_following or len(table.slots) in line.noted_casts:
                call.func, call.name, call.inputs = torch.Tensor.to, (line.name[0], "_to_copy", 0), []
                call.args = tape.described((source, dtype), call.inputs, False, False)
            slot = table.add(table.track(storage))
            slot.call, call.numbers, call.need = call if call.inputs else None, [slot.number], slot.size
            made.append((slot, cast))
        is_dense = source.is_contiguous() or source.is_contiguous(memory_format=torch.channels_last)
        if line.is_noted and is_dense and storage.nbytes() == source.numel() * dtype.itemsize:
            stand_in, node = cast.data.as_strided(source.shape, source.stride(), 0), whole_of(cast).grad_fn
            if node is not None and sequence_number(node) < tape.first_node:  # from autocast's cache
                _require_fresh(stand_in, source)
            tensors[position] = stand_in.requires_grad_(source.requires_grad)
    return made


def _require_fresh(cast: torch.Tensor, weight: torch.Tensor) -> None:
    if not torch.allclose(cast, weight.data.to(cast.dtype), rtol=0, atol=0, equal_nan=True):
        raise TraceError(
            "A weight has changed inside one autocast block, which goes on using its cast of the old value. "
            "Put only the forward pass in the block, and the optimizer's step outside it."
        )
