"""Catching a head, the embedding that shares its weight, and chains, as the model runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from remat_opt._support.units import format_bytes
from remat_opt.torch.private.modes import (
    enter_beneath,
    leave,
)
from remat_opt.torch.private.tensors import trees
from remat_opt.torch.splitting.chain_catcher import ChainCatcher
from remat_opt.torch.splitting.functions import TiedEmbedding
from remat_opt.torch.splitting.head import Head, Logits
from remat_opt.torch.splitting.links import ACTIVATIONS
from remat_opt.torch.splitting.logits import DeferredLogits
from remat_opt.torch.splitting.products import are_ordinary, may_be_head, refuse_dispatch_modes

COPIES = 3  # of the logits that eager's loss holds at once: the log-probabilities and two gradients
SCORE_BYTES = 4
_ROOM_PER_CHUNK = 4  # a chunk's scores exist once or twice, beside the activations
_LEAST_ROWS, _MOST_ROWS, _LEAST_CHUNKS = 8, 2048, 4
_IN_AN_MLP = {*ACTIVATIONS, "chunk", "split"}  # what reads a result that was only wide, and no head's

HOW_TO_SPLIT = "To have the loss split, give them to cross_entropy alone, which can also smooth labels."

_linear, _embedding = torch.nn.functional.linear, torch.nn.functional.embedding


class Catcher(TorchFunctionMode):
    def __init__(
        self, room: int | None, share: float, chains: ChainCatcher | None, *, is_forced: bool, heads: bool
    ) -> None:
        super().__init__()
        self.chains, self._takes_heads = chains, heads
        self._watched: Head | None = None  # the latest, until its loss
        self._room, self._share, self._is_forced = room, share, is_forced
        self._tied: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # a weight, and what stands for it
        self._heads: list[tuple[Head, int]] = []
        self.avoided = self.held = 0
        self.reader = ""

    def call(self, forward: Callable[[], Any]) -> Any:
        try:
            enter_beneath(self)
            try:
                returned = forward()
            finally:
                leave(self)
            if self.chains is not None:
                self.chains.finish(self._defer)
            return returned
        finally:
            self._watch(None)
            if self.chains is not None:
                self.chains.abandon()
            self.avoided = sum(size for head, size in self._heads if not head.is_read)
            early = (
                x for head, _ in self._heads if head.is_in_a_loss for x in head.operands if x is not None
            )
            self.held = sum(SCORE_BYTES * x.numel() for x in early if x.requires_grad)
            readers = (head.reader for head, _ in self._heads if head.is_read)
            self.reader = next((x for x in readers if x not in _IN_AN_MLP), "")
            for head, size in self._heads:
                if self._room is not None and size > self._room:
                    remedy = "Pass split=False to have it cover them." if head.is_in_a_loss else HOW_TO_SPLIT
                    head.overrun = (
                        f"computes {format_bytes(size)} of logits outside the wrapped call, more than the "
                        f"budget leaves, and a gradient through them takes several times that. {remedy}"
                    )
            self._tied, self._heads = {}, []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            self._watch(None)
            return func(*args, **kwargs) if kwargs else func(*args)
        if self.chains is not None:
            result = self.chains.catch(func, args, kwargs or {}, self._defer)
            if result is not None:
                return result
        if (head := self._watched) is not None:
            head.notice(trees.tree_leaves((args, kwargs)))
            if head.is_read or head.is_in_a_loss or not head.is_watched:
                self._watch(None)
        if (func is _linear or func is _embedding) and self._takes_heads and torch.is_grad_enabled():
            result = (self._defer if func is _linear else self._embed)(*args, **(kwargs or {}))
            if result is not None:
                return result
        return func(*args, **kwargs) if kwargs else func(*args)

    def settle(self) -> None:
        """Before a call whose inside no mode will see."""
        if self.chains is not None:
            self.chains.close(None)
        self._watch(None)

    def _watch(self, head: Head | None) -> None:
        """While every call is seen, a head need not check its weights for changes."""
        if self._watched is not None:
            self._watched.is_watched = False
        self._watched = head
        if head is not None:
            head.is_watched = True

    def _defer(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        operands = [x for x in (input, weight, bias) if x is not None]
        if not (self._takes_heads and may_be_head(weight) and _are_trained(operands) and input.dim() > 1):
            return None
        if self.chains is not None and self.chains.refuses(weight):
            return None
        classes, width = weight.shape
        is_mixed = torch.is_autocast_enabled(input.device.type) and all(
            x.dtype != torch.float64 for x in operands
        )
        if input.shape[-1] != width or (bias is not None and bias.shape != (classes,)):
            return None
        if not is_mixed and any(x.dtype != weight.dtype for x in operands):
            return None
        rows, row_bytes = input.numel() // width, SCORE_BYTES * classes
        fits_whole = self._room is None or COPIES * rows * row_bytes <= self._room
        if rows < 2 * _LEAST_ROWS or (fits_whole and not self._is_forced):
            return None
        refuse_dispatch_modes()
        # With no figure for the room, a chunk is half the weight's gradient, which must fit anyway.
        wanted = (
            width / 2
            if self._room is None
            else (self._room - row_bytes * width) / (_ROOM_PER_CHUNK * row_bytes)
        )
        chunk = max(min(wanted, _MOST_ROWS, rows / _LEAST_CHUNKS) * self._share, _LEAST_ROWS)
        head = Head(
            input, weight, bias, self._stand_in(weight), _LEAST_ROWS * math.floor(chunk / _LEAST_ROWS)
        )
        self._heads.append((head, rows * row_bytes))
        self._watch(head)
        return DeferredLogits.of(Logits(head, input, input.dim() - 1, head.dtype))

    def _embed(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Any:
        is_usual = max_norm is None and not scale_grad_by_freq and not sparse and type(input) is torch.Tensor
        if not (is_usual and may_be_head(weight) and _are_trained([weight]) and not input.is_nested):
            return None
        if not -len(weight) <= (padding_idx or 0) < len(weight):
            return None
        padding = -1 if padding_idx is None else padding_idx % len(weight)
        rows, stand_in = TiedEmbedding.apply(self._stand_in(weight), input, padding)
        self._tied[id(weight)] = (weight, stand_in)
        return rows

    def _stand_in(self, weight: torch.Tensor) -> torch.Tensor:
        return self._tied.get(id(weight), (weight, weight))[1]


def _are_trained(tensors: list[torch.Tensor]) -> bool:
    return are_ordinary(tensors) and any(x.requires_grad for x in tensors)
