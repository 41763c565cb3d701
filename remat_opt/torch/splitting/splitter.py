"""Deciding for each step whether its head and its chains are split, and how finely."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from remat_opt.errors import OptionError
from remat_opt.torch.private.autograd import (
    post_accumulate_hooks,
)
from remat_opt.torch.private.parallel import is_sharded
from remat_opt.torch.splitting.catcher import COPIES, HOW_TO_SPLIT, SCORE_BYTES, Catcher
from remat_opt.torch.splitting.chain_catcher import GATED_COPIES, LEAST_BYTES, ChainCatcher
from remat_opt.torch.splitting.products import Widths, may_be_head

_SHRINKING, _LEAST_SHARE = 4, 1 / 16
_CAUTION = 2  # a whole chain's floor has been up to this many times what it must hold at once


class Splitter:
    """What one wrapper has learnt about splitting. `choice` is the user's `split`.

    A split loss recomputes nothing and a split chain does, so chains are the last resort.
    """

    def __init__(self, choice: bool | None, *, wants_least: bool) -> None:
        self._choice = choice
        self._forces_chains = choice is not False and wants_least
        self._is_forced = bool(choice) or self._forces_chains
        self._share = 1.0  # of the usual chunk
        self._latest: Catcher | None = None
        self._could_split = False
        self._is_function = False  # which shows its modules only as it runs
        self._head = (0, 0)  # the classes and the width of the largest
        self._widths = Widths(())
        self._known: tuple[Any, Widths, set[Any], bool] = (
            None,
            self._widths,
            set(),
            False,
        )  # of the parameters
        self._wide_sizes: set[int] = set()  # in bytes, as far as the arguments tell
        self._first_widest: int | None = None
        self._refused: set[int] = set()
        self.key: Hashable = None  # steps that differ in it run other operations

    def for_step(
        self, parameters: list[torch.Tensor], arguments: Iterable[Any], room: int | None
    ) -> Catcher | None:
        """`room` is what an absolute budget leaves beside all that is always resident."""
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        self._is_function |= not parameters
        if self._known[0] is not parameters:
            heads = {x.shape for x in parameters if may_be_head(x)}
            self._known = parameters, Widths(parameters), heads, any(map(is_sharded, parameters))
        _, widths, heads, has_shards = self._known
        classes, _ = max(heads, default=(0, 0))
        self._head = max((x for x in heads if x[0] not in widths.element_sizes), default=(0, 0))
        self._wide_sizes = _wide_sizes(widths, tensors)
        self._widths = Widths(None) if self._is_function else widths
        if (classes or self._widths) and has_shards:
            if self._choice and classes:
                raise OptionError("A sharded model's head cannot be split. Leave split out.")
            classes, self._widths = 0, Widths(())
        self._could_split = classes > 0 or not parameters
        tokens = max((x.numel() for x in tensors if x.dtype == torch.int64), default=0)
        is_hopeless = room is not None and COPIES * SCORE_BYTES * tokens * classes > room
        is_on = self._could_split and self._choice is not False and (self._is_forced or is_hopeless)
        chains = self._chains_for(parameters, room) if self._widths and self._choice is not False else None
        self.key = (self._share, self._is_forced, is_on, chains and (self._forces_chains, len(self._refused)))
        self._latest = None
        if is_on or chains is not None:
            self._latest = Catcher(room, self._share, chains, is_forced=self._is_forced, heads=is_on)
        return self._latest

    def _chains_for(self, parameters: list[torch.Tensor], room: int | None) -> ChainCatcher | None:
        widest = max(self._wide_sizes, default=0)
        self._first_widest = widest if self._first_widest is None else self._first_widest
        most = 0 if self._forces_chains else math.inf if room is None else room
        # Only a first step can be tried again, so a longer one errs on the safe side.
        if widest > self._first_widest:
            coming = (x for x in parameters if x.requires_grad and x.grad is None and not is_lazy(x))
            most = (most - sum(x.nbytes for x in coming if not post_accumulate_hooks(x))) / _CAUTION
        is_tight = widest >= LEAST_BYTES and GATED_COPIES * widest > most
        if not (self._forces_chains or is_tight):
            return None
        return ChainCatcher(self._widths, self._refused, room, self._share, most)

    def try_harder(self) -> bool:
        """After a step that had no plan. Returns whether another try would differ."""
        if self._choice is False:
            return False
        if self._could_split and not self._is_forced and not self.avoided:
            self._is_forced = True
            return True
        if self.has_split and self._share > _LEAST_SHARE:
            self._share /= _SHRINKING
            return True
        if self._widths and not self._forces_chains:
            self._is_forced, self._forces_chains, self._share = True, True, 1.0
            return True
        self._is_forced, self._forces_chains, self._share = bool(self._choice), False, 1.0
        return False

    def is_logits(self, size: int) -> bool:
        """Whether a tensor of so many bytes seems to be the head's result, and not its weight's gradient."""
        classes, width = self._head
        return (
            classes > 0 and size % (2 * classes) == 0 and size // classes not in (2 * width, 4 * width, 2, 4)
        )

    def is_wide(self, size: int) -> bool:
        """Whether a tensor of so many bytes seems to be inside a chain that could be split."""
        return size >= LEAST_BYTES and size in self._wide_sizes

    @property
    def obstacle(self) -> str:
        """Why the latest step's logits, or a wide layer, were computed whole. Empty if none was."""
        latest = self._latest
        if latest is not None and latest.reader:
            return f"The logits had to be computed whole for `{latest.reader}`. {HOW_TO_SPLIT}"
        if latest is not None and latest.chains is not None and latest.chains.reader:
            return (
                f"A wide layer had to be computed whole for `{latest.chains.reader}`. To have it split, keep "
                "only activations and arithmetic between its two products."
            )
        return ""

    @property
    def has_split(self) -> bool:
        return bool(self.avoided or (self._latest and self._latest.chains and self._latest.chains.count))

    @property
    def avoided(self) -> int:
        """The bytes that eager's loss would have held at once in the latest step, and that were not made."""
        return 0 if self._latest is None else COPIES * self._latest.avoided

    @property
    def held(self) -> int:
        """The bytes of the gradients that its split losses made early, which eager would not yet hold."""
        return 0 if self._latest is None else self._latest.held

    @property
    def unsaved(self) -> int:
        """The bytes that eager would have saved inside its split chains."""
        return 0 if self._latest is None or self._latest.chains is None else self._latest.chains.unsaved


def _wide_sizes(widths: Widths, arguments: list[torch.Tensor]) -> set[int]:
    """Each token, or each row of features, is taken to be a row of every chain."""
    dense = [x for x in arguments if not x.is_nested]
    tokens = [x.numel() for x in dense if x.dtype == torch.int64 and x.dim() > 1]
    rows = max(tokens or [math.prod(x.shape[:-1]) for x in dense if x.is_floating_point()], default=0)
    is_lowered = any(
        torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        for kind in {x.device.type for x in dense}
    )
    return {rows * width * (2 if is_lowered else size) for width, size in widths.element_sizes.items()}
