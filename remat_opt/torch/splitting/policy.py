"""Which of one step's products are put off, which regions are split, and what that saves."""

import warnings
import weakref
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from remat_opt._support.units import format_bytes
from remat_opt.errors import BudgetWarning
from remat_opt.torch.private.autograd import post_accumulate_hooks
from remat_opt.torch.private.modes import without_function_modes
from remat_opt.torch.private.tensors import changes_of
from remat_opt.torch.splitting import sizing
from remat_opt.torch.splitting.recipe import Region
from remat_opt.torch.splitting.terms import Given, Term

_WIDENING, _STEEP_WIDENING = 2, 4
_LEAST_BYTES = 2**20  # a smaller value is worth other rounding only where it is steeply wider than its input
# Wide values that a step holds at once: at least one and its two gradients, and seldom over eight.
_LEAST_COPIES, _MOST_COPIES = 3, 8
_INPUT_COPIES = 4  # that a model is taken to hold beside a region, where no plan counts them


class Choices(NamedTuple):
    """Those of a recorded step, for the steps that follow its plan. Each goes by its place in the step."""

    deferred: dict[int, bool]  # the products, each with whether it was sure to be split
    chunks: dict[int, tuple[str, int]]  # the regions, each with its recipe and a chunk's rows, or zero


@dataclass
class Tally:
    products: dict[int, int] = field(default_factory=dict)  # the largest result that widens, by its width
    sure: set[int] = field(default_factory=set)  # the widths that were split wherever that could be done
    unsaved: int = 0  # the bytes that eager would have saved, less those of gradients that were made early
    avoided: int = 0  # the most that it would have held beside those
    obstacle: tuple[int, str] = (0, "")  # the largest value that could not be split, and why


