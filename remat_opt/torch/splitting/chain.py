"""Widening products of one input that have not been run, and what has been done to their results since."""

import json
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from remat_opt.errors import TraceError
from remat_opt.torch.private.autograd import (
    top_hooks,
)
from remat_opt.torch.private.modes import (
    Modes,
)
from remat_opt.torch.private.tensors import version_of
from remat_opt.torch.splitting.chain_kernel import ChainRecipe, SplitChain
from remat_opt.torch.splitting.links import ACTIVATIONS, Link, Operands, evaluate, leading_to, operands_of
from remat_opt.torch.splitting.logits import DeferredLogits


def autocast_of(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


class Chain:
    """Once any of its tensors is read, all that are alive are computed, and they are eager's from then on."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.operands, self._versions = [rows], [version_of(rows)]
        self.links: list[Link] = []
        self.samples: list[Any] = []  # by link: its value with no rows, which has its width and dtype
        self.autocast, self._hooks = autocast_of(rows.device), top_hooks()
        self._members: list[weakref.ref[Member]] = []
        self.split_links: set[int] = set()  # those that have run in chunks
        self.is_read = False
        self.is_bypassed = False  # by a custom function, or other code that goes round `__torch_function__`
        self.is_altered = False  # a value has been written in place, or may have a hook

    @property
    def is_as_it_began(self) -> bool:
        """Whether an operation now would run as those that have been noted."""
        now = torch.is_grad_enabled(), autocast_of(self.operands[0].device), top_hooks()
        return now == (True, self.autocast, self._hooks) and not self.is_bypassed

    def add_operands(self, operands: Operands) -> list[int]:
        self.operands += operands
        self._versions += [version_of(x) for x in operands]
        return list(range(len(self.operands) - len(operands), len(self.operands)))

    def add(self, link: Link, sample: Any) -> int:
        self.links.append(link)
        self.samples.append(sample)
        return len(self.links) - 1

    def member(self, index: int) -> "Member":
        self._members.append(weakref.ref(member := Member(self, index)))
        return member

    @property
    def is_unchanged(self) -> bool:
        return self._versions == [version_of(x) for x in self.operands]

    def values(
        self, ends: Collection[int], operands: Operands, as_head: Callable[..., Any] | None = None
    ) -> dict[int, torch.Tensor]:
        if not self.is_unchanged:
            raise TraceError(
                "A wide layer's result was not computed whole, to keep the budget, and the weights or the "
                "input that it comes from have changed since. Read it earlier, or pass split=False."
            )

        def widen(index: int) -> torch.Tensor:
            link = self.links[index]
            if as_head is not None and link.function == "linear":
                logits: torch.Tensor | None = as_head(operands[0], *(operands[x] for x in link.args))
                if logits is not None:
                    return logits
            return link.multiply(operands[0], operands)

        with torch.autocast(operands[0].device.type, self.autocast, self.autocast is not None):
            return evaluate(self.links, ends, widen)

    def read(self, as_head: Callable[..., Any] | None = None) -> None:
        """`as_head` may defer a product once more, since a head looks just like the start of a chain."""
        if self.is_read:
            return
        if members := [member for reference in self._members if (member := reference()) is not None]:
            may_be_head = not any(link.name in ACTIVATIONS for link in self.links)
            with self._recording_as_it_began():
                values = self.values(
                    {x.index for x in members}, self.operands, as_head if may_be_head else None
                )
                for member in members:
                    member.take(values[member.index])
        self.is_read = True

    @contextmanager
    def _recording_as_it_began(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(Modes.without_callers().in_force())  # they have seen these calls already
            if self._hooks is not None and top_hooks() not in (None, self._hooks):  # a checkpoint's
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._hooks))
            yield

    def run_in_chunks(self, end: int, function: str, weights: Operands, rows: int) -> torch.Tensor:
        """The product of a link's value with `weights`, as a matrix."""
        self.split_links = set(leading_to(self.links, [end]))
        places = {old: new for new, old in enumerate(operands_of(self.links, end))}
        inputs, *operands = (self.operands[x] for x in places)
        links = [
            link._replace(args=[places[x] for x in link.args])
            if index in self.split_links and not link.sources
            else link
            for index, link in enumerate(self.links)
        ]
        links.append(Link(function, [end], [len(places) + x for x in range(len(weights))]))
        is_mixed = self.autocast is not None and inputs.dtype != torch.float64
        recipe = json.dumps(ChainRecipe.of(links, self.autocast if is_mixed else None))
        result: torch.Tensor = SplitChain.apply(inputs.flatten(0, -2), *operands, *weights, recipe, rows)
        return result


class Member:
    """What one deferred tensor stands for. It has a value once its chain has been read."""

    def __init__(self, chain: Chain, index: int) -> None:
        self.chain, self.index = chain, index
        self.value: Any = None
        self._version = 0

    def take(self, value: torch.Tensor) -> None:
        self.value, self._version = value, 0 if isinstance(value, DeferredLogits) else version_of(value)

    @property
    def was_written(self) -> bool:
        value = self.value
        return (
            value.was_written() if isinstance(value, DeferredLogits) else version_of(value) != self._version
        )
