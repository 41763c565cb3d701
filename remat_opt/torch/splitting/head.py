"""A linear head that has not been run, and what has been done to its result since."""

import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from remat_opt.errors import BudgetWarning, TraceError
from remat_opt.torch.private.modes import (
    Modes,
    unrecorded,
)
from remat_opt.torch.private.tensors import is_alias_of, version_of
from remat_opt.torch.splitting.kernel import Step

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Head:
    """Once any of its logits are read, all that are alive are computed, and they are eager's from then on."""

    def __init__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        tied: torch.Tensor,
        rows: int,
    ) -> None:
        """`tied` is the weight as a split loss is to use it, and `rows` the size of a chunk."""
        self.operands, self.tied, self.rows = (hidden, weight, bias), tied, rows
        self._device = hidden.device.type
        self._is_autocast = torch.is_autocast_enabled(self._device) and weight.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(self._device) if self._is_autocast else weight.dtype
        self._versions = self._versions_now()
        self._sums = self._sums_now()
        self._members: list[weakref.ref[Logits]] = []
        self.is_read = self.is_in_a_loss = False
        # Every call since the sums were taken has been seen, and none had the weights.
        self.is_watched = False
        self.reader = ""  # the function that made it compute the logits
        self.overrun = ""  # the warning for one that does so once the budget no longer counts them

    def add(self, logits: "Logits") -> None:
        self._members.append(weakref.ref(logits))

    def product(self, *operands: torch.Tensor | None) -> torch.Tensor:
        with torch.autocast(self._device, self.dtype if self._is_autocast else None, self._is_autocast):
            return torch.nn.functional.linear(*operands)

    def notice(self, arguments: Iterable[object]) -> None:
        """A call that is given the weights' memory, by any tensor, may write to it unseen."""
        weights = [x for x in self.operands[1:] if x is not None]
        for x in arguments:
            if isinstance(x, torch.Tensor) and not hasattr(x, "_logits"):
                is_dense = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
                if not is_dense or any(is_alias_of(x, weight) for weight in weights):
                    self.is_watched = False

    def require_unchanged(self) -> None:
        has_same_bits = self.is_watched or self._sums_now() == self._sums
        if self._versions_now() != self._versions or not has_same_bits:
            raise TraceError(
                "The logits were never computed whole, to keep the budget, and the weights or the input that "
                "they come from have changed since. Read them before the optimizer's step, or use "
                "split=False."
            )

    def read(self, reader: str) -> None:
        if not self.is_read:
            self.require_unchanged()
            self.reader = reader
            if self.overrun:
                warnings.warn(f"`{reader}` {self.overrun}", BudgetWarning, stacklevel=1)
            # A caller's modes have seen these calls already.
            with torch.inference_mode(False), torch.enable_grad(), Modes.without_callers().in_force():
                self._compute_members()
            self.is_read = True

    def _compute_members(self) -> None:
        """As in eager, a value that the model has let go is freed once the last step from it has run."""
        members = [logits for member in self._members if (logits := member()) is not None]
        last_child = {logits.parent: logits for logits in members}
        for logits in members:
            parent = logits.parent
            logits.value = self.product(*self.operands) if parent is None else logits.redo(parent.value)
            logits.version = version_of(logits.value)
            if parent is not None and last_child[parent] is logits and parent.deferred() is None:
                parent.value = None

    def _versions_now(self) -> list[int]:
        return [version_of(x) for x in self.operands if x is not None]

    def _sums_now(self) -> list[int]:
        """Of the weights' bits: fused optimizers and writes through `.data` move no version."""
        with unrecorded():  # it is no part of the step
            bits = [x.detach().view(_INTEGERS[x.element_size()]) for x in self.operands[1:] if x is not None]
            return [int(x.sum(dtype=x.dtype)) for x in bits]


@dataclass(eq=False)
class Logits:
    """The head's result after some steps. `hidden` has had those that move rows; `steps` are the rest."""

    head: Head
    hidden: torch.Tensor
    axis: int  # of the classes, which in `hidden` is that of the features
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    offset: torch.Tensor | None = None  # by class: a constant that has been added, before any other step
    parent: "Logits | None" = None  # `redo` makes this one's value from that one's
    redo: Callable[[torch.Tensor], torch.Tensor] = field(default=lambda value: value)
    value: torch.Tensor = None
    version: int = 0
    deferred: Callable[[], torch.Tensor | None] = field(default=lambda: None)  # the model's tensor, weakly

    def __post_init__(self) -> None:
        self.head.add(self)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = list(self.hidden.shape)
        sizes[self.axis] = len(self.head.tied)
        return tuple(sizes)

    def recomputed(self, *operands: torch.Tensor | None) -> torch.Tensor:
        return (
            self.head.product(*operands)
            if self.parent is None
            else self.redo(self.parent.recomputed(*operands))
        )