@dataclass
class Policy:
    most_room: float  # beside all that is always resident; infinite while the budget is not known
    is_allowed: bool
    fuses: bool
    measures: bool
    widths: Collection[int] | None = ()  # that the planner has chosen to split, or None for all
    share: float = 1.0  # of a chunk's usual memory
    splits_losses: bool = False
    is_trained: bool = True
    is_final: bool = True  # the step cannot be taken back, so the planner's word would come too late
    gradients: int = 0  # the bytes that will be there when the backward pass gets to the present call
    scribe: Any = None  # of the step's tape, for as long as it runs
    hooks: Any = None  # its saved-tensor hooks, likewise
    followed: Choices | None = None
    is_over: bool = False  # the wrapped call has returned

    def __post_init__(self) -> None:
        self.choices, self.tally, self._products, self._regions = Choices({}, {}), Tally(), 0, 0
        self.tied: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # see `embedding`
        self._givens: weakref.WeakValueDictionary[Any, Given] = weakref.WeakValueDictionary()
        self._weights: set[int] = set()

    @property
    def room(self) -> float:
        return self.most_room if self.scribe is None else float(min(self.most_room, self.scribe.capacity()))

    @property
    def _known(self) -> Choices:
        return self.followed if self.followed and self.scribe and self.scribe.is_following() else self.choices

    @property
    def is_idle(self) -> bool:
        return self._known is self.followed and not self._known.deferred

    def end(self) -> None:
        self.most_room, self.is_over, self.is_final = self.room, True, True
        self.scribe = self.hooks = None

    def given(self, tensor: torch.Tensor) -> Given:
        key = id(tensor), changes_of(tensor), tensor.requires_grad
        return self._givens.get(key) or self._givens.setdefault(key, Given(tensor))

    def layer(self) -> Any:
        return self.scribe and self.scribe.running_layer()

    def in_layer(self, layer: Any) -> Any:
        return nullcontext() if self.scribe is None else self.scribe.in_layer(layer)

    def note_weights(self, args: Sequence[Any]) -> None:
        """Their gradients come after those of all that follows."""
        for x in args:
            if type(x) is torch.nn.Parameter and id(x) not in self._weights:
                self._weights.add(id(x))
                with without_function_modes():
                    self.gradients -= coming_bytes(x)

    def defers(
        self, rows: int, results: int, inputs: int, itemsize: int, is_product: bool = True
    ) -> bool | None:
        """Whether a product is sure to be split. None if it runs now, and False if its region will tell."""
        size, self._products = rows * results * itemsize, self._products + 1
        if not 0 < _WIDENING * inputs <= results:
            return None
        if self._known is not self.choices:
            return self._known.deferred.get(self._products)
        if rows < 2 * sizing.LEAST_ROWS or (size < _LEAST_BYTES and results <= _STEEP_WIDENING * inputs):
            return None
        if is_product:
            self.tally.products[results] = max(size, self.tally.products.get(results, 0))
        copies = _LEAST_COPIES - (not (self.is_trained and torch.is_grad_enabled()))
        is_chosen = self.widths is None or results in self.widths or (self.splits_losses and not is_product)
        is_sure = is_chosen or copies * size > self.room
        is_near = self.splits_losses or _MOST_COPIES * size > self.room - self.gradients * self.is_final
        if not self.is_allowed or not (is_sure or is_near):
            return None
        self.choices.deferred[self._products] = is_sure
        self.tally.sure.update([results] * is_sure)
        return is_sure

    def splits(self, region: Region, held: Collection[Term], is_sure: bool) -> bool:
        """A step that can be taken back splits only what surely cannot fit. The planner sees to the rest."""
        self._regions += 1
        key, rows = self._known.chunks.get(self._regions, ("", 0))
        if key == region.recipe.key:
            return rows > 0
        self.choices.chunks[self._regions] = region.recipe.key, 0
        # Chunks hold all their weights' gradients at once, which with few rows outweighs what is saved.
        if region.is_inner and (region.widest_bytes < _LEAST_BYTES or region.sum_bytes > region.eager_bytes):
            return False
        if is_sure or (self.splits_losses and not region.is_inner):
            return True
        need, beside = region.forward_bytes(held), _INPUT_COPIES * region.input_bytes * self.is_final
        if any(region.trained):
            eager = region.eager_bytes + region.sum_bytes + self.gradients
            need = max(need, eager if self.is_final else _LEAST_COPIES * region.widest_bytes)
        return need + beside > self.room

    def chunk_rows(self, region: Region, operands: Sequence[torch.Tensor]) -> int:
        key, rows = self._known.chunks.get(self._regions, ("", 0))
        if key != region.recipe.key or not rows:
            room = self.room - max(0, self.gradients)
            rows = sizing.cheapest(region, operands if self.measures else (), room, self.share, self.scribe)
            self.choices.chunks[self._regions] = region.recipe.key, rows
            early = (region.sum_bytes + region.input_bytes) * region.is_early
            self._count(region.saved_bytes - early, region.widest_bytes)
        return rows

    def _count(self, unsaved: int, widest: int) -> None:
        self.tally.unsaved += unsaved
        self.tally.avoided = max(self.tally.avoided, 2 * widest)

    def leaves(self, size: int, is_sure: bool) -> bool:
        """Whether a wide value stays uncomputed as the call ends, for a loss outside it."""
        if stays := is_sure or self.splits_losses or _MOST_COPIES * size > self.room:
            self._count(size, size)
        return stays

    def note_whole(self, reader: str, size: int, is_sure: bool) -> None:
        """A call that is not row-wise has read a wide value."""
        what = f"`{reader}` computes {format_bytes(size)} of logits, or of another wide result,"
        remedy = (
            "To have it split, use only calls that treat each row alone, and none that draws random numbers."
        )
        if self.is_over and size > self.room:
            text = f"{what} outside the wrapped call, which is more than the budget leaves. {remedy}"
            warnings.warn(text, BudgetWarning, stacklevel=1)
        elif reader and is_sure:
            self.tally.obstacle = max(self.tally.obstacle, (size, f"{what} whole. {remedy}"))


def coming_bytes(x: torch.Tensor) -> int:
    """Of the gradient that a backward pass will add to a parameter."""
    is_kept = x.requires_grad and not (torch.nn.parameter.is_lazy(x) or post_accumulate_hooks(x))
    return int(x.nbytes) if is_kept and x.is_leaf and x.grad is None else 0
