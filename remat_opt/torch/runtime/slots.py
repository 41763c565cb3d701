"""The values of a step. Each either is held, has a page, or knows the call that makes it.

References run from autograd's saved tensors to slots, and from a slot through its call to the slots that it
was made from. So a slot goes as soon as no gradient can need it. Defaults stand in the classes, since a known
step makes thousands of these objects and sets few of their fields.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from remat_opt.torch.conditions import Conditions
from remat_opt.torch.generators import Seeds
from remat_opt.torch.runtime.paging import Arrival, Page
from remat_opt.torch.seals import Seal
from remat_opt.torch.tensors import Layout

GIVEN = -1  # the number of a slot that was there before the step, such as a parameter
IN_USE = 1 << 20  # a pin by the running call; a lesser one is by a call that waits

Name = tuple[str, str, int]  # the layer, the operator, and how often that layer has called it before


def label(name: Name) -> str:
    layer, operator, count = name
    return f"{layer}{'/' if layer else ''}{operator}{f'#{count + 1}' if count else ''}"


def _nothing() -> None:
    """Stands for a weak reference whose object has gone."""


class Block(weakref.ref):
    """A storage that the step allocated, for as long as anyone holds it."""

    __slots__ = ("key", "size", "slot", "tensor", "watch")

    key: int
    size: int
    # While the forward pass runs:
    slot: "Slot | None"  # its present value, as long as the model's code holds it
    tensor: Callable[[], torch.Tensor | None]  # the model's tensor that is laid out as the slot is, weakly
    watch: int


# A block's `watch`. A shared one may be written at any time, by NumPy or a collective.
UNMARKED, MARKED, SHARED = range(3)
GONE = _nothing


class Slot:
    """One value of a storage. A write in place starts a new slot."""

    number = GIVEN
    size = 0
    layout: Layout | None = None  # of `held`
    call: "Call | None" = None
    held: Any = None  # a tensor with no history
    block: Block | None = None
    page: tuple[Layout, Page] | None = None
    arrival: Arrival | None = None  # a read of the page, begun ahead of its use
    seal: Seal | None = None  # where others can reach it
    saved: Sequence[Callable[[], Any]] = ()  # what autograd holds of it, weakly
    is_wanted = False  # the plan has it in memory now
    is_read = False  # by a call that may be rerun
    pins = 0

    @property
    def can_return(self) -> bool:
        return self.call is not None or self.page is not None


class Argument:
    """One that has to be built before each run of its call. A slot stands for itself.

    `scope` is what the interpreter was given for that: for a trace, its run.
    """

    __slots__ = ()

    def build(self, scope: Any) -> Any:
        raise NotImplementedError


class View(Argument):
    __slots__ = ("layout", "requires_grad", "slot")

    def __init__(self, slot: Slot, layout: Layout, requires_grad: bool) -> None:
        self.slot, self.layout, self.requires_grad = slot, layout, requires_grad

    def build(self, scope: Any) -> torch.Tensor:
        tensor = self.layout.view_of(self.slot.held)
        return tensor.data.requires_grad_() if self.requires_grad else tensor


class Several(Argument):
    __slots__ = ("items", "kind")

    def __init__(self, kind: type, items: list[Any]) -> None:
        self.kind, self.items = kind, items

    def build(self, scope: Any) -> Any:
        return self.kind(built(self.items, scope))


def built(arguments: Sequence[Any], scope: Any) -> list[Any]:
    return [
        x.held if type(x) is Slot else x.build(scope) if isinstance(x, Argument) else x for x in arguments
    ]


class Call:
    """A function with its arguments.

    Its outputs are the tensors that it writes, those that it returns, and those that autograd saves in it.
    `positions` picks from them a value for each of the slots with these `numbers`.
    """

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = {}
    inputs: Sequence[Slot] = ()
    written: Sequence[View] = ()  # among the arguments
    numbers: Sequence[int]
    positions: Sequence[int] = (0,)
    name: Name = ("", "", 0)
    seconds = 0.0
    need = 0  # the most that it allocates
    conditions: Conditions | None = None
    seeds: Seeds | None = None
    has_history = False  # a rerun builds autograd's nodes too, for what they save or for the same kernels
    checksums: list[Any] | None = None  # of the slots' first values, where the function is not PyTorch's own
    on_mismatch: Callable[[], None] = staticmethod(_nothing)


COMPUTE, PAGE_OUT, PAGE_IN = range(3)


class Instruction(NamedTuple):
    """Do `action` for these slots, and then let go of `frees`. `final` are never computed again."""

    action: int
    slots: Sequence[int]
    frees: Sequence[int] = ()
    final: Sequence[int] = ()
