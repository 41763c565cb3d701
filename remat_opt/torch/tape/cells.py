"""The values on a tape. Each either is held, has a page, or knows the operation that makes it.

References run from autograd's saved tensors to cells, and from cells to the cells that they were made from.
So a cell goes as soon as no gradient can need it.
"""

import weakref
from typing import Any, NamedTuple

import torch

from remat_opt.torch.generators import Seeds
from remat_opt.torch.paging import Arrival, Page
from remat_opt.torch.tape.calls import Call
from remat_opt.torch.tape.changes import Seal
from remat_opt.torch.tape.operators import unseen_by_dynamo
from remat_opt.torch.tensors import Layout

GIVEN = -1  # the index of a cell that was there before the step, such as a parameter


class Block(weakref.ref):
    """A storage that the step allocated, for as long as anyone holds it."""

    __slots__ = ("cell", "is_marked", "is_shared", "key", "saved", "size", "tensor")

    key: int
    size: int
    # While recording:
    cell: "Cell | None"  # its present value, as long as the model's code holds it
    tensor: "weakref.ref[torch.Tensor] | None"  # the model's tensor
    saved: "list[weakref.ref[Saved]]"
    is_marked: bool
    is_shared: bool  # with NumPy or a collective, which may write to it at any time

    def storage(self) -> torch.UntypedStorage | None:
        return owned(self())

    def model_tensor(self) -> torch.Tensor | None:
        return None if self.tensor is None else owned(self.tensor())


def owned(value: Any) -> Any:
    """Before torch 2.10, an object from a weak reference does not own its C++ half until it is told to."""
    if value is not None and hasattr(value, "_fix_weakref"):
        value._fix_weakref()
    return value


class Cell:
    """One value of a storage. An operation in place starts a new cell."""

    __slots__ = (
        "__weakref__",
        "arrival",
        "block",
        "held",
        "index",
        "is_read",
        "is_wanted",
        "operation",
        "page",
        "pins",
        "seal",
        "size",
    )

    def __init__(self, index: int, size: int, operation: "Operation | None") -> None:
        self.index, self.size, self.operation = index, size, operation
        self.block: Block | None = None
        self.held: torch.UntypedStorage | None = None
        self.page: Page | None = None
        self.arrival: Arrival | None = None  # a read of the page, begun ahead of its use
        self.seal: Seal | None = None
        self.is_wanted = False  # the plan has it in memory now
        self.is_read = False  # by an operation that may be rerun
        self.pins = 0

    def storage(self) -> torch.UntypedStorage | None:
        """Its value, if the tape or anyone else still holds it."""
        return self.block.storage() if self.held is None and self.block is not None else self.held


class Operation:
    """A recorded call. `inputs` has a cell for each layout among the arguments; None stands for scratch."""

    __slots__ = (
        "args",
        "call",
        "checksums",
        "first",
        "has_grad_mode",
        "inputs",
        "kwargs",
        "name",
        "returned",
        "seeds",
        "strides",
        "written",
    )

    def __init__(
        self,
        call: Call,
        name: "Name",
        args: list[Any],
        kwargs: dict[str, Any],
        inputs: list[Cell | None],
        written: list[Cell],
    ) -> None:
        self.call, self.name, self.args, self.kwargs, self.inputs = call, name, args, kwargs, inputs
        self.has_grad_mode = torch.is_grad_enabled()  # some kernels return more with it
        self.seeds: Seeds | None = None
        self.checksums: list[torch.Tensor] | None = None
        # Its results are numbered from `first`: the new values of `written`, then the tensors at `returned`.
        self.first = 0
        self.written = written
        self.returned: list[int] = []
        self.strides: list[tuple[torch.dtype, tuple[int, ...]]] = []  # of those tensors


Name = tuple[str, str, int]  # the layer, the operator, and how often that layer has called it before


def label(name: Name) -> str:
    layer, operator, count = name
    return f"{layer}{'/' if layer else ''}{operator}{f'#{count + 1}' if count else ''}"


class Saved:
    """What autograd holds in place of a saved tensor: a cell and a layout, or else the tensor.

    With a cell, `tensor` is empty and only counts versions. Under hooks autograd leaves that check to us.
    """

    __slots__ = (
        "__weakref__",
        "cell",
        "layout",
        "ordinal",
        "owner",
        "rebuilt",
        "sequence",
        "tensor",
        "version",
    )

    rebuilt: torch.Tensor  # set by a routine, just before it is unpacked

    def __init__(self, tensor: torch.Tensor, owner: Any, ordinal: int, sequence: int) -> None:
        self.tensor, self.version = tensor, tensor._version
        self.sequence = sequence  # of the node that saves it
        self.cell: Cell | None = None
        self.layout: Layout | None = None
        self.ordinal = ordinal  # how many were saved before it
        self.owner = owner  # it unpacks

    @unseen_by_dynamo
    def unpack(self) -> torch.Tensor:
        if self.tensor._version != self.version:
            shape = list((self.layout or self.tensor).shape)
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{self.tensor.dtype} {shape}] is at version {self.tensor._version}; expected "
                f"version {self.version} instead."
            )
        return self.owner.unpack(self)


class Packed(NamedTuple):
    """What a later step may expect of a saved tensor. `node` is counted from the start of the step."""

    size: int
    cell: int
    node: int
    may_be_result: bool  # of the node that saves it, so that holding it as it is would make a cycle


def saving_node() -> int:
    return int(torch.autograd._get_sequence_nr()) - 1


def saved_size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
