"""Deciding whether a step's head is split, and into what chunks, and catching it as the model runs."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from remat_opt._support.units import format_bytes
from remat_opt.errors import OptionError
from remat_opt.torch.splitting.functions import TiedEmbedding
from remat_opt.torch.splitting.head import Head, Logits
from remat_opt.torch.splitting.logits import DeferredLogits

_COPIES = 3  # of the logits that eager's loss holds at once: the log-probabilities and two gradients
_SCORE_BYTES = 4
_WIDENING = 4  # a head has over this many times as many results as inputs, which an MLP seldom has
_MANY_CLASSES = 30_000  # or it has this many
_ROOM_PER_CHUNK = 6  # a chunk's scores exist two or three times, beside the activations
_LEAST_ROWS, _MOST_ROWS, _LEAST_CHUNKS = 8, 2048, 4
_SHRINKING, _LEAST_SHARE = 4, 1 / 16

_HOW_TO_SPLIT = "To have the loss split, give them to cross_entropy alone, which can also smooth labels."

_linear, _embedding = torch.nn.functional.linear, torch.nn.functional.embedding
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Splitter:
    """What one wrapper has learnt about splitting. `choice` is the user's `split`."""

    def __init__(self, choice: bool | None, *, wants_least: bool) -> None:
        self._choice = choice
        self._is_forced = bool(choice) or (choice is None and wants_least)
        self._share = 1.0  # of the usual chunk
        self._latest: _Catcher | None = None
        self._could_split = False
        self._head = (0, 0)  # the classes and the width of the largest

    def for_step(
        self, parameters: Iterable[torch.Tensor], arguments: Iterable[Any], room: int | None
    ) -> "_Catcher | None":
        """`room` is what an absolute budget leaves beside all that is always resident."""
        parameters = list(parameters)
        classes, _ = self._head = max((x.shape for x in parameters if _may_be_head(x)), default=(0, 0))
        if classes and any(hasattr(x, "_local_tensor") or hasattr(x, "_fsdp_flattened") for x in parameters):
            if self._choice:
                raise OptionError("A sharded model's head cannot be split. Leave split out.")
            classes = 0
        self._could_split = classes > 0 or not parameters  # a function has yet to show its modules
        tokens = max(
            (x.numel() for x in arguments if isinstance(x, torch.Tensor) and x.dtype == torch.int64),
            default=0,
        )
        is_hopeless = room is not None and _COPIES * _SCORE_BYTES * tokens * classes > room
        is_on = self._could_split and self._choice is not False and (self._is_forced or is_hopeless)
        self._latest = _Catcher(room, self._share, is_forced=self._is_forced) if is_on else None
        return self._latest

    def try_harder(self) -> bool:
        """After a step that had no plan. Returns whether another try would differ."""
        latest = self._latest
        if self._choice is False or not self._could_split:
            return False
        if not self._is_forced and (latest is None or not latest.avoided):
            self._is_forced = True
            return True
        if latest is not None and latest.avoided and self._share > _LEAST_SHARE:
            self._share /= _SHRINKING
            return True
        self._is_forced, self._share = bool(self._choice), 1.0
        return False

    def is_logits(self, size: int) -> bool:
        """Whether a tensor of so many bytes seems to be the head's result, and not its weight's gradient."""
        classes, width = self._head
        return (
            classes > 0 and size % (2 * classes) == 0 and size // classes not in (2 * width, 4 * width, 2, 4)
        )

    @property
    def obstacle(self) -> str:
        """Why the latest step's logits were computed after all. Empty if they were not."""
        reader = "" if self._latest is None else self._latest.reader
        return reader and f"The logits had to be computed whole for `{reader}`. {_HOW_TO_SPLIT}"

    @property
    def avoided(self) -> int:
        """The bytes that eager's loss would have held at once in the latest step, and that were not made."""
        return 0 if self._latest is None else _COPIES * self._latest.avoided

    @property
    def held(self) -> int:
        """The bytes of the gradients that its split losses made early, which eager would not yet hold."""
        return 0 if self._latest is None else self._latest.held


class _Catcher(TorchFunctionMode):
    def __init__(self, room: int | None, share: float, *, is_forced: bool) -> None:
        super().__init__()
        self._room, self._share, self._is_forced = room, share, is_forced
        self._tied: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # a weight, and what stands for it
        self._heads: list[tuple[Head, int]] = []
        self.avoided = self.held = 0
        self.reader = ""
        self.key = (share, is_forced)  # steps that differ in it run other operations

    def call(self, forward: Callable[[], Any]) -> Any:
        try:
            with self:
                return forward()
        finally:
            self.avoided = sum(size for head, size in self._heads if not head.is_read)
            early = (
                x for head, _ in self._heads if head.is_in_a_loss for x in head.operands if x is not None
            )
            self.held = sum(_SCORE_BYTES * x.numel() for x in early if x.requires_grad)
            self.reader = next((head.reader for head, _ in self._heads if head.is_read), "")
            for head, size in self._heads:
                if self._room is not None and size > self._room:
                    head.overrun = (
                        f"computes {format_bytes(size)} of logits outside the wrapped call, more than "
                        f"the budget leaves. {_HOW_TO_SPLIT}"
                    )
            self._tied, self._heads = {}, []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            (func is _linear or func is _embedding)
            and torch.is_grad_enabled()
            and not torch.compiler.is_compiling()
        ):
            result = (self._defer if func is _linear else self._embed)(*args, **(kwargs or {}))
            if result is not None:
                return result
        return func(*args, **kwargs) if kwargs else func(*args)

    def _defer(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        operands = [x for x in (input, weight, bias) if x is not None]
        if not (_may_be_head(weight) and _are_ordinary(operands) and input.dim() > 1):
            return None
        classes, width = weight.shape
        is_mixed = torch.is_autocast_enabled(input.device.type) and all(
            x.dtype != torch.float64 for x in operands
        )
        if input.shape[-1] != width or (bias is not None and bias.shape != (classes,)):
            return None
        if not is_mixed and any(x.dtype != weight.dtype for x in operands):
            return None
        rows, row_bytes = input.numel() // width, _SCORE_BYTES * classes
        fits_whole = self._room is None or _COPIES * rows * row_bytes <= self._room
        if rows < 2 * _LEAST_ROWS or (fits_whole and not self._is_forced):
            return None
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
        if not (is_usual and _may_be_head(weight) and _are_ordinary([weight]) and not input.is_nested):
            return None
        if not -len(weight) <= (padding_idx or 0) < len(weight):
            return None
        padding = -1 if padding_idx is None else padding_idx % len(weight)
        rows, stand_in = TiedEmbedding.apply(self._stand_in(weight), input, padding)
        self._tied[id(weight)] = (weight, stand_in)
        return rows

    def _stand_in(self, weight: torch.Tensor) -> torch.Tensor:
        return self._tied.get(id(weight), (weight, weight))[1]


def _may_be_head(weight: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(weight) or weight.dim() != 2:
        return False
    classes, width = weight.shape
    return classes > _WIDENING * width > 0 or (classes >= _MANY_CLASSES and classes > width > 0)


def _are_ordinary(tensors: list[torch.Tensor]) -> bool:
    """Dense and on one device, with a gradient to come, and outside the model's own checkpointing."""
    return (
        all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_floating_point() for x in tensors)
        and all(
            x.layout == torch.strided and not x.is_nested and x.device == tensors[0].device for x in tensors
        )
        and any(x.requires_grad for x in tensors)
        and not torch._C._are_functorch_transforms_active()
        and ((hooks := _top_hooks(False)) is None or hooks[1].__module__.startswith("remat_opt."))
    )
