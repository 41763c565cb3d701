"""Deciding for each step whether its head and its chains are split, by what earlier tries have shown."""

import copy
import math
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from remat_opt.errors import OptionError
from remat_opt.torch.private.autograd import post_accumulate_hooks
from remat_opt.torch.private.parallel import is_sharded
from remat_opt.torch.splitting.catcher import Catcher
from remat_opt.torch.splitting.policy import (
    CHAIN_WIDENING,
    GATED_COPIES,
    LEAST_WIDE_BYTES,
    LOSS_COPIES,
    SCORE_BYTES,
    Policy,
    is_head_shaped,
)
from remat_opt.torch.splitting.products import autocast_of

_VOCABULARY = 500  # a narrower layer that widens its rows is seldom a head
_SHRINKING, _LEAST_SHARE = 4, 1 / 16
_CAUTION = 2  # a whole chain's floor has been up to this many times what it must hold at once


class _Weights:
    """What a model's matrices could make. A function has none, and shows its modules only as it runs."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters, self.are_sharded = parameters, any(map(is_sharded, parameters))
        shapes = {(*x.shape, x.element_size()) for x in parameters if not is_lazy(x) and x.dim() == 2}
        # Another weight must narrow a chain's width, or half of it where a gate is fused in.
        narrowed = {(a < b, share * max(a, b)) for a, b, _ in shapes if a != b for share in (1, 2)}
        self.element_sizes = {  # by the width of a chain
            max(a, b): size
            for a, b, size in shapes
            if max(a, b) >= CHAIN_WIDENING * min(a, b) and (a > b, max(a, b)) in narrowed
        }
        self.heads = {(a, b) for a, b, _ in shapes if is_head_shaped((a, b))}

    def wide_sizes(self, arguments: list[torch.Tensor]) -> set[int]:
        """In bytes. Each token, or each row of features, is taken to be a row of every chain."""
        tokens = [x.numel() for x in arguments if x.dtype == torch.int64 and x.dim() > 1]
        rows = max(tokens or [math.prod(x.shape[:-1]) for x in arguments if x.is_floating_point()], default=0)
        is_lowered = any(map(autocast_of, {x.device for x in arguments}))
        return {rows * width * (2 if is_lowered else size) for width, size in self.element_sizes.items()}


def has_head(parameters: Iterable[torch.Tensor]) -> bool:
    return any(classes >= _VOCABULARY for classes, _ in _Weights(list(parameters)).heads)


class Splitter:
    """`choice` is the user's `split`. A split loss recomputes nothing, so chains are the last resort."""

    def __init__(self, choice: bool | None, *, wants_least: bool) -> None:
        self._choice = choice
        self._forces_chains = choice is not False and wants_least
        self._forces_heads = bool(choice) or self._forces_chains
        self._share = 1.0
        self._weights, self._is_function = _Weights([]), False
        self._may_have_head = self._may_have_chain = False
        self._wide_sizes: set[int] = set()
        self._first_widest: int | None = None
        self._latest = Policy(None, 1.0, math.inf, math.inf, None, set())
        self.key: Hashable = None  # steps that differ in it run other operations

    def for_step(
        self, parameters: list[torch.Tensor], arguments: Iterable[Any], room: int | None
    ) -> Catcher | None:
        """`room` is what an absolute budget leaves beside all that is always resident."""
        tensors = [x for x in arguments if isinstance(x, torch.Tensor) and not x.is_nested]
        self._is_function |= not parameters
        if self._weights.parameters is not parameters:
            self._weights = _Weights(parameters)
        weights = self._weights
        if weights.are_sharded and weights.heads and self._choice:
            raise OptionError("A sharded model's head cannot be split. Leave split out.")
        is_allowed = self._choice is not False and not weights.are_sharded
        self._may_have_head = is_allowed and bool(weights.heads or not parameters)
        self._may_have_chain = is_allowed and bool(weights.element_sizes or self._is_function)
        self._wide_sizes = weights.wide_sizes(tensors)
        most = self._most_for_a_head(tensors, room), self._most_for_a_chain(room)
        widths, refused = None if self._is_function else weights.element_sizes, self._latest.refused
        self._latest = Policy(room, self._share, *most, widths, refused)
        self.key = self._share, self._forces_heads, self._forces_chains, len(refused), *map(math.isinf, most)
        return Catcher(self._latest) if min(most) < math.inf else None

    def for_inference(self, parameters: list[torch.Tensor], room: int) -> Catcher | None:
        """With no gradients, a loss holds its logits twice and a gated chain three wide values."""
        if self._choice is False or any(map(is_sharded, parameters)):
            return None
        return Catcher(Policy(room, 1.0, room * LOSS_COPIES / 2, room / 2, None, set(), is_trained=False))

    def _most_for_a_head(self, arguments: list[torch.Tensor], room: int | None) -> float:
        if not self._may_have_head or self._forces_heads:
            return 0 if self._may_have_head else math.inf
        tokens = max((x.numel() for x in arguments if x.dtype == torch.int64), default=0)
        classes, _ = max(self._weights.heads, default=(0, 0))
        return room if room is not None and LOSS_COPIES * SCORE_BYTES * tokens * classes > room else math.inf

    def _most_for_a_chain(self, room: int | None) -> float:
        widest, most = max(self._wide_sizes, default=0), math.inf if room is None else room
        self._first_widest = widest if self._first_widest is None else self._first_widest
        if not self._may_have_chain or self._forces_chains:
            return 0 if self._may_have_chain else math.inf
        # Only a first step can be tried again, so a longer one errs on the safe side.
        if widest > self._first_widest:
            coming = (x for x in self._weights.parameters if x.requires_grad and x.grad is None)
            gradients = sum(x.nbytes for x in coming if not (is_lazy(x) or post_accumulate_hooks(x)))
            most = (most - gradients) / _CAUTION
        return most if widest >= LEAST_WIDE_BYTES and GATED_COPIES * widest > most else math.inf

    @property
    def can_try_harder(self) -> bool:
        return copy.copy(self).try_harder()

    def try_harder(self) -> bool:
        """After a step that had no plan. Returns whether another try would differ."""
        if self._may_have_head and not self._forces_heads and not self.avoided:
            self._forces_heads = True
        elif self.has_split and self._share > _LEAST_SHARE:
            self._share /= _SHRINKING
        elif self._may_have_chain and not self._forces_chains:
            self._forces_heads, self._forces_chains, self._share = True, True, 1.0
        else:
            self._forces_heads, self._forces_chains, self._share = bool(self._choice), False, 1.0
            return False
        return True

    def is_logits(self, size: int) -> bool:
        """Whether a tensor of so many bytes seems to be the head's result, and not its weight's gradient."""
        heads = (x for x in self._weights.heads if x[0] not in self._weights.element_sizes)
        classes, width = max(heads, default=(0, 0))
        return (
            classes > 0 and size % (2 * classes) == 0 and size // classes not in (2 * width, 4 * width, 2, 4)
        )

    def is_wide(self, size: int) -> bool:
        """Whether a tensor of so many bytes seems to be inside a chain that could be split."""
        return size >= LEAST_WIDE_BYTES and size in self._wide_sizes

    @property
    def obstacle(self) -> str:
        """Why the latest step's logits, or a wide layer, were computed whole. Empty if none was."""
        return self._latest.obstacle

    @property
    def has_split(self) -> bool:
        return self.avoided > 0 or self._latest.has_split_a_chain

    @property
    def avoided(self) -> int:
        """The bytes that eager's loss would have held at once in the latest step, and that were not made."""
        return LOSS_COPIES * self._latest.avoided

    @property
    def held(self) -> int:
        """The bytes of the gradients that its split losses made early, which eager would not yet hold."""
        return self._latest.held

    @property
    def unsaved(self) -> int:
        """The bytes that eager would have saved inside its split chains."""
        return self._latest.unsaved
